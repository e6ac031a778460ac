"""TD3: DDPG with three guards against an actor that exploits its critic's errors.

ddpg.py trusts one critic. This file has two, and bootstraps from the lower. It adds noise to the
target's action, so that a narrow peak counts for little, and it moves the actor and the targets
less often than the critics. A transition's priority is the critics' mean absolute TD error.

Paper: Fujimoto, van Hoof and Meger 2018, "Addressing function approximation error in actor-critic
methods".

    python algos/td3.py --env-id Pendulum-v1
    python algos/td3.py --env-id Hopper-v5

Differs from ddpg.py in: Args.weight_decay, Agent.value, compute_targets, critic_loss, update,
train, Network, make_torso.
"""

import copy
import itertools
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

sys.path.append(str(Path(__file__).resolve().parents[1]))  # where a checkout has common/

from common.checkpoints import load_agent
from common.device import MixedPrecision
from common.distributed import average_gradients
from common.flags import PRESET, BatchSize, Count, Few, Interval
from common.flags import NonNegative, Positive, Resumable, RunArgs, Share, Whole, preset_table
from common.replay import Batch, Replay
from common.run import Run, main
from common.spaces import RewardScaler, Scaler, Spec

import torch
from torch import Tensor, nn, optim
from torch.nn import functional as F

Optimizers = dict[str, optim.Optimizer]


@dataclass(kw_only=True)
class Args(RunArgs):
    algo, actions = "td3", "bounded"
    policy_noise: NonNegative = 0.2  # σ on the target's action, as if each ran from -1 to 1
    noise_clip: NonNegative = 0.5  # that noise is kept within plus and minus this
    policy_frequency: Few = PRESET  # critic updates for each move of the actor and the targets
    agreement: bool = PRESET  # the critics learn most from transitions that they agree on
    gamma: Share = PRESET  # γ, the discount
    tau: Share = PRESET  # how far the target networks move each time
    per: bool = False  # prioritized replay: sample transitions with large errors more often
    per_alpha: Share = 0.5  # α: 0 samples uniformly, 1 in proportion to priority
    per_beta: Share = 0.4  # β at the start, rising to 1: how fully the bias of α is undone
    n_step: Few = PRESET  # rewards to sum before bootstrapping
    noise: Literal["gaussian", "ou"] = PRESET  # independent each step, or Ornstein-Uhlenbeck
    exploration_noise: NonNegative = PRESET  # σ at step 0, as if each action ran from -1 to 1
    end_noise: NonNegative = PRESET  # σ from --exploration-steps on
    exploration_steps: Count = PRESET  # steps over which σ moves
    buffer_size: Count = PRESET  # transitions that each process's replay holds
    buffer_device: Resumable[Literal["auto", "cpu"]] = "auto"  # auto keeps the replay on --device
    batch_size: BatchSize = PRESET  # transitions that each process samples for an update
    learning_starts: Whole = PRESET  # steps of random play before the first update
    train_frequency: Interval = PRESET  # steps between updates; 0.5 is two updates a step
    learning_rate: NonNegative = PRESET  # the critic's, at the start
    actor_learning_rate: NonNegative = PRESET  # the actor's, at the start
    lr_schedule: Literal["constant", "linear", "cosine"] = PRESET  # the last two fall to zero
    weight_decay: NonNegative = 0.0  # the L2 penalty on the critic's weights
    max_grad_norm: Positive | None = None  # clip each network's gradient to this norm
    env_id: str = "Pendulum-v1"  # a Gymnasium id or my_module:NAME, with bounded Box actions


