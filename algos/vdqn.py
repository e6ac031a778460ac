"""VDQN, the vanilla deep Q-network: Q-learning with a replay buffer and a target network.

vqn.py learns from each transition once, toward a target that moves with every update. Here they
are stored and sampled at random, and a lagging copy of the network gives the target.

Paper: Mnih et al. 2015, "Human-level control through deep reinforcement learning". dqn.py has the
paper's network and settings, and the later extensions.

    python algos/vdqn.py --env-id CartPole-v1
    python algos/vdqn.py --env-id Acrobot-v1

Differs from vqn.py in: Args.learning_starts, compute_targets, compute_loss, update, train.
"""

import copy
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

sys.path.append(str(Path(__file__).resolve().parents[1]))  # where a checkout has common/

from common.checkpoints import load_agent
from common.device import MixedPrecision
from common.distributed import average_gradients
from common.flags import PRESET, BatchSize, Count, Exploring, NonNegative, RunArgs, Share, Whole
from common.flags import preset_table
from common.run import Run, main
from common.spaces import RewardScaler, Scaler, Spec

import torch
from torch import Tensor, nn, optim


@dataclass(kw_only=True)
class Args(RunArgs):
    algo, actions = "vdqn", "discrete"
    # PRESET takes a flag's value from the table at the end. A Share is a float from 0 to 1.
    gamma: Share = 0.99  # γ, the discount
    target_network_frequency: Count = PRESET  # steps between moves of the target network
    buffer_size: Count = PRESET  # transitions that each process's replay holds
    batch_size: BatchSize = PRESET  # transitions that each process samples for an update
    learning_starts: Whole = PRESET  # steps before the first update
    end_e: Share = PRESET  # ε, the chance of a random action, from --exploration-steps on
    exploration_steps: Exploring = PRESET  # steps over which ε falls from 1; after --init-from, 1
    learning_rate: NonNegative = PRESET  # at the start
    lr_schedule: Literal["constant", "linear", "cosine"] = PRESET  # the last two fall to zero


class Agent(nn.Module):
    def __init__(self, spec: Spec, args: Args) -> None:
        super().__init__()
        self.spec, self.scaler = spec, Scaler(spec)  # which standardises observations
        self.reward_scaler = RewardScaler(args.gamma, centre="values")  # the outputs' units
        self.torso, size = make_torso(self.scaler, args)
        self.head = nn.Linear(size, spec.num_actions)

    def q_values(self, obs: Tensor) -> Tensor:
        """Expected returns, [batch, actions]."""
        return self.reward_scaler.restore(self.head(self.torso(self.scaler(obs))))

    def act(self, obs: Tensor) -> Tensor:
        """The best actions. An env may number them from other than 0."""
        return self.q_values(obs).argmax(1) + self.spec.first_action


class Batch(NamedTuple):
    obs: Tensor  # s, [envs, ...]
    actions: Tensor  # a, [envs]
    rewards: Tensor  # r
    terminal: Tensor  # nothing follows s'. At a time limit this is false: s' still has its value
    next_obs: Tensor  # s'


