"""VQN: Q-learning with a neural network, and nothing else. Start reading here.

Q(s, a) is the return to expect from taking action a in state s, and the best actions after it.
Several envs each take one step, and one gradient step moves Q(s, a) toward r + γ max Q(s', ·).

Paper: Watkins and Dayan 1992, "Q-learning". It has a table where this has a network.

    python algos/vqn.py --env-id CartPole-v1
    python algos/vqn.py --env-id Pong

--preset paper has the settings of the Autonomous Learning Library, which named this "vanilla"
form. Every preset standardises its inputs, and none has that library's dueling network.

Below: the flags, the algorithm (from Agent to train), its parts, and the presets.
The learning rule is compute_targets and compute_loss.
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
from common.flags import PRESET, Count, NonNegative, RunArgs, Share, preset_table
from common.run import Run, main
from common.spaces import Spec

import torch
from torch import Tensor, nn, optim

Optimizers = dict[str, optim.Optimizer]


@dataclass(kw_only=True)
class Args(RunArgs):
    algo = "vqn"
    gamma: Share = PRESET  # γ, the discount
    # Exploration
    end_e: Share = PRESET  # ε, the chance of a random action, from --exploration-steps on
    exploration_steps: Count = PRESET  # steps over which ε falls from 1
    # Optimiser
    learning_rate: NonNegative = PRESET  # at the start
    lr_schedule: Literal["constant", "linear", "cosine"] = PRESET  # the last two fall to zero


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
    obs: Tensor  # s, [envs, ...]
    actions: Tensor  # a, [envs]
    rewards: Tensor  # r
    terminal: Tensor  # nothing follows s'. At a time limit this is false: s' still has its value
    next_obs: Tensor  # s'


@torch.no_grad()  # Q(s, a) moves toward the target, and never the target toward it
def compute_targets(agent: Agent, batch: Steps, args: Args) -> Tensor:
    """r + γ max Q(s', ·), [envs]."""
    next_values = agent.q_values(batch.next_obs).amax(1)
    return batch.rewards + args.gamma * next_values * ~batch.terminal


def compute_loss(agent: Agent, batch: Steps, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    values = agent.q_values(batch.obs).gather(1, batch.actions[:, None])[:, 0]
    loss = (compute_targets(agent, batch, args) - values).square().mean()
    return loss, {"losses/q_values": values.detach().mean()}


def update(agent: Agent, optimizers: Optimizers, batch: Steps, args: Args) -> dict[str, Tensor]:
    """One gradient step. Returns metrics."""
    loss, metrics = compute_loss(agent, batch, args)
    loss.backward()
    average_gradients(agent)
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


def train(args: Args) -> dict[str, Any]:
    with Run(args, PRESETS, actions="discrete") as run:
        args, envs = run.args, run.envs
        agent = Agent(envs.spec, args).to(run.device)
        optimizers = make_optimizers(agent, args)
        obs = run.start(agent=agent, **optimizers)
        learn = run.compile_update(update)  # with --compile, all of it becomes one graph

        while run.running():
            agent.network.moments.update(obs.float())
            actions = explore(agent.q_values(obs), run.step, args)
            step = envs.step(actions + agent.first_action)
            rewards, terminal = (to_device(x, run.device) for x in (step.reward, step.terminal))
            batch = Steps(obs, actions, rewards, terminal, step.next_obs)
            anneal(optimizers, run.progress, args)
            run.log(learn(agent, optimizers, batch, args))
            run.record(step)
            obs = step.obs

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
                self.layers.extend([nn.Conv2d(size, width, *shape), nn.ReLU()])
                size = width
            self.layers.append(nn.Flatten())
        else:
            self.layers.extend([nn.Linear(size, hidden), nn.ReLU()])
        size = self.layers(torch.zeros(1, *spec.obs_shape)).numel()
        self.layers.extend([nn.Linear(size, hidden), nn.ReLU()])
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
    return {"optimizer": optim.Adam(agent.parameters(), args.learning_rate, eps=1.5e-4, fused=True)}


def anneal(optimizers: Optimizers, progress: float, args: Args) -> None:
    cosine = (1 + math.cos(math.pi * progress)) / 2
    scale = {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[args.lr_schedule]
    for optimizer in optimizers.values():
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * scale


PRESETS = preset_table(
    preset=                ("control",  "pixels",   "paper",    "paper/control"),
    total_timesteps=       (500_000,    5_000_000,  10_000_000, 500_000),
    num_envs=              (32,         64,         64,         8),
    network=               ("mlp",      "small",    "nature",   "mlp"),
    hidden_size=           (64,         256,        512,        64),
    precision=             ("auto",     "auto",     "float32",  "float32"),
    eval_every=            (100_000,    500_000,    500_000,    100_000),
    gamma=                 (0.99,       0.99,       0.99,       0.99),
    end_e=                 (0.1,        0.02,       0.01,       0.0),
    exploration_steps=     (100_000,    250_000,    250_000,    10_000),
    learning_rate=         (2e-3,       5e-4,       1e-3,       1e-2),
    lr_schedule=           ("cosine",   "linear",   "constant", "constant"),
)  # fmt: skip


def load(path: str | Path) -> Agent:
    """The agent in a checkpoint or a run's folder, ready to act on the CPU."""
    return load_agent(path, Agent, Args)


if __name__ == "__main__":
    main(train, Args, PRESETS)