class Agent(nn.Module):
    def __init__(self, spec: Spec, args: Args) -> None:
        super().__init__()
        self.spec, size = spec, spec.num_actions
        self.scaler = Scaler(spec, standardise=args.network != "nature")
        self.reward_scaler = RewardScaler(args.gamma, by_returns=True, centre="rewards")
        self.actor = Network(self.scaler, 0, size, args)
        self.critic = nn.ModuleList(Network(self.scaler, size, 1, args) for _ in range(2))
        self.low = nn.Buffer(torch.tensor(spec.action_low))
        self.high = nn.Buffer(torch.tensor(spec.action_high))

    def policy(self, obs: Tensor) -> Tensor:
        """μ(s), [batch, actions]."""
        return self.actor(self.scaler(obs)).tanh()

    def value(self, obs: Tensor, actions: Tensor) -> Tensor:
        """Q₁(s, a), [batch]."""
        return self.critic[0](self.scaler(obs), actions).squeeze(1)

    def values(self, obs: Tensor, actions: Tensor) -> Tensor:
        """Q₁(s, a) and Q₂(s, a), [batch, 2]."""
        inputs = self.scaler(obs)
        return torch.cat([critic(inputs, actions) for critic in self.critic], dim=1)

    def to_env(self, actions: Tensor) -> Tensor:
        """From -1 to 1, as every action is in this file, to the env's bounds."""
        return self.low.lerp(self.high, (actions + 1) / 2).reshape(-1, *self.spec.action_shape)

    def act(self, obs: Tensor) -> Tensor:
        """The policy's actions, within the env's bounds."""
        return self.to_env(self.policy(obs))


@torch.no_grad()
def compute_targets(agent: Agent, target: Agent, batch: Batch, args: Args) -> Tensor:
    """r + γ min Q'(s', μ'(s') + clipped noise), [batch]."""
    actions = target.policy(batch.next_obs)
    noise = (args.policy_noise * torch.randn_like(actions)).clamp(-args.noise_clip, args.noise_clip)
    next_values = target.values(batch.next_obs, (actions + noise).clamp(-1, 1)).amin(1)
    return agent.reward_scaler(batch.rewards) + batch.discounts * next_values


def critic_loss(agent: Agent, target: Agent, batch: Batch, args: Args) -> tuple[Tensor, Tensor]:
    """Both critics' squared errors against the same target, and each transition's priority."""
    targets = compute_targets(agent, target, batch, args)
    errors = targets[:, None] - agent.values(batch.obs, batch.actions)  # [batch, 2]
    gaps = (errors[:, 0] - errors[:, 1]).detach().abs()  # |Q₁ - Q₂|, in which the target cancels
    weights = batch.weights / (1 + 2 * args.agreement * (gaps / (gaps.mean() + 1e-20)).square())
    return (weights * errors.square().sum(1)).mean(), errors.detach().abs().mean(1)


def actor_loss(agent: Agent, batch: Batch) -> Tensor:
    """-Q(s, μ(s)): its gradient moves each action uphill on the critic."""
    outputs = agent.actor(agent.scaler(batch.obs))  # [batch, actions]
    losses = -agent.value(batch.obs, outputs.tanh())
    return (batch.weights * (losses + saturation(outputs))).mean()


def update(
    agent: Agent, target: Agent, optimizers: Optimizers, batch: Batch, args: Args, full: bool = True
) -> tuple[Tensor, dict[str, Tensor]]:
    """A step for the critics and, if `full`, all the rest. Returns new priorities, and metrics."""
    loss, priorities = critic_loss(agent, target, batch, args)
    descend(loss, agent.critic, optimizers["optimizer"], args)
    metrics = {"losses/loss": loss.detach()}
    if full:
        policy_loss = actor_loss(agent, batch)
        descend(policy_loss, agent.actor, optimizers["actor_optimizer"], args)
        move_target(target, agent, args.tau)
        metrics["losses/actor_loss"] = policy_loss.detach()
    return priorities, metrics


