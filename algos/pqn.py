"""PQN: make Q-learning stable with LayerNorm and many envs, not with replay or a target network.

vqn.py learns from each transition once, toward a one-step target. This plays a rollout, computes
λ-returns along it, and regresses on them for several epochs. A LayerNorm before each ReLU keeps
the values from running away.

Paper: Gallici et al. 2025, "Simplifying deep temporal difference learning".

    python algos/pqn.py --env-id CartPole-v1
    python algos/pqn.py --env-id Pong

--preset paper has the published settings, and --preset large is the one for a GPU.
Differs from vqn.py in: Args.gamma, Batch, compute_targets, compute_loss, update, train,
make_torso, check_flags.
"""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

sys.path.append(str(Path(__file__).resolve().parents[1]))  # where a checkout has common/

from common.checkpoints import load_agent
from common.device import MixedPrecision
from common.distributed import average_gradients
from common.errors import UserError
from common.flags import PRESET, RunArgs, preset_table
from common.flags import Exploring, Few, NonNegative, Positive, RolloutSteps, Share
from common.run import Run, main
from common.spaces import RewardScaler, Scaler, Spec

import numpy as np
import torch
from torch import Tensor, nn, optim


@dataclass(kw_only=True)
class Args(RunArgs):
    algo, actions = "pqn", "discrete"
    # PRESET takes a flag's value from the table at the end. A Share is a float from 0 to 1.
    q_lambda: Share = PRESET  # λ: 0 trusts Q after one step, 1 only at the rollout's end
    num_steps: RolloutSteps = PRESET  # steps of each env in a rollout
    update_epochs: Few = PRESET  # passes over each rollout
    num_minibatches: Few = PRESET  # parts that a rollout is split into
    gamma: Share = PRESET  # γ, the discount
    end_e: Share = PRESET  # ε, the chance of a random action, from --exploration-steps on
    exploration_steps: Exploring = PRESET  # steps over which ε falls from 1; after --init-from, 1
    optimizer: Literal["adam", "radam"] = PRESET  # RAdam starts more gently, and takes longer
    learning_rate: NonNegative = PRESET  # at the start
    lr_schedule: Literal["constant", "linear", "cosine"] = PRESET  # the last two fall to zero
    max_grad_norm: Positive | None = 10.0  # clip the gradient to this norm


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
    obs: Tensor  # s, [batch, ...]
    actions: Tensor  # a, [batch]
    returns: Tensor  # G, fixed before the first epoch


def compute_targets(
    rewards: Tensor, next_values: Tensor, terminal: Tensor, done: Tensor, args: Args
) -> Tensor:
    """G = r + γ (λ G' + (1 - λ) max Q(s', ·)), Peng's Q(λ). All are [steps, envs].

    At a time limit, and at the rollout's end, there is no G': max Q(s', ·) stands in for it.
    """
    returns = rewards + args.gamma * next_values * ~terminal
    carries = args.gamma * args.q_lambda * ~(terminal | done)
    for t in reversed(range(len(rewards) - 1)):
        returns[t] += carries[t] * (returns[t + 1] - next_values[t])
    return returns


def compute_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    values = agent.q_values(batch.obs).gather(1, batch.actions[:, None])[:, 0]
    loss = agent.reward_scaler(batch.returns - values).square().mean()
    return loss, {"losses/q_values": values.detach().mean()}


def update(agent: Agent, optimizer: optim.Optimizer, batch: Batch, args: Args) -> dict[str, Tensor]:
    """One gradient step. Returns metrics."""
    loss, metrics = compute_loss(agent, batch, args)
    loss.backward()
    average_gradients(agent)  # over torchrun's processes, if there are several
    if args.max_grad_norm:
        nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    optimizer.step()
    optimizer.zero_grad()
    return {"losses/loss": loss.detach(), **metrics}


def explore(q_values: Tensor, steps_done: int, args: Args) -> Tensor:
    """ε-greedy actions, sampled separately for each env."""
    epsilon = 1 + (args.end_e - 1) * min(1.0, steps_done / args.exploration_steps)
    best = q_values.argmax(1)
    at_random = torch.randint_like(best, q_values.shape[1])
    return torch.where(torch.rand(len(best), device=best.device) < epsilon, at_random, best)


@torch.no_grad()
def collect(run: Run[Args], agent: Agent, obs: Tensor) -> tuple[Batch, Tensor]:
    """Play a rollout from `obs`. Returns it, and the observations to go on from."""
    args, played, outcomes, q_values = run.args, [], [], agent.q_values(obs)
    for _ in range(args.num_steps):
        actions = explore(q_values, run.step, args)
        if agent.spec.pixels and agent.reward_scaler.count < 10:  # while rewards are scarce,
            actions[1::2] = run.step // len(obs) // 100 % agent.spec.num_actions  # hold actions
        step = run.envs.step(actions + agent.spec.first_action)
        run.record(step)
        q_values = agent.q_values(step.obs)
        timed_out = (step.done & ~step.terminal).any()  # then `step.obs` is a new episode's
        next_values = (agent.q_values(step.next_obs) if timed_out else q_values).amax(1)
        played.append((obs, actions, next_values))
        outcomes.append((step.reward, step.terminal, step.done))
        obs = step.obs
        if run.stopping():  # as after Ctrl-C
            break

    # From a tuple for each step to a tensor for each field
    all_obs, actions, next_values = map(torch.cat, zip(*played, strict=True))
    arrays = map(np.stack, zip(*outcomes, strict=True))  # [steps, envs]
    rewards, terminal, done = (torch.as_tensor(x, device=run.device) for x in arrays)
    outputs = agent.reward_scaler(next_values - agent.reward_scaler.base)  # as the scale will move
    agent.reward_scaler.update(rewards, terminal)
    next_values = agent.reward_scaler.restore(outputs.view_as(rewards))
    returns = compute_targets(rewards, next_values, terminal, done, args)
    return run.envs.without_resets(Batch(all_obs, actions, returns.flatten())), obs


