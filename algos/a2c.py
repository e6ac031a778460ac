"""A2C: make the actions that went better than expected more likely.

Many envs play a few steps. A critic V(s) says what was expected, the advantage says how much
better each action went, and one gradient step on all of it trains the actor and the critic.

Paper: Mnih et al. 2016, "Asynchronous methods for deep reinforcement learning", made synchronous.

    python algos/a2c.py --env-id CartPole-v1
    python algos/a2c.py --env-id Pendulum-v1

Differs from vac.py in: Args, Agent, Loss, compute_loss, update, collect, train, make_torso,
make_optimizer.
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
from common.flags import PRESET, NonNegative, Positive, RolloutSteps, RunArgs, Share, preset_table
from common.run import Run, main
from common.spaces import RewardScaler, Scaler, Spec

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.distributions import Categorical, Distribution, Independent, Normal
from torch.nn import functional as F

Loss = tuple[Tensor, dict[str, Tensor]]  # the loss, and metrics


@dataclass(kw_only=True)
class Args(RunArgs):
    algo, actions = "a2c", "multi"
    num_steps: RolloutSteps = PRESET  # steps of each env in a rollout
    gamma: Share = PRESET  # γ, the discount
    gae_lambda: Share = PRESET  # λ: 0 trusts the critic after one step, 1 only at the rollout's end
    ent_coef: NonNegative = PRESET  # the weight of the policy's entropy bonus
    vf_coef: NonNegative = PRESET  # the weight of the critic's squared error
    norm_obs: bool = PRESET  # standardise vectors, or subtract the mean image
    norm_reward: bool = PRESET  # divide rewards by a running measure of their size
    optimizer: Literal["adam", "rmsprop"] = PRESET  # each with ε = 1e-5
    learning_rate: NonNegative = PRESET  # at the start
    lr_schedule: Literal["constant", "linear", "cosine"] = PRESET  # the last two fall to zero
    max_grad_norm: Positive | None = 0.5  # clip the gradient to this norm


class Agent(nn.Module):
    def __init__(self, spec: Spec, args: Args) -> None:
        super().__init__()
        self.spec, self.scaler = spec, Scaler(spec, standardise=args.norm_obs)
        self.reward_scaler = RewardScaler(args.gamma, by_returns=not spec.pixels, centre="rewards")
        self.torso, size = make_torso(self.scaler, args)
        # Convolutions are costly enough to share. On vectors the critic does better with its own.
        self.critic_torso = make_torso(self.scaler, args)[0] if args.network == "mlp" else None
        self.actor = orthogonal(nn.Linear(size, spec.num_actions), gain=0.01)
        self.critic = orthogonal(nn.Linear(size, 1), gain=1.0)
        if not spec.discrete:
            self.log_std = nn.Parameter(torch.full((spec.num_actions,), -0.7))  # σ is 0.5
            self.low = nn.Buffer(torch.tensor(spec.action_low))
            self.high = nn.Buffer(torch.tensor(spec.action_high))

    def features(self, obs: Tensor) -> Tensor:
        return self.torso(self.scaler(obs))

    def policy(self, features: Tensor, obs: Tensor) -> Distribution:
        """π(·|s), under any mask in `obs`. Validating its arguments would wait for the device."""
        if not self.spec.discrete:
            normal = Normal(self.actor(features), self.log_std.exp(), validate_args=False)
            return Independent(normal, 1, validate_args=False)
        logits = allowed_logits(self.actor(features), obs, self.spec)
        choice = Categorical(logits=logits, validate_args=False)
        return Independent(choice, 1, validate_args=False) if self.spec.branches else choice

    def values(self, obs: Tensor, features: Tensor | None = None) -> Tensor:
        """V(s), [batch]. Given the actor's features, a shared torso need not run again."""
        if self.critic_torso is not None:
            features = self.critic_torso(self.scaler(obs))
        return self.critic(self.features(obs) if features is None else features)[:, 0]

    def act(self, obs: Tensor) -> Tensor:
        """The likeliest actions, ready for the env."""
        return to_env(self.policy(self.features(obs), obs).mode, self)


def gae(
    rewards: Tensor, values: Tensor, next_values: Tensor, terminal: Tensor, done: Tensor, args: Args
) -> Tensor:
    """A = Σ (γλ)^k δ_k, up to the episode's end (Schulman et al. 2016). All are [steps, envs].

    A time limit is `done` but not `terminal`: the sum stops there, and its last δ bootstraps.
    """
    advantages = rewards + args.gamma * next_values * ~terminal - values  # δ
    carries = args.gamma * args.gae_lambda * ~(terminal | done)
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += carries[t] * advantages[t + 1]
    return advantages


def policy_loss(log_probs: Tensor, advantages: Tensor) -> Tensor:
    """-A log π(a|s), whose gradient is the policy gradient. Both are [batch]."""
    return -(advantages * log_probs).mean()


class Rollout(NamedTuple):
    """--num-steps of every env, flattened to [steps * envs, ...]."""

    obs: Tensor
    actions: Tensor  # as sampled, before any clipping
    advantages: Tensor
    returns: Tensor  # the critic's targets


