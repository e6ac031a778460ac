"""VPG, the vanilla policy gradient, or REINFORCE: make likelier what led to a high return.

vqn.py learns values, and acts on them. Here the network is the policy π(a|s) itself. It plays many
episodes, and each action is pushed up or down by how the return after it compares with the mean.

Paper: Williams 1992, "Simple statistical gradient-following algorithms for connectionist
reinforcement learning".

    python algos/vpg.py --env-id CartPole-v1

Differs from vqn.py in: Agent.act, Batch, compute_targets, compute_loss, collect, train.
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
from common.flags import PRESET, NonNegative, RolloutSteps, RunArgs, Share, preset_table
from common.run import Run, main
from common.spaces import RewardScaler, Scaler, Spec

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.distributions import Categorical


@dataclass(kw_only=True)
class Args(RunArgs):
    algo, actions = "vpg", "discrete"
    # PRESET takes a flag's value from the table at the end. A Share is a float from 0 to 1.
    gamma: Share = 0.99  # γ, the discount
    num_steps: RolloutSteps = PRESET  # steps of each env in a rollout
    learning_rate: NonNegative = PRESET  # at the start
    lr_schedule: Literal["constant", "linear", "cosine"] = PRESET  # the last two fall to zero


class Agent(nn.Module):
    def __init__(self, spec: Spec, args: Args) -> None:
        super().__init__()
        self.spec, self.scaler = spec, Scaler(spec)  # which standardises observations
        self.reward_scaler = RewardScaler(centre="rewards")  # the loss's units
        torso, size = make_torso(self.scaler, args)
        self.actor = nn.Sequential(torso, nn.Linear(size, spec.num_actions))

    def policy(self, obs: Tensor) -> Categorical:
        """π(·|s). Validating its arguments would wait for the device."""
        return Categorical(logits=self.actor(self.scaler(obs)), validate_args=False)

    def act(self, obs: Tensor) -> Tensor:
        """The likeliest actions. An env may number them from other than 0."""
        return self.policy(obs).mode + self.spec.first_action


class Batch(NamedTuple):
    obs: Tensor  # s, [steps * envs, ...]
    actions: Tensor  # a, [steps * envs]
    returns: Tensor  # G, from that step on


def compute_targets(rewards: Tensor, done: Tensor, args: Args) -> Tensor:
    """G = r + γ r' + γ² r'' + ..., to the episode's or the rollout's end. All are [steps, envs]."""
    returns = rewards.clone()
    for t in reversed(range(len(rewards) - 1)):
        returns[t] += args.gamma * returns[t + 1] * ~done[t]
    return returns


def compute_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """-(G - b) log π(a|s), where the baseline b is the mean G.

    ∇π = π ∇ log π, so over actions sampled from π, G ∇ log π averages to the gradient of E[G].
    """
    policy = agent.policy(batch.obs)
    advantages = agent.reward_scaler(batch.returns - batch.returns.mean())
    loss = -(advantages * policy.log_prob(batch.actions)).mean()
    return loss, {"losses/entropy": policy.entropy().detach().mean()}


def update(agent: Agent, optimizer: optim.Optimizer, batch: Batch, args: Args) -> dict[str, Tensor]:
    """One gradient step. Returns metrics."""
    loss, metrics = compute_loss(agent, batch, args)
    loss.backward()
    average_gradients(agent)  # over torchrun's processes, if there are several
    optimizer.step()
    optimizer.zero_grad()
    return {"losses/loss": loss.detach(), **metrics}


@torch.no_grad()
def collect(run: Run[Args], agent: Agent, obs: Tensor) -> tuple[Batch, Tensor]:
    """Play a rollout from `obs`. Returns it, and the observations to go on from."""
    played, outcomes = [], []
    for _ in range(run.args.num_steps):
        actions = agent.policy(obs).sample()
        step = run.envs.step(actions + agent.spec.first_action)
        run.record(step)  # counts the steps, and logs the episodes that ended
        played.append((obs, actions))
        outcomes.append((step.reward, step.done))
        obs = step.obs  # s', or a new episode's first observation where one has ended
        if run.stopping():  # as after Ctrl-C
            break

    # From a tuple for each step to a tensor for each field
    all_obs, actions = map(torch.cat, zip(*played, strict=True))
    arrays = map(np.stack, zip(*outcomes, strict=True))  # [steps, envs]
    rewards, done = (torch.as_tensor(x, device=run.device) for x in arrays)
    agent.reward_scaler.update(rewards, done)
    returns = compute_targets(rewards - agent.reward_scaler.offset, done, run.args).flatten()
    return run.envs.without_resets(Batch(all_obs, actions, returns)), obs


def train(args: Args) -> dict[str, Any]:
    with Run(args, PRESETS, actions=args.actions) as run:
        args, envs = run.args, run.envs  # the flags with the preset filled in, and --num-envs envs
        agent = Agent(envs.spec, args).to(run.device)
        optimizer = optim.Adam(agent.parameters(), args.learning_rate, eps=1.5e-4, fused=True)
        obs = run.start(agent=agent, optimizer=optimizer)  # names what to save, and resets the envs
        agent.scaler.begin(obs)
        learn = run.compile_update(update)  # which is `update` itself, without --compile

        while run.running():  # which also evaluates and saves, when they are due
            anneal(run.progress, args, optimizer)
            batch, obs = collect(run, agent, obs)
            if not run.stopping():  # a rollout that was cut short is not learned from
                run.log(learn(agent, optimizer, batch, args))
                agent.scaler.update(batch.obs)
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
    preset=              ("control", "pixels"),
    total_timesteps=     (409_600,   5_000_000),
    num_envs=            (16,        8),
    network=             ("mlp",     "small"),
    hidden_size=         (64,        256),
    eval_every=          (102_400,   500_000),
    num_steps=           (256,       256),
    learning_rate=       (2e-3,      5e-4),
    lr_schedule=         ("linear",  "linear"),
)  # fmt: skip


def load(path: str | Path) -> Agent:
    """The agent in a checkpoint or a run's folder, ready to act on the CPU."""
    return load_agent(path, Agent, Args)


if __name__ == "__main__":
    main(train, Args, PRESETS)
