"""PQN: make Q-learning stable with LayerNorm and many envs, not with replay or a target network.

vqn.py learns from each step once, toward a one-step target. This file plays a rollout, computes
λ-returns along it, and regresses on them for several epochs. A LayerNorm before each ReLU keeps
the values from running away.

Paper: Gallici et al. 2025, "Simplifying deep temporal difference learning".

    python algos/pqn.py --env-id CartPole-v1
    python algos/pqn.py --env-id Pong

The defaults are tuned to learn in minutes: a smaller network, fewer envs, Adam and a falling rate.
--preset paper has the published settings, and --preset large is the one for a GPU. Every preset
standardises its inputs, and normalises a convolution's output over all its channels and places.

Below: the flags, the algorithm (from Agent to train), its parts, and the presets.
Differs from vqn.py in: Steps, compute_targets, compute_loss, update, collect, train, Network,
make_optimizers.
"""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
if not any(Path(folder, "common/replay.py").exists() for folder in sys.path):
    print("Put plainrl's common/ beside this copy, or make one with tools/fork.py", file=sys.stderr)
    sys.exit(2)

from common.checkpoints import load_agent
from common.device import autocast, to_device
from common.distributed import average_gradients, mean_over_processes
from common.errors import UserError
from common.flags import PRESET, Count, NonNegative, Positive, RunArgs, Share, preset_table
from common.run import Run, main
from common.spaces import Spec

import numpy as np
import torch
from torch import Tensor, nn, optim

Optimizers = dict[str, optim.Optimizer]


@dataclass(kw_only=True)
class Args(RunArgs):
    algo = "pqn"
    q_lambda: Share = PRESET  # λ: 0 trusts Q after one step, 1 only at the rollout's end
    num_steps: Count = PRESET  # steps of each env in a rollout
    update_epochs: Count = PRESET  # passes over each rollout
    num_minibatches: Count = PRESET  # parts that a rollout is split into
    gamma: Share = PRESET  # γ, the discount
    # Exploration
    end_e: Share = PRESET  # ε, the chance of a random action, from --exploration-steps on
    exploration_steps: Count = PRESET  # steps over which ε falls from 1
    # Optimiser
    optimizer: Literal["adam", "radam"] = PRESET  # RAdam starts more gently, and takes longer
    learning_rate: NonNegative = PRESET  # at the start
    lr_schedule: Literal["constant", "linear", "cosine"] = PRESET  # the last two fall to zero
    max_grad_norm: Positive | None = 10.0  # clip the gradient to this length

    def check(self) -> None:
        super().check()
        if self.num_envs * self.num_steps < self.num_minibatches:
            raise UserError("a minibatch needs a step: lower --num-minibatches")


class Agent(nn.Module):
    def __init__(self, spec: Spec, args: Args) -> None:
        super().__init__()
        self.first_action = spec.first_action
        self.network = Network(spec, spec.num_actions, args)

    def q_values(self, obs: Tensor) -> Tensor:
        """Expected returns, [batch, actions]."""
        return self.network(obs)

    def act(self, obs: Tensor) -> Tensor:
        """The best actions, numbered as the env numbers them."""
        return self.q_values(obs).argmax(1) + self.first_action

    forward = act  # what torch.export traces


class Steps(NamedTuple):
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