def compute_loss(agent: Agent, batch: Rollout, args: Args) -> Loss:
    features = agent.features(batch.obs)
    policy, values = agent.policy(features, batch.obs), agent.values(batch.obs, features)
    actor_loss = policy_loss(policy.log_prob(batch.actions), batch.advantages)
    critic_loss = (batch.returns - values).square().mean()
    entropy = policy.entropy().mean()
    loss = actor_loss + args.vf_coef * critic_loss - args.ent_coef * entropy
    if not agent.spec.discrete:
        loss = loss + overshoot(policy.mean, agent)
    metrics = {
        "losses/loss": loss,
        "losses/policy_loss": actor_loss,
        "losses/value_loss": critic_loss,
        "losses/entropy": entropy,
    }
    return loss, {name: value.detach() for name, value in metrics.items()}


def update(
    agent: Agent, optimizer: optim.Optimizer, batch: Rollout, args: Args
) -> dict[str, Tensor]:
    """One gradient step. Returns metrics."""
    loss, metrics = compute_loss(agent, batch, args)
    loss.backward()
    average_gradients(agent)  # over torchrun's processes, if there are several
    if args.max_grad_norm:
        nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    optimizer.step()
    optimizer.zero_grad()
    return metrics


@torch.no_grad()
def collect(run: Run[Args], agent: Agent, obs: Tensor) -> tuple[Rollout, Tensor]:
    """Play a rollout from `obs`. Returns it, and the observations to go on from."""
    args, played, outcomes, timed_out = run.args, [], [], {}
    for t in range(args.num_steps):
        features = agent.features(obs)
        actions = agent.policy(features, obs).sample()
        step = run.envs.step(to_env(actions, agent))
        run.record(step)
        played.append((obs, features, actions))
        outcomes.append((step.reward, step.terminal, step.done))
        if (step.done & ~step.terminal).any():
            timed_out[t] = step.next_obs
        obs = step.obs
        if run.stopping():  # as after Ctrl-C
            break

    # From a tuple for each step to a tensor for each field
    all_obs, features, actions = map(torch.cat, zip(*played, strict=True))
    arrays = map(np.stack, zip(*outcomes, strict=True))  # [steps, envs]
    rewards, terminal, done = (torch.as_tensor(x, device=run.device) for x in arrays)
    values = agent.values(all_obs, features).view_as(rewards)
    next_values = torch.cat([values[1:], agent.values(obs)[None]])
    for t, final_obs in timed_out.items():  # after a time limit, the next row is a new episode's
        next_values[t] = agent.values(final_obs)
    if args.norm_reward:
        agent.reward_scaler.update(rewards, done)
        rewards = agent.reward_scaler(rewards - agent.reward_scaler.offset)
    advantages = gae(rewards, values, next_values, terminal, done, args).flatten()
    rollout = Rollout(all_obs, actions, advantages, advantages + values.flatten())
    return run.envs.without_resets(rollout), obs  # a batched env may spend steps on those


def train(args: Args) -> dict[str, Any]:
    with Run(args, PRESETS, actions=args.actions) as run:
        args, spec = run.args, run.envs.spec
        agent = Agent(spec, args).to(run.device)
        optimizer = make_optimizer(agent, args)
        obs = run.start(agent=agent, optimizer=optimizer)
        agent.scaler.begin(obs)
        learn = run.compile_update(update)  # which is `update` itself, without --compile

        while run.running():
            anneal(run.progress, args, optimizer)
            rollout, obs = collect(run, agent, obs)
            if run.stopping():  # a rollout that was cut short is not learned from
                continue
            run.log(learn(agent, optimizer, rollout, args))
            run.log({"losses/explained_variance": explained_variance(rollout)})
            # Only now, so that the update saw the inputs that the actor saw
            agent.scaler.update(obs if spec.pixels else rollout.obs)
        return run.finish()


# ---- The parts ----


def allowed_logits(outputs: Tensor, obs: Tensor, spec: Spec) -> Tensor:
    """[batch, choices], or for a MultiDiscrete [batch, parts, choices]. A mask ends `obs`."""
    if spec.mask_size:
        outputs = outputs.masked_fill(obs[:, -spec.mask_size :] == 0, -1e9)
    if not spec.branches:
        return outputs
    parts, widest = outputs.split(list(spec.branches), dim=1), max(spec.branches)
    return torch.stack([F.pad(x, (0, widest - x.shape[1]), value=-1e9) for x in parts], dim=1)


def overshoot(means: Tensor, agent: Agent) -> Tensor:
    """A penalty on means beyond the bounds, where all samples clip alike and none leads back."""
    bounded = (agent.high - agent.low).isfinite()
    return 3 * (F.softshrink(means, 1.0) * bounded).square().sum(1).mean()


def to_env(actions: Tensor, agent: Agent) -> Tensor:
    """Count from each start, or stretch [-1, 1] over each finite range and clip to the bounds."""
    spec = agent.spec
    if spec.branches:
        actions = actions + actions.new_tensor(spec.action_low)
    elif spec.discrete:
        return actions + spec.first_action
    else:
        low, high = agent.low, agent.high
        stretched = low.lerp(high, (actions + 1) / 2)
        actions = stretched.where((high - low).isfinite(), actions).clamp(low, high)
    return actions.reshape(-1, *spec.action_shape)


