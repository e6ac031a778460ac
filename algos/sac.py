"""SAC: reward the policy for its entropy too, so that it explores by itself.

td3.py adds noise to a deterministic actor. Here the actor gives a Gaussian, squashed by tanh, and
each step is worth α times its entropy too. α is learned, to hold the entropy at a target.

Paper: Haarnoja et al. 2018, "Soft actor-critic algorithms and applications".

    python algos/sac.py --env-id Pendulum-v1

Differs from td3.py in: Args.gamma, Args.n_step, Agent.act, compute_targets, actor_loss, update,
next_noise, explore, train, make_optimizers, check_flags.
"""

import copy
import itertools
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

sys.path.append(str(Path(__file__).resolve().parents[1]))  # where a checkout has common/

from common.checkpoints import load_agent
from common.device import MixedPrecision
from common.distributed import average_gradients
from common.flags import PRESET, BatchSize, Count, Few, Interval
from common.flags import NonNegative, Positive, Resumable, RunArgs, Sets, Share, Whole, preset_table
from common.replay import Batch, Replay
from common.run import Run, main
from common.spaces import RewardScaler, Scaler, Spec

import torch
from torch import Tensor, nn, optim
from torch.nn import functional as F

Optimizers = dict[str, optim.Optimizer]


@dataclass(kw_only=True)
class Args(RunArgs):
    algo, actions = "sac", "bounded"
    alpha: Annotated[Positive | None, Sets("log_alpha")] = PRESET  # α at first; None: see Agent
    target_entropy: float = -1.0  # for each number in an action, as if it ran from -1 to 1
    policy_frequency: Few = PRESET  # critic updates for each move of the actor and the targets
    agreement: bool = PRESET  # the critics learn most from transitions that they agree on
    gamma: Share = 0.99  # γ, the discount
    tau: Share = PRESET  # how far the target networks move each time
    per: bool = False  # prioritized replay: sample transitions with large errors more often
    per_alpha: Share = 0.5  # α: 0 samples uniformly, 1 in proportion to priority
    per_beta: Share = 0.4  # β at the start, rising to 1: how fully the bias of α is undone
    n_step: Few = 1  # rewards to sum before bootstrapping
    noise: Literal["gaussian", "ou"] = PRESET  # independent each step, or Ornstein-Uhlenbeck
    buffer_size: Count = PRESET  # transitions that each process's replay holds
    buffer_device: Resumable[Literal["auto", "cpu"]] = "auto"  # auto keeps the replay on --device
    batch_size: BatchSize = PRESET  # transitions that each process samples for an update
    learning_starts: Whole = PRESET  # steps of random play before the first update
    train_frequency: Interval = PRESET  # steps between updates; 0.5 is two updates a step
    learning_rate: NonNegative = PRESET  # the critic's, at the start
    actor_learning_rate: NonNegative = PRESET  # the actor's, at the start
    alpha_learning_rate: NonNegative = PRESET  # α's, at the start; 0 keeps α as it is
    lr_schedule: Literal["constant", "linear", "cosine"] = PRESET  # the last two fall to zero
    weight_decay: NonNegative = 0.0  # the L2 penalty on the critic's weights
    max_grad_norm: Positive | None = None  # clip each network's gradient to this norm
    env_id: str = "Pendulum-v1"  # a Gymnasium id or my_module:NAME, with bounded Box actions