def descend(loss: Tensor, network: nn.Module, optimizer: optim.Optimizer, args: Args) -> None:
    """One gradient step for the optimiser's weights alone."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    loss.backward(inputs=weights)
    average_gradients(network)  # over torchrun's processes, if there are several
    if args.max_grad_norm:
        nn.utils.clip_grad_norm_(weights, args.max_grad_norm)
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def move_target(target: nn.Module, agent: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), agent.parameters(), strict=True):
        old.lerp_(new, tau)
    for stale, fresh in zip(target.buffers(), agent.buffers(), strict=True):
        stale.copy_(fresh)


def sigma_at(steps_done: int, args: Args) -> float:
    start, end = args.exploration_noise, args.end_noise
    return start + (end - start) * min(1.0, steps_done / args.exploration_steps)


def next_noise(noise: Tensor, args: Args) -> Tensor:
    """Unit Gaussian noise. Ornstein-Uhlenbeck's adds 0.85 of the last, so is 1.9 times as wide."""
    return (0.85 if args.noise == "ou" else 0.0) * noise + torch.randn_like(noise)


@torch.no_grad()
def explore(agent: Agent, obs: Tensor, noise: Tensor, steps_done: int, args: Args) -> Tensor:
    if steps_done < args.learning_starts:
        return torch.rand_like(noise) * 2 - 1
    return (agent.policy(obs) + sigma_at(steps_done, args) * noise).clamp(-1, 1)


def train(args: Args) -> dict[str, Any]:
    with Run(args, PRESETS, actions=args.actions, check=check_flags) as run:
        args, envs = run.args, run.envs
        agent = Agent(envs.spec, args).to(run.device)
        target = copy.deepcopy(agent).requires_grad_(False)
        target.scaler, target.reward_scaler = agent.scaler, agent.reward_scaler
        optimizers = make_optimizers(agent, args)
        replay = Replay.from_flags(envs, args, offset=agent.reward_scaler.offset)
        obs = run.start(agent=agent, target=target, replay=replay, **optimizers)
        noise = torch.zeros(args.num_envs, envs.spec.num_actions, device=run.device)
        updates = itertools.count(1)

        @run.compile_update  # which does nothing without --compile
        def learn(beta: float, full: bool) -> dict[str, Tensor]:
            batch = replay.sample(args.batch_size, beta=beta)
            priorities, metrics = update(agent, target, optimizers, batch, args, full)
            replay.update_priorities(batch.indices, priorities)
            return metrics

        while run.running():
            noise = next_noise(noise, args)
            run.log({"charts/noise": sigma_at(run.step, args)})
            actions = explore(agent, obs, noise, run.step, args)
            envs.send(agent.to_env(actions))  # half of `envs.step`: they run as we learn

            agent.scaler.update(obs)
            if run.step >= args.learning_starts and replay.ready:
                anneal(run.progress, args, *optimizers.values())
                beta = args.per_beta + (1 - args.per_beta) * run.progress
                for _ in range(run.due(args.train_frequency)):  # with many envs, maybe several
                    run.log(learn(beta, next(updates) % args.policy_frequency == 0))

            step = envs.recv()
            replay.add(obs, actions, step)
            agent.reward_scaler.update(step.reward, step.done)
            run.record(step)
            obs = step.obs
            noise[step.done.nonzero()[0]] = 0  # a new episode inherits no drift
        return run.finish()


# ---- The parts ----


def saturation(outputs: Tensor) -> Tensor:
    """A penalty, [batch], on outputs so far out on tanh's flat ends that no gradient gets back."""
    return F.softshrink(outputs, 2.5).square().sum(1)  # zero until tanh is 0.99


class Network(nn.Module):
    """The actor or a critic: two hidden layers. A critic's actions are `extra` inputs."""

    def __init__(self, scaler: Scaler, extra: int, outputs: int, args: Args) -> None:
        super().__init__()
        (self.torso, size), width = make_torso(scaler, args), args.hidden_size
        self.hidden = nn.Sequential(*normed_layer(size + extra, width), *normed_layer(width, width))
        self.output = nn.Linear(width, outputs)
        for weight in self.output.parameters():
            nn.init.uniform_(weight, -3e-3, 3e-3)  # so that tanh starts far from its flat ends

    def forward(self, inputs: Tensor, *actions: Tensor) -> Tensor:
        return self.output(self.hidden(torch.cat([self.torso(inputs), *actions], dim=1)))