def make_torso(scaler: Scaler, args: Args) -> tuple[nn.Module, int]:
    """Scaled observations to features, and how many. Images go through convolutions first."""
    packed = scaler.spec.images
    layers = [DictTorso(scaler, args)] if packed else make_layers(scaler.shape, args)
    return MixedPrecision(args.precision, *layers), args.hidden_size


def make_layers(shape: tuple[int, ...], args: Args) -> nn.Sequential:
    layers, size, hidden = nn.Sequential(), shape[0], args.hidden_size
    if len(shape) == 1:
        lower, upper = orthogonal(nn.Linear(size, hidden)), orthogonal(nn.Linear(hidden, hidden))
        return layers.extend([lower, nn.Tanh(), upper, nn.Tanh()])
    first, rest = (32, 64) if args.network == "nature" else (16, 32)
    plan = [(first, 8, 4, 0), (rest, 4, 2, 0), (rest, 3, 1, 0)]
    if min(shape[1:]) < 36:  # too small for those strides
        plan = [(first, 3, 1, 1), (rest, 3, 2, 1), (rest, 3, 1, 1)]
    for filters, kernel, stride, padding in plan:
        conv = orthogonal(nn.Conv2d(size, filters, kernel, stride, padding))
        layers.extend([conv, nn.ReLU(inplace=True)])
        size = filters
    size = layers.append(nn.Flatten())(torch.zeros(1, *shape)).numel()
    norm = nn.LayerNorm(hidden) if args.network == "small" else nn.Identity()
    return layers.extend([orthogonal(nn.Linear(size, hidden)), norm, nn.ReLU()])


class DictTorso(nn.Module):
    """For a Dict's images, packed before its vector: layers for each part, then one over all."""

    def __init__(self, scaler: Scaler, args: Args) -> None:
        super().__init__()
        rest = scaler.shape[0] - sum(map(math.prod, images := scaler.spec.images))
        self.shapes = [*images, (rest,)] if rest else [*images]
        self.parts = nn.ModuleList(make_layers(shape, args) for shape in self.shapes)
        self.joint = orthogonal(nn.Linear(len(self.parts) * args.hidden_size, args.hidden_size))

    def forward(self, inputs: Tensor) -> Tensor:
        pieces = inputs.split([math.prod(shape) for shape in self.shapes], dim=1)
        parts = zip(self.parts, pieces, self.shapes, strict=True)
        features = [layers(piece.unflatten(1, shape)) for layers, piece, shape in parts]
        return self.joint(torch.cat(features, dim=1)).relu()


def orthogonal(layer: nn.Module, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.get_parameter("weight"), gain)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


def make_optimizer(agent: Agent, args: Args) -> optim.Optimizer:
    if args.optimizer == "rmsprop":
        return optim.RMSprop(agent.parameters(), args.learning_rate, alpha=0.99, eps=1e-5)
    return optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)


def anneal(progress: float, args: Args, *optimizers: optim.Optimizer) -> None:
    cosine = (1 + math.cos(math.pi * progress)) / 2
    scale = {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[args.lr_schedule]
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * scale


def explained_variance(rollout: Rollout) -> Tensor:
    """1 if the critic foresaw the returns exactly, 0 if it did no better than their mean."""
    return 1 - rollout.advantages.var(correction=0) / (rollout.returns.var(correction=0) + 1e-8)


PRESETS = preset_table(
    preset=                ("control",  "continuous", "pixels",   "paper"),
    total_timesteps=       (400_000,    999_424,      5_000_000,  50_000_000),
    num_envs=              (16,         16,           16,         16),
    terminal_on_life_loss= (False,      False,        True,       True),
    network=               ("mlp",      "mlp",        "small",    "nature"),
    hidden_size=           (64,         64,           256,        512),
    precision=             ("auto",     "auto",       "auto",     "float32"),
    eval_every=            (100_000,    250_000,      250_000,    250_000),
    num_steps=             (8,          64,           5,          5),
    gamma=                 (0.99,       0.99,         0.99,       0.99),
    gae_lambda=            (0.95,       0.95,         0.95,       1.0),
    ent_coef=              (3e-3,       0.0,          0.01,       0.01),
    vf_coef=               (0.5,        0.5,          0.5,        0.5),
    norm_obs=              (True,       True,         True,       False),
    norm_reward=           (True,       True,         True,       False),
    optimizer=             ("adam",     "adam",       "adam",     "rmsprop"),
    learning_rate=         (2e-3,       5e-3,         7e-4,       7e-4),
    lr_schedule=           ("linear",   "linear",     "linear",   "linear"),
)  # fmt: skip


def load(path: str | Path) -> Agent:
    """The agent in a checkpoint or a run's folder, ready to act on the CPU."""
    return load_agent(path, Agent, Args)


if __name__ == "__main__":
    main(train, Args, PRESETS)