class Agent(nn.Module):
    def __init__(self, spec: Spec, args: Args) -> None:
        super().__init__()
        self.spec, size, self.fixed_units = spec, spec.num_actions, args.alpha is not None
        self.scaler = Scaler(spec, standardise=args.network != "nature")
        self.reward_scaler = RewardScaler(args.gamma, by_returns=True, centre="rewards")
        self.actor = Network(self.scaler, 0, 2 * size, args)
        self.critic = nn.ModuleList(Network(self.scaler, size, 1, args) for _ in range(2))
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha or 0.01)))
        self.low, self.high = map(nn.Buffer, map(torch.tensor, (spec.action_low, spec.action_high)))

    def alpha(self) -> Tensor:  # in the critics' unit, 0.01 at first. --alpha is in the env's
        return self.log_alpha.exp() / (self.reward_scaler.scale if self.fixed_units else 1)

    def sample(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions from π(·|s), reparameterised so that gradients pass, and their log π, [batch]."""
        means, outputs = self.actor(self.scaler(obs)).chunk(2, dim=1)
        log_stds = -5 + 7 * (outputs.tanh() + 1) / 2  # kept smoothly between -5 and 2
        return squashed_gaussian(means, log_stds, noise)

    def values(self, obs: Tensor, actions: Tensor) -> Tensor:
        """Q₁(s, a) and Q₂(s, a), [batch, 2]."""
        inputs = self.scaler(obs)
        return torch.cat([critic(inputs, actions) for critic in self.critic], dim=1)

    def to_env(self, actions: Tensor) -> Tensor:
        """From -1 to 1, as every action is in this file, to the env's bounds."""
        return self.low.lerp(self.high, (actions + 1) / 2).reshape(-1, *self.spec.action_shape)

    def act(self, obs: Tensor) -> Tensor:
        """The median of π(·|s), within the env's bounds."""
        return self.to_env(self.actor(self.scaler(obs))[:, : self.spec.num_actions].tanh())


def squashed_gaussian(means: Tensor, log_stds: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """a = tanh(u) for u = mean + σ noise, and log π(a), which is log N(u) less log(da / du)."""
    raw = means + log_stds.exp() * noise  # u, [batch, actions]
    log_densities = -noise.square() / 2 - log_stds - math.log(2 * math.pi) / 2
    log_slopes = 2 * (math.log(2) - raw - F.softplus(-2 * raw))  # log(1 - tanh² u), kept finite
    return raw.tanh(), (log_densities - log_slopes).sum(1)


@torch.no_grad()
def compute_targets(agent: Agent, target: Agent, batch: Batch, args: Args) -> Tensor:
    """r + γ (min Q'(s', a') - α log π(a'|s')), with a' sampled from π, [batch]."""
    actions, log_probs = agent.sample(batch.next_obs, torch.randn_like(batch.actions))
    next_values = target.values(batch.next_obs, actions).amin(1) - agent.alpha() * log_probs
    return agent.reward_scaler(batch.rewards) + batch.discounts * next_values


def critic_loss(agent: Agent, target: Agent, batch: Batch, args: Args) -> tuple[Tensor, Tensor]:
    """Both critics' squared errors against the same target, and each transition's priority."""
    targets = compute_targets(agent, target, batch, args)
    errors = targets[:, None] - agent.values(batch.obs, batch.actions)  # [batch, 2]
    gaps = (errors[:, 0] - errors[:, 1]).detach().abs()  # |Q₁ - Q₂|, in which the target cancels
    weights = batch.weights / (1 + 2 * args.agreement * (gaps / (gaps.mean() + 1e-20)).square())
    return (weights * errors.square().sum(1)).mean(), errors.detach().abs().mean(1)


def actor_loss(agent: Agent, batch: Batch) -> tuple[Tensor, Tensor]:
    """α log π(a|s) - min Q(s, a), with a sampled from π. Also the entropy of those samples."""
    actions, log_probs = agent.sample(batch.obs, torch.randn_like(batch.actions))
    losses = agent.alpha() * log_probs - agent.values(batch.obs, actions).amin(1)
    return (batch.weights * losses).mean(), -log_probs.detach().mean()


def alpha_loss(agent: Agent, entropy: Tensor, args: Args) -> Tensor:
    """α falls while the entropy is above its target, and rises while it is below."""
    return agent.log_alpha.exp() * (entropy - args.target_entropy * agent.spec.num_actions)


def update(
    agent: Agent, target: Agent, optimizers: Optimizers, batch: Batch, args: Args, full: bool = True
) -> tuple[Tensor, dict[str, Tensor]]:
    """A step for the critics and, if `full`, all the rest. Returns new priorities, and metrics."""
    loss, priorities = critic_loss(agent, target, batch, args)
    descend(loss, agent.critic, optimizers["optimizer"], args)
    metrics = {"loss": loss}
    if full:
        policy_loss, entropy = actor_loss(agent, batch)
        descend(policy_loss, agent.actor, optimizers["actor_optimizer"], args)
        descend(alpha_loss(agent, entropy, args), agent, optimizers["alpha_optimizer"], args)
        move_target(target.critic, agent.critic, args.tau)
        metrics |= {"actor_loss": policy_loss, "entropy": entropy, "alpha": agent.alpha()}
    return priorities, {f"losses/{name}": value.detach() for name, value in metrics.items()}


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


def next_noise(noise: Tensor, args: Args) -> Tensor:
    """Gaussian noise of variance 1, as π needs. Ornstein-Uhlenbeck's drifts from step to step."""
    correlation = 0.6 if args.noise == "ou" else 0.0
    return correlation * noise + math.sqrt(1 - correlation**2) * torch.randn_like(noise)


@torch.no_grad()
def explore(agent: Agent, obs: Tensor, noise: Tensor, steps_done: int, args: Args) -> Tensor:
    warming_up = steps_done < args.learning_starts
    return torch.rand_like(noise) * 2 - 1 if warming_up else agent.sample(obs, noise)[0]


def train(args: Args) -> dict[str, Any]:
    with Run(args, PRESETS, actions=args.actions, check=check_flags) as run:
        args, envs = run.args, run.envs
        agent = Agent(envs.spec, args).to(run.device)
        target = copy.deepcopy(agent).requires_grad_(False)
        target.scaler, target.reward_scaler = agent.scaler, agent.reward_scaler
        del target.actor, target.log_alpha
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
        return run.finish()


# ---- The parts ----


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
        "alpha_optimizer": optim.Adam([agent.log_alpha], args.alpha_learning_rate, fused=True),
    }


def anneal(progress: float, args: Args, *optimizers: optim.Optimizer) -> None:
    cosine = (1 + math.cos(math.pi * progress)) / 2
    scale = {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[args.lr_schedule]
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * scale


def check_flags(args: Args) -> None:
    args.only_if(args.per, "without --per", "per_alpha", "per_beta")


PRESETS = preset_table(
    preset=                   ("continuous", "pixels",     "paper"),
    total_timesteps=          (300_000,      300_000,      1_000_000),
    num_envs=                 (16,           16,           1),
    network=                  ("mlp",        "small",      "mlp"),
    hidden_size=              (128,          256,          256),
    precision=                ("auto",       "auto",       "float32"),
    eval_every=               (100_000,      100_000,      50_000),
    alpha=                    (None,         None,         1.0),
    policy_frequency=         (2,            2,            1),
    agreement=                (True,         False,        False),
    tau=                      (0.05,         0.02,         5e-3),
    noise=                    ("ou",         "ou",         "gaussian"),
    buffer_size=              (500_000,      50_000,       1_000_000),
    batch_size=               (256,          64,           256),
    learning_starts=          (5000,         5000,         10_000),
    train_frequency=          (6,            16,           1),
    learning_rate=            (2e-3,         3e-4,         3e-4),
    actor_learning_rate=      (1e-3,         1e-4,         3e-4),
    alpha_learning_rate=      (2e-3,         3e-4,         3e-4),
    lr_schedule=              ("linear",     "linear",     "constant"),
)  # fmt: skip


def load(path: str | Path) -> Agent:
    """The agent in a checkpoint or a run's folder, ready to act on the CPU."""
    return load_agent(path, Agent, Args)


if __name__ == "__main__":
    main(train, Args, PRESETS)