def compute_loss(agent: Agent, batch: Steps, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    values = agent.q_values(batch.obs).gather(1, batch.actions[:, None])[:, 0]
    loss = (batch.returns - values).square().mean()
    return loss, {"losses/q_values": values.detach().mean()}


def update(agent: Agent, optimizers: Optimizers, batch: Steps, args: Args) -> dict[str, Tensor]:
    """One gradient step. Returns metrics."""
    loss, metrics = compute_loss(agent, batch, args)
    loss.backward()
    average_gradients(agent)
    if args.max_grad_norm:
        nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    for optimizer in optimizers.values():
        optimizer.step()
        optimizer.zero_grad()
    return {"losses/loss": loss.detach(), **metrics}


def explore(q_values: Tensor, step: int, args: Args) -> Tensor:
    """ε-greedy action indices, drawn apart for each env."""
    epsilon = 1 + (args.end_e - 1) * min(1.0, step / args.exploration_steps)
    best = q_values.argmax(1)
    random = torch.randint_like(best, q_values.shape[1])
    return random.where(torch.rand(len(best), device=best.device) < epsilon, best)


@torch.no_grad()
def collect(run: Run[Args], agent: Agent, obs: Tensor) -> tuple[Steps, Tensor]:
    """Play a rollout from `obs`. Returns it, and the observations to go on from."""
    args, played, outcomes, q_values = run.args, [], [], agent.q_values(obs)
    for _ in range(args.num_steps):
        actions = explore(q_values, run.step, args)
        step = run.envs.step(actions + agent.first_action)
        run.record(step)
        q_values = agent.q_values(step.obs)
        timed_out = (step.done & ~step.terminal).any()  # then `step.obs` is a new episode's
        next_values = (agent.q_values(step.next_obs) if timed_out else q_values).amax(1)
        played.append((obs, actions, next_values))
        outcomes.append((step.reward, step.terminal, step.done))
        obs = step.obs
        if run.stopping():
            break

    all_obs, actions, next_values = (torch.cat(column) for column in zip(*played, strict=True))
    rewards, terminal, done = (
        to_device(np.stack(column), run.device) for column in zip(*outcomes, strict=True)
    )
    returns = compute_targets(rewards, next_values.view_as(rewards), terminal, done, args)
    return Steps(all_obs, actions, returns.flatten()), obs


def train(args: Args) -> dict[str, Any]:
    with Run(args, PRESETS, actions="discrete") as run:
        args, envs = run.args, run.envs
        agent = Agent(envs.spec, args).to(run.device)
        optimizers = make_optimizers(agent, args)
        obs = run.start(agent=agent, **optimizers)
        learn = run.compile_update(update)  # with --compile, all of it becomes one graph

        while run.running():
            anneal(optimizers, run.progress, args)
            rollout, obs = collect(run, agent, obs)
            for _ in range(args.update_epochs):
                order = torch.randperm(len(rollout.obs), device=run.device)
                for rows in order.tensor_split(args.num_minibatches):
                    if run.stopping():
                        break
                    batch = Steps(*(column[rows] for column in rollout))
                    run.log(learn(agent, optimizers, batch, args))
            agent.network.moments.update(obs.float() if envs.spec.pixels else rollout.obs)

        return run.finish()


# ---- The parts ----


class Network(nn.Module):
    """Observations to [batch, outputs]: two hidden layers, or convolutions and one for images."""

    def __init__(self, spec: Spec, outputs: int, args: Args) -> None:
        super().__init__()
        self.moments, self.low_precision = Moments(spec.obs_shape), args.precision == "bfloat16"
        self.layers, size, hidden = nn.Sequential(), spec.obs_shape[0], args.hidden_size
        if spec.pixels:
            widths = (32, 64, 64) if args.network == "nature" else (16, 32, 32)
            shapes = [(8, 4, 0), (4, 2, 0), (3, 1, 0)]  # kernel, stride, padding
            if min(spec.obs_shape[1:]) < 36:  # too small for those strides
                shapes = [(3, 1, 1), (3, 2, 1), (3, 1, 1)]
            for width, shape in zip(widths, shapes, strict=True):
                self.layers.extend([nn.Conv2d(size, width, *shape), nn.GroupNorm(1, width)])
                self.layers.append(nn.ReLU())
                size = width
            self.layers.append(nn.Flatten())
        else:
            self.layers.extend([nn.Linear(size, hidden), nn.LayerNorm(hidden), nn.ReLU()])
        size = self.layers(torch.zeros(1, *spec.obs_shape)).numel()
        self.layers.extend([nn.Linear(size, hidden), nn.LayerNorm(hidden), nn.ReLU()])
        self.output = nn.Linear(hidden, outputs)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, obs: Tensor) -> Tensor:
        # Most pixels never change, so their variance is no use as a scale.
        inputs = (obs - self.moments.mean) / 64 if obs.ndim == 4 else self.moments.standardise(obs)
        with autocast(obs, enabled=self.low_precision and self.training):
            features = self.layers(inputs)
        return self.output(features.float())


class Moments(nn.Module):
    """The mean and variance of all batches so far, over all processes. Batches are equally big."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(1, *shape))
        self.variance = nn.Buffer(torch.ones(1, *shape))
        self.epsilon = nn.Buffer(torch.full((1, *shape), 1e-8))
        self.batches = nn.Buffer(torch.tensor(0))

    def update(self, batch: Tensor) -> None:
        mean = mean_over_processes(batch.mean(0))
        variance = mean_over_processes((batch - mean).square().mean(0))
        self.batches.add_(1)
        share = 1 / self.batches
        self.variance.lerp_(variance + (1 - share) * (mean - self.mean).square(), share)
        self.mean.lerp_(mean, share)
        # ε shrinks with a feature in very small units, unless only its rounding varies.
        varies = self.variance > 1e-10 * self.mean.square()
        self.epsilon.copy_(self.variance.clamp(max=1e-8).where(varies, 1e-8))

    def standardise(self, values: Tensor, *, centre: bool = True) -> Tensor:
        values = values - self.mean if centre else values
        return (values * (self.variance + self.epsilon).rsqrt()).clamp(-10, 10)


def make_optimizers(agent: Agent, args: Args) -> Optimizers:
    if args.optimizer == "radam":
        return {"optimizer": optim.RAdam(agent.parameters(), args.learning_rate)}
    return {"optimizer": optim.Adam(agent.parameters(), args.learning_rate, fused=True)}


def anneal(optimizers: Optimizers, progress: float, args: Args) -> None:
    cosine = (1 + math.cos(math.pi * progress)) / 2
    scale = {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[args.lr_schedule]
    for optimizer in optimizers.values():
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * scale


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