def train(args: Args) -> dict[str, Any]:
    with Run(args, PRESETS, actions=args.actions, check=check_flags) as run:
        args, envs = run.args, run.envs  # the flags with the preset filled in, and --num-envs envs
        agent = Agent(envs.spec, args).to(run.device)
        optimizer = make_optimizer(agent, args)
        obs = run.start(agent=agent, optimizer=optimizer)  # names what to save, and resets the envs
        agent.scaler.begin(obs)
        learn = run.compile_update(update)  # which is `update` itself, without --compile

        while run.running():  # which also evaluates and saves, when they are due
            anneal(run.progress, args, optimizer)
            rollout, obs = collect(run, agent, obs)
            for _ in range(args.update_epochs):
                order = torch.randperm(len(rollout.obs), device=run.device)
                for rows in order.tensor_split(args.num_minibatches):
                    if run.stopping():
                        break
                    batch = Batch(*(column[rows] for column in rollout))
                    run.log(learn(agent, optimizer, batch, args))
            agent.scaler.update(obs if envs.spec.pixels else rollout.obs)
        return run.finish()


# ---- The parts ----


def make_torso(scaler: Scaler, args: Args) -> tuple[nn.Module, int]:
    """Scaled observations to features, and how many. Images go through convolutions first."""
    layers, size, hidden = MixedPrecision(args.precision), scaler.shape[0], args.hidden_size
    if args.network == "mlp":
        layers.extend(normed_layer(size, hidden))
        return layers.extend(normed_layer(hidden, hidden)), hidden
    first, rest = (32, 64) if args.network == "nature" else (16, 32)
    plan = [(first, 8, 4, 0), (rest, 4, 2, 0), (rest, 3, 1, 0)]
    if min(scaler.shape[1:]) < 36:  # too small for those strides
        plan = [(first, 3, 1, 1), (rest, 3, 2, 1), (rest, 3, 1, 1)]
    for filters, kernel, stride, padding in plan:
        conv = nn.Conv2d(size, filters, kernel, stride, padding)
        layers.extend([conv, nn.GroupNorm(1, filters), nn.ReLU()])
        size = filters
    size = layers.append(nn.Flatten())(torch.zeros(1, *scaler.shape)).numel()
    return layers.extend(normed_layer(size, hidden)), hidden


def normed_layer(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU()]


def make_optimizer(agent: Agent, args: Args) -> optim.Optimizer:
    if args.optimizer == "radam":
        return optim.RAdam(agent.parameters(), args.learning_rate)
    return optim.Adam(agent.parameters(), args.learning_rate, fused=True)


def anneal(progress: float, args: Args, *optimizers: optim.Optimizer) -> None:
    cosine = (1 + math.cos(math.pi * progress)) / 2
    scale = {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[args.lr_schedule]
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * scale


def check_flags(args: Args) -> None:
    if args.num_envs * args.num_steps < args.num_minibatches:
        raise UserError("a minibatch needs a transition: lower --num-minibatches")


PRESETS = preset_table(
    preset=                ("control",  "pixels",   "paper",    "large"),
    total_timesteps=       (499_712,    1_499_136,  50_000_000, 10_000_000),
    num_envs=              (16,         32,         128,        128),
    terminal_on_life_loss= (False,      True,       True,       True),
    network=               ("mlp",      "small",    "nature",   "nature"),
    hidden_size=           (128,        256,        512,        512),
    precision=             ("auto",     "auto",     "float32",  "auto"),
    eval_every=            (100_000,    250_000,    1_000_000,  1_000_000),
    q_lambda=              (0.8,        0.8,        0.65,       0.65),
    num_steps=             (32,         32,         32,         32),
    update_epochs=         (2,          2,          2,          2),
    num_minibatches=       (4,          8,          32,         16),
    gamma=                 (0.99,       0.99,       0.99,       0.99),
    end_e=                 (0.05,       0.01,       1e-3,       1e-3),
    exploration_steps=     (100_000,    100_000,    5_000_000,  1_000_000),
    optimizer=             ("adam",     "adam",     "radam",    "adam"),
    learning_rate=         (2e-3,       5e-4,       2.5e-4,     2.5e-4),
    lr_schedule=           ("linear",   "linear",   "constant", "linear"),
)  # fmt: skip


def load(path: str | Path) -> Agent:
    """The agent in a checkpoint or a run's folder, ready to act on the CPU."""
    return load_agent(path, Agent, Args)


if __name__ == "__main__":
    main(train, Args, PRESETS)
