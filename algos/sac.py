"""SAC: pay the policy for its entropy as well as its rewards, so that it explores by itself.

td3.py adds noise to a deterministic actor. Here the actor gives a Gaussian, squashed by tanh, and
each step is worth α times its entropy too. α is learned, to hold the entropy at a target. There is
no target actor. A step's priority is the critics' mean absolute TD error.

Paper: Haarnoja et al. 2018, "Soft actor-critic algorithms and applications".

    python algos/sac.py --env-id Pendulum-v1
    python algos/sac.py --env-id Hopper-v5

The defaults are tuned to learn in minutes: smaller networks, many envs, fewer updates, n-step
returns (with only the last step's entropy), drifting noise and falling rates. --preset paper has
the published settings. Every preset has standardised inputs and LayerNorm.

Below: the flags, the algorithm (from Agent to train), its parts, and the presets.
Differs from td3.py in: Args.check, Agent.policy, compute_targets, actor_loss, update, explore,
train, make_optimizers.
"""

import copy
import itertools
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
if not any(Path(folder, "common/replay.py").exists() for folder in sys.path):
    print("Put plainrl's common/ beside this copy, or make one with tools/fork.py", file=sys.stderr)
    sys.exit(2)

from common.checkpoints import load_agent
from common.device import autocast
from common.distributed import average_gradients, mean_over_processes
from common.flags import PRESET, Count, NonNegative, Positive, RunArgs, Share, Whole, preset_table
from common.replay import Batch, Replay
from common.run import Run, main
from common.spaces import Spec

import torch
from torch import Tensor, nn, optim
from torch.nn import functional as F

Optimizers = dict[str, optim.Optimizer]


@dataclass(kw_only=True)
class Args(RunArgs):
    algo = "sac"
    alpha: Positive = PRESET  # α, the price of entropy, at the start
    target_entropy: float = -1.0  # for each number in an action, as if it ran from -1 to 1
    policy_frequency: Count = PRESET  # critic updates for each move of the actor and the targets
    gamma: Share = PRESET  # γ, the discount
    tau: Share = PRESET  # how far the target networks move each time
    # Extensions
    per: bool = False  # prioritized replay: draw steps with large errors more often
    per_alpha: Share = 0.5  # α: 0 draws evenly, 1 in proportion to priority
    per_beta: Share = 0.4  # β at the start, rising to 1: how fully the bias of α is undone
    n_step: Count = PRESET  # rewards to sum before bootstrapping
    # Exploration
    noise: Literal["gaussian", "ou"] = PRESET  # independent each step, or Ornstein-Uhlenbeck
    # Replay
    buffer_size: Count = PRESET  # steps that each process's replay holds
    buffer_device: Literal["auto", "cpu"] = "auto"  # auto keeps the replay on --device
    batch_size: Count = PRESET  # steps in each process's share of an update
    learning_starts: Whole = PRESET  # steps of random play before the first update
    train_frequency: Positive = PRESET  # steps between updates; 0.5 is two updates a step
    # Optimiser
    learning_rate: NonNegative = PRESET  # the critic's, at the start
    actor_learning_rate: NonNegative = PRESET  # the actor's, at the start
    alpha_learning_rate: NonNegative = PRESET  # α's, at the start; 0 keeps α as it is
    lr_schedule: Literal["constant", "linear", "cosine"] = PRESET  # the last two fall to zero
    weight_decay: NonNegative = PRESET  # the L2 penalty on the critic's weights
    max_grad_norm: Positive | None = None  # clip each network's gradient to this length
    # Env
    env_id: str = "Pendulum-v1"  # a Gymnasium id or my_module:NAME, with bounded Box actions

    def check(self) -> None:
        super().check()
        self.only_if(self.per, "without --per", "per_alpha", "per_beta")