class Replay:
    """The latest transitions, in a ring: once it is full, each new one replaces the oldest."""

    per_process = True  # under torchrun, each process saves its own

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity, self.device, self.added, self.columns = capacity, device, 0, list[Tensor]()

    def add(self, batch: Batch) -> None:
        self.columns = self.columns or [x.new_zeros(self.capacity, *x.shape[1:]) for x in batch]
        rows = (self.added + torch.arange(len(batch.obs), device=self.device)) % self.capacity
        for column, values in zip(self.columns, batch, strict=True):
            column[rows] = values
        self.added += len(rows)

    def sample(self, size: int) -> Batch:
        rows = torch.randint(min(self.added, self.capacity), (size,), device=self.device)
        return Batch(*(column[rows] for column in self.columns))

    def state_dict(self) -> dict[str, Any]:
        return {"added": self.added, "columns": self.columns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added, self.columns = state["added"], [x.to(self.device) for x in state["columns"]]


@torch.no_grad()  # Q(s, a) moves toward the target, and never the target toward it
def compute_targets(target: Agent, batch: Batch, args: Args) -> Tensor:
    """r + γ max Q(s', ·), by the target network, [batch]."""
    next_values = target.q_values(batch.next_obs).amax(1)
    return batch.rewards + args.gamma * next_values * ~batch.terminal


def compute_loss(
    agent: Agent, target: Agent, batch: Batch, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    values = agent.q_values(batch.obs).gather(1, batch.actions[:, None])[:, 0]
    loss = agent.reward_scaler(compute_targets(target, batch, args) - values).square().mean()
    return loss, {"losses/q_values": values.detach().mean()}


def update(
    agent: Agent, target: Agent, optimizer: optim.Optimizer, batch: Batch, args: Args
) -> dict[str, Tensor]:
    """One gradient step. Returns metrics."""
    loss, metrics = compute_loss(agent, target, batch, args)
    loss.backward()
    average_gradients(agent)  # over torchrun's processes, if there are several
    optimizer.step()
    optimizer.zero_grad()
    return {"losses/loss": loss.detach(), **metrics}


def explore(q_values: Tensor, steps_done: int, args: Args) -> Tensor:
    """ε-greedy actions, sampled separately for each env."""
    epsilon = 1 + (args.end_e - 1) * min(1.0, steps_done / args.exploration_steps)
    best = q_values.argmax(1)
    at_random = torch.randint_like(best, q_values.shape[1])
    return torch.where(torch.rand(len(best), device=best.device) < epsilon, at_random, best)


def train(args: Args) -> dict[str, Any]:
    with Run(args, PRESETS, actions=args.actions) as run:
        args, envs = run.args, run.envs  # the flags with the preset filled in, and --num-envs envs
        agent = Agent(envs.spec, args).to(run.device)
        target = copy.deepcopy(agent).requires_grad_(False)
        target.scaler, target.reward_scaler = agent.scaler, agent.reward_scaler
        optimizer = optim.Adam(agent.parameters(), args.learning_rate, eps=1.5e-4, fused=True)
        replay = Replay(args.buffer_size, run.device)
        obs = run.start(agent=agent, target=target, replay=replay, optimizer=optimizer)
        learn = run.compile_update(update)  # which is `update` itself, without --compile

        while run.running():  # which also evaluates and saves, when they are due
            agent.scaler.update(obs)
            actions = explore(agent.q_values(obs), run.step, args)
            step = envs.step(actions + envs.spec.first_action)
            agent.reward_scaler.update(step.reward, step.terminal)
            rewards = torch.as_tensor(step.reward, device=run.device)
            terminal = torch.as_tensor(step.terminal, device=run.device)
            batch = Batch(obs, actions, rewards, terminal, step.next_obs)
            anneal(run.progress, args, optimizer)
            replay.add(envs.without_resets(batch))
            if run.step >= args.learning_starts:
                run.log(learn(agent, target, optimizer, replay.sample(args.batch_size), args))
            if run.due(args.target_network_frequency):  # once in that many steps
                target.load_state_dict(agent.state_dict())
            run.record(step)  # counts the steps, and logs the episodes that ended
            obs = step.obs  # s', or a new episode's first observation where one has ended
        return run.finish()


# ---- The parts ----


def make_torso(scaler: Scaler, args: Args) -> tuple[nn.Module, int]:
    """Scaled observations to features, and how many. Images go through convolutions first."""
    layers, size, hidden = MixedPrecision(args.precision), scaler.shape[0], args.hidden_size
    if args.network == "mlp":
        layers.extend([nn.Linear(size, hidden), nn.ReLU()])
        return layers.extend([nn.Linear(hidden, hidden), nn.ReLU()]), hidden
    first, rest = (32, 64) if args.network == "nature" else (16, 32)
    plan = [(first, 8, 4, 0), (rest, 4, 2, 0), (rest, 3, 1, 0)]
    if min(scaler.shape[1:]) < 36:  # too small for those strides
        plan = [(first, 3, 1, 1), (rest, 3, 2, 1), (rest, 3, 1, 1)]
    for filters, kernel, stride, padding in plan:
        layers.extend([nn.Conv2d(size, filters, kernel, stride, padding), nn.ReLU()])
        size = filters
    size = layers.append(nn.Flatten())(torch.zeros(1, *scaler.shape)).numel()
    return layers.extend([nn.Linear(size, hidden), nn.ReLU()]), hidden


def anneal(progress: float, args: Args, *optimizers: optim.Optimizer) -> None:
    cosine = (1 + math.cos(math.pi * progress)) / 2
    scale = {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[args.lr_schedule]
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * scale


PRESETS = preset_table(
    preset=                   ("control",  "pixels"),
    total_timesteps=          (150_000,    5_000_000),
    num_envs=                 (16,         16),
    network=                  ("mlp",      "small"),
    hidden_size=              (128,        256),
    eval_every=               (25_000,     500_000),
    target_network_frequency= (96,         4000),
    buffer_size=              (20_000,     20_000),
    batch_size=               (128,        64),
    learning_starts=          (2000,       10_000),
    end_e=                    (0.1,        0.02),
    exploration_steps=        (20_000,     250_000),
    learning_rate=            (2e-3,       5e-4),
    lr_schedule=              ("cosine",   "linear"),
)  # fmt: skip


def load(path: str | Path) -> Agent:
    """The agent in a checkpoint or a run's folder, ready to act on the CPU."""
    return load_agent(path, Agent, Args)


if __name__ == "__main__":
    main(train, Args, PRESETS)