def make_torso(scaler: Scaler, args: Args) -> tuple[nn.Module, int]:
    """Scaled observations to features, and how many. Images go through convolutions first."""
    layers, size, nature = MixedPrecision(args.precision), scaler.shape[0], args.network == "nature"
    if args.network == "mlp":
        return nn.Identity(), size
    first, rest = (32, 64) if nature else (16, 32)
    plan = [(first, 8, 4, 0), (rest, 4, 2, 0), (rest, 3, 1, 0)]
    if min(scaler.shape[1:]) < 36:  # too small for those strides
        plan = [(first, 3, 1, 1), (rest, 3, 2, 1), (rest, 3, 1, 1)]
    for filters, kernel, stride, padding in plan:
        layers.extend([nn.Conv2d(size, filters, kernel, stride, padding), nn.ReLU(inplace=True)])
        size = filters
    size = layers.append(nn.Flatten())(torch.zeros(1, *scaler.shape)).numel()
    if not nature:
        layers, size = layers.extend(normed_layer(size, 256)), 256
    for layer in layers:  # from torch's default weights, a high learning rate kills most units
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.orthogonal_(layer.weight, math.sqrt(2) if nature else 1.0)
            nn.init.zeros_(layer.get_parameter("bias"))
    return layers, size


def normed_layer(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU()]


def make_optimizers(agent: Agent, args: Args) -> Optimizers:
    actor, critic, decay = agent.actor.parameters(), agent.critic.parameters(), args.weight_decay
    return {
        "actor_optimizer": optim.Adam(actor, args.actor_learning_rate, fused=True),
        "optimizer": optim.Adam(critic, args.learning_rate, weight_decay=decay, fused=True),
    }


def anneal(progress: float, args: Args, *optimizers: optim.Optimizer) -> None:
    cosine = (1 + math.cos(math.pi * progress)) / 2
    scale = {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[args.lr_schedule]
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * scale


def check_flags(args: Args) -> None:
    args.only_if(args.per, "without --per", "per_alpha", "per_beta")
    moves = args.exploration_steps > args.learning_starts
    args.only_if(moves, "within the warm-up", "exploration_noise")


PRESETS = preset_table(
    preset=                   ("continuous", "pixels",     "paper"),
    total_timesteps=          (300_000,      300_000,      1_000_000),
    num_envs=                 (16,           16,           1),
    network=                  ("mlp",        "small",      "mlp"),
    hidden_size=              (128,          256,          256),
    precision=                ("auto",       "auto",       "float32"),
    eval_every=               (100_000,      100_000,      50_000),
    policy_frequency=         (2,            2,            2),
    agreement=                (True,         False,        False),
    gamma=                    (0.99,         0.99,         0.99),
    tau=                      (0.06,         0.02,         5e-3),
    n_step=                   (2,            5,            1),
    noise=                    ("ou",         "ou",         "gaussian"),
    exploration_noise=        (0.2,          0.4,          0.1),
    end_noise=                (0.05,         0.1,          0.1),
    exploration_steps=        (200_000,      100_000,      1),
    buffer_size=              (500_000,      50_000,       1_000_000),
    batch_size=               (256,          64,           256),
    learning_starts=          (5000,         5000,         25_000),
    train_frequency=          (8,            16,           1),
    learning_rate=            (2e-3,         3e-4,         3e-4),
    actor_learning_rate=      (1e-3,         1e-4,         3e-4),
    lr_schedule=              ("linear",     "linear",     "constant"),
)  # fmt: skip


def load(path: str | Path) -> Agent:
    """The agent in a checkpoint or a run's folder, ready to act on the CPU."""
    return load_agent(path, Agent, Args)


if __name__ == "__main__":
    main(train, Args, PRESETS)