class Agent(nn.Module):
    """Inside, every action runs from -1 to 1. Only `to_env` knows the env's bounds."""

    def __init__(self, spec: Spec, args: Args) -> None:
        super().__init__()
        self.num_actions, self.action_shape = spec.num_actions, spec.action_shape
        self.actor = Network(spec, 0, 2 * spec.num_actions, args)
        self.critic = nn.ModuleList(Network(spec, spec.num_actions, 1, args) for _ in range(2))
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha)))
        self.low = nn.Buffer(torch.tensor(spec.action_low))
        self.high = nn.Buffer(torch.tensor(spec.action_high))

    def policy(self, obs: Tensor) -> Tensor:
        """The middle of π(·|s), [batch, actions]."""
        return self.actor(obs)[:, : self.num_actions].tanh()

    def draw(self, obs: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Actions from π(·|s), through which gradients pass, and their log π, [batch]."""
        means, spreads = self.actor(obs).chunk(2, dim=1)
        log_stds = 3.5 * spreads.tanh() - 1.5  # from -5 to 2
        noise = torch.randn_like(means) if noise is None else noise
        return squashed_gaussian(means, log_stds, noise)

    def values(self, obs: Tensor, actions: Tensor) -> Tensor:
        """Q₁(s, a) and Q₂(s, a), [batch, 2]."""
        return torch.cat([critic(obs, actions) for critic in self.critic], dim=1)

    def to_env(self, actions: Tensor) -> Tensor:
        return self.low.lerp(self.high, (actions + 1) / 2).reshape(-1, *self.action_shape)

    def act(self, obs: Tensor) -> Tensor:
        """The policy's actions, within the env's bounds."""
        return self.to_env(self.policy(obs))

    forward = act  # what torch.export traces


def squashed_gaussian(means: Tensor, log_stds: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """a = tanh(u) for u = mean + σ noise, and log π(a), which is log N(u) less log(da / du)."""
    raw = means + log_stds.exp() * noise  # u, [batch, actions]
    log_densities = -noise.square() / 2 - log_stds - math.log(2 * math.pi) / 2
    log_slopes = 2 * (math.log(2) - raw - F.softplus(-2 * raw))  # log(1 - tanh² u), kept finite
    return raw.tanh(), (log_densities - log_slopes).sum(1)


@torch.no_grad()
def compute_targets(agent: Agent, target: Agent, batch: Batch, args: Args) -> Tensor:
    """r + γ (min Q'(s', a') - α log π(a'|s')), with a' drawn from π, [batch]."""
    actions, log_probs = agent.draw(batch.next_obs)
    next_values = target.values(batch.next_obs, actions).amin(1) - agent.log_alpha.exp() * log_probs
    return batch.rewards + batch.discounts * next_values


def critic_loss(agent: Agent, target: Agent, batch: Batch, args: Args) -> tuple[Tensor, Tensor]:
    """Both critics' squared errors against the same target, and each step's priority."""
    targets = compute_targets(agent, target, batch, args)
    errors = targets[:, None] - agent.values(batch.obs, batch.actions)  # [batch, 2]
    return (batch.weights * errors.square().sum(1)).mean(), errors.detach().abs().mean(1)


def actor_loss(agent: Agent, batch: Batch) -> tuple[Tensor, Tensor]:
    """α log π(a|s) - min Q(s, a), with a drawn from π. Also the entropy that those draws show."""
    actions, log_probs = agent.draw(batch.obs)
    losses = agent.log_alpha.exp() * log_probs - agent.values(batch.obs, actions).amin(1)
    return (batch.weights * losses).mean(), -log_probs.detach().mean()


def alpha_loss(agent: Agent, entropy: Tensor, args: Args) -> Tensor:
    """α falls while the entropy is above its target, and rises while it is below."""
    return agent.log_alpha.exp() * (entropy - args.target_entropy * agent.num_actions)


def update(
    agent: Agent, target: Agent, optimizers: Optimizers, batch: Batch, args: Args, full: bool = True
) -> tuple[Tensor, dict[str, Tensor]]:
    """A step for the critics and, if `full`, all the rest. Returns new priorities, and metrics."""
    loss, priorities = critic_loss(agent, target, batch, args)
    descend(loss, agent.critic, optimizers["optimizer"], args)
    metrics = {"losses/loss": loss.detach()}
    if full:
        policy_loss, entropy = actor_loss(agent, batch)
        descend(policy_loss, agent.actor, optimizers["actor_optimizer"], args)
        descend(alpha_loss(agent, entropy, args), agent, optimizers["alpha_optimizer"], args)
        move_target(target.critic, agent.critic, args.tau)
        metrics["losses/actor_loss"] = policy_loss.detach()
        metrics |= {"losses/entropy": entropy, "losses/alpha": agent.log_alpha.detach().exp()}
    return priorities, metrics


def descend(loss: Tensor, network: nn.Module, optimizer: optim.Optimizer, args: Args) -> None:
    """One gradient step for `network` alone."""
    weights = optimizer.param_groups[0]["params"]
    loss.backward(inputs=weights)
    average_gradients(network)
    if args.max_grad_norm:
        nn.utils.clip_grad_norm_(weights, args.max_grad_norm)
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def move_target(target: nn.Module, agent: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), agent.parameters(), strict=True):
        old.lerp_(new, tau)


def next_noise(noise: Tensor, args: Args) -> Tensor:
    """Noise with σ = 1, [envs, actions]. Ornstein-Uhlenbeck's keeps 1 - θ of the last, θ = 0.15."""
    return (0.85 if args.noise == "ou" else 0.0) * noise + torch.randn_like(noise)


@torch.no_grad()
def explore(agent: Agent, obs: Tensor, noise: Tensor, step: int, args: Args) -> Tensor:
    if step < args.learning_starts:
        return torch.rand_like(noise) * 2 - 1
    return agent.draw(obs, noise)[0]


def train(args: Args) -> dict[str, Any]:
    with Run(args, PRESETS, actions="bounded") as run:
        args, envs = run.args, run.envs
        agent = Agent(envs.spec, args).to(run.device)
        target = copy.deepcopy(agent).requires_grad_(False)
        del target.actor, target.log_alpha
        optimizers = make_optimizers(agent, args)
        replay = Replay.from_flags(envs, args)
        obs = run.start(agent=agent, target=target, replay=replay, **optimizers)
        noise = torch.zeros(args.num_envs, agent.num_actions, device=run.device)
        updates = itertools.count(1)

        @run.compile_update  # with --compile, all of this becomes one graph for each `full`
        def learn(beta: float, full: bool) -> dict[str, Tensor]:
            batch = replay.sample(args.batch_size, beta=beta)
            priorities, metrics = update(agent, target, optimizers, batch, args, full)
            replay.update_priorities(batch.indices, priorities)
            return metrics

        while run.running():
            noise = next_noise(noise, args)
            actions = explore(agent, obs, noise, run.step, args)
            envs.send(agent.to_env(actions))

            if run.step < args.learning_starts or not replay.ready:
                for network in (agent.actor, *agent.critic, *target.critic):
                    network.torso.watch(obs)
            else:
                anneal(optimizers, run.progress, args)
                beta = args.per_beta + (1 - args.per_beta) * run.progress
                for _ in range(run.due(args.train_frequency)):
                    run.log(learn(beta, next(updates) % args.policy_frequency == 0))

            step = envs.recv()
            replay.add(obs, actions, step)
            run.record(step)
            obs = step.obs
            noise[step.done.nonzero()[0]] = 0  # a new episode inherits no drift

        return run.finish()


# ---- The parts ----


class Network(nn.Module):
    """The actor or a critic: two hidden layers. A critic's actions join at the first."""

    def __init__(self, spec: Spec, actions_in: int, outputs: int, args: Args) -> None:
        super().__init__()
        self.torso, self.hidden, width = Torso(spec, args), nn.Sequential(), args.hidden_size
        for size in (self.torso.size + actions_in, width):
            # Without the norm, large values push every unit fully on or off.
            self.hidden.extend([nn.Linear(size, width), nn.LayerNorm(width), nn.ReLU()])
        self.output = nn.Linear(width, outputs)
        for weight in self.output.parameters():
            nn.init.uniform_(weight, -3e-3, 3e-3)  # so that tanh starts far from its flat ends

    def forward(self, obs: Tensor, *actions: Tensor) -> Tensor:
        inputs = torch.cat([self.torso(obs).float(), *actions], dim=1)
        return self.output(self.hidden(inputs))


class Torso(nn.Module):
    """Observations to features: vectors are standardised, and images convolved."""

    def __init__(self, spec: Spec, args: Args) -> None:
        super().__init__()
        self.network, self.low_precision = args.network, args.precision == "bfloat16"
        self.layers = nn.Sequential()
        self.size = spec.obs_shape[0]
        if spec.pixels:
            widths = (32, 64, 64) if args.network == "nature" else (16, 32, 32)
            shapes = [(8, 4, 0), (4, 2, 0), (3, 1, 0)]  # kernel, stride, padding
            if min(spec.obs_shape[1:]) < 36:  # too small for those strides
                shapes = [(3, 1, 1), (3, 2, 1), (3, 1, 1)]
            conv = MotionConv if args.network == "small" and spec.stack > 1 else nn.Conv2d
            for width, shape in zip(widths, shapes, strict=True):
                self.layers.extend([conv(self.size, width, *shape), nn.ReLU(inplace=True)])
                self.size, conv = width, nn.Conv2d
            self.size = self.layers.append(nn.Flatten())(torch.zeros(1, *spec.obs_shape)).numel()
            self.offset = nn.Buffer(torch.zeros(1, *spec.obs_shape))  # minus the mean image
        else:
            self.mean = nn.Buffer(torch.zeros(self.size))
            self.variance = nn.Buffer(torch.ones(self.size))
            self.zoom = nn.Buffer(torch.zeros(self.size))  # on features in very small units
        self.watched = nn.Buffer(torch.zeros(()))
        if args.network == "small":
            self.layers.extend([nn.Linear(self.size, 256), nn.LayerNorm(256), nn.ReLU()])
            self.size = 256
        if spec.pixels:  # from torch's default weights, a high learning rate kills most units
            for layer in self.layers:
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    nn.init.orthogonal_(layer.weight, 1 if args.network == "small" else 2**0.5)
                    nn.init.zeros_(layer.get_parameter("bias"))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def watch(self, obs: Tensor) -> None:
        """Learn from the warm-up what is usual, so that `forward` can make the rest stand out."""
        share, mean = 1 / self.watched.add_(1), mean_over_processes(obs.float().mean(0))
        if self.network == "small":
            self.offset.lerp_(mean / -64, share)
        elif self.network == "mlp":
            variance = mean_over_processes((obs - mean).square().mean(0))
            self.variance.lerp_(variance + (1 - share) * (mean - self.mean).square(), share)
            self.mean.lerp_(mean, share)
            tiny = (self.variance > 0) & (self.variance < 1e-4)
            self.zoom.copy_(self.variance.rsqrt().where(tiny, 0) / 3)

    def forward(self, obs: Tensor) -> Tensor:
        bfloat16 = self.low_precision and self.training
        if self.network == "mlp":  # ε keeps a feature that barely moved from growing over tenfold
            zoomed = ((obs - self.mean) * self.zoom).clamp(-10, 10)
            obs = F.batch_norm(obs, self.mean, self.variance, eps=0.01) + zoomed
        else:
            offset = self.offset.bfloat16() if bfloat16 else self.offset
            obs = offset.add(obs, alpha=1 / 64 if self.network == "small" else 1 / 255)
        with autocast(obs, enabled=bfloat16):
            return self.layers(obs)


class MotionConv(nn.Conv2d):
    """Weighs what differs between stacked frames by 2, and what they share by 1/2."""

    def forward(self, frames: Tensor) -> Tensor:
        weight = 2 * self.weight - 1.5 * self.weight.mean(1, keepdim=True)
        return F.conv2d(frames, weight, self.bias, self.stride, self.padding)


def make_optimizers(agent: Agent, args: Args) -> Optimizers:
    fused = agent.low.device.type in ("cpu", "cuda", "mps")  # one kernel for all the weights
    actor, critic, decay = agent.actor.parameters(), agent.critic.parameters(), args.weight_decay
    return {
        "actor_optimizer": optim.Adam(actor, args.actor_learning_rate, fused=fused),
        "optimizer": optim.Adam(critic, args.learning_rate, weight_decay=decay, fused=fused),
        "alpha_optimizer": optim.Adam([agent.log_alpha], args.alpha_learning_rate, fused=fused),
    }


def anneal(optimizers: Optimizers, progress: float, args: Args) -> None:
    cosine = (1 + math.cos(math.pi * progress)) / 2
    scale = {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[args.lr_schedule]
    for optimizer in optimizers.values():
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * scale


PRESETS = preset_table(
    preset=                   ("continuous", "pixels",     "paper"),
    total_timesteps=          (300_000,      300_000,      1_000_000),
    num_envs=                 (16,           16,           1),
    network=                  ("mlp",        "small",      "mlp"),
    hidden_size=              (128,          256,          256),
    precision=                ("auto",       "auto",       "float32"),
    eval_every=               (100_000,      100_000,      50_000),
    alpha=                    (0.2,          0.1,          1.0),
    policy_frequency=         (2,            2,            1),
    gamma=                    (0.995,        0.99,         0.99),
    tau=                      (0.03,         0.02,         5e-3),
    n_step=                   (5,            3,            1),
    noise=                    ("ou",         "ou",         "gaussian"),
    buffer_size=              (500_000,      50_000,       1_000_000),
    batch_size=               (128,          64,           256),
    learning_starts=          (5000,         5000,         10_000),
    train_frequency=          (4,            16,           1),
    learning_rate=            (2e-3,         3e-4,         3e-4),
    actor_learning_rate=      (1e-3,         1e-4,         3e-4),
    alpha_learning_rate=      (2e-3,         3e-4,         3e-4),
    lr_schedule=              ("linear",     "linear",     "constant"),
    weight_decay=             (0.0,          0.0,          0.0),
)  # fmt: skip


def load(path: str | Path) -> Agent:
    """The agent in a checkpoint or a run's folder, ready to act on the CPU."""
    return load_agent(path, Agent, Args)


if __name__ == "__main__":
    main(train, Args, PRESETS)
