"""Recurrent PPO: give the policy a memory, for envs that hide part of their state.

ppo.py acts on the latest observation alone. Here an LSTM carries a state from step to step, which
is wiped when an episode starts. A minibatch is then whole envs' sequences, unrolled from the state
that each had when the rollout began, so that gradients flow back through time.

Papers: Schulman et al. 2017, "Proximal policy optimization algorithms", and Hochreiter and
Schmidhuber 1997, "Long short-term memory".

    python algos/ppo_lstm.py --env-id CartPole-v1
    python algos/ppo_lstm.py --env-id popgym:popgym-RepeatPreviousEasy-v0

Differs from ppo.py in: Args.num_minibatches, Agent.features, Agent.values, Agent.act, Rollout,
compute_loss, collect, train, check_flags.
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
from common.flags import Few, NonNegative, Positive, RolloutSteps, Share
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
    algo, actions = "ppo_lstm", "multi"
    clip_coef: Positive = PRESET  # ε, how far the probability ratio may leave 1
    anneal_clip: bool = PRESET  # lower ε to zero over the run
    update_epochs: Few = PRESET  # passes over each rollout
    num_minibatches: Few = PRESET  # groups that a rollout's envs are split into
    norm_adv: bool = True  # standardise the advantages in each minibatch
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
        self.lstm, self.state_size = nn.LSTMCell(size, size), 2 * size  # h and c, side by side
        self.actor = orthogonal(nn.Linear(size, spec.num_actions), gain=0.01)
        self.critic = orthogonal(nn.Linear(size, 1), gain=1.0)
        if not spec.discrete:
            self.log_std = nn.Parameter(torch.full((spec.num_actions,), -0.7))  # σ is 0.5
            self.low = nn.Buffer(torch.tensor(spec.action_low))
            self.high = nn.Buffer(torch.tensor(spec.action_high))

    def features(self, obs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step: h, [envs, hidden], and the state to go on from. An episode's first is zeros."""
        memory = self.lstm(self.torso(self.scaler(obs)), state.chunk(2, dim=1))
        return memory[0], torch.cat(memory, dim=1)

    def unroll(self, obs: Tensor, keeps: Tensor, state: Tensor) -> Tensor:
        """h at each step of `obs`, [steps, envs, ...], as [steps * envs, hidden]."""
        inputs = self.torso(self.scaler(obs.flatten(0, 1))).unflatten(0, keeps.shape)  # all at once
        (hidden, cell), outputs = state.chunk(2, dim=1), []
        for row, keep in zip(inputs, keeps[:, :, None], strict=True):
            hidden, cell = self.lstm(row, (hidden, cell))
            outputs.append(hidden)
            hidden, cell = hidden * keep, cell * keep
        return torch.cat(outputs)

    def policy(self, features: Tensor, obs: Tensor) -> Distribution:
        """π(·|s), under any mask in `obs`. Validating its arguments would wait for the device."""
        if not self.spec.discrete:
            normal = Normal(self.actor(features), self.log_std.exp(), validate_args=False)
            return Independent(normal, 1, validate_args=False)
        logits = allowed_logits(self.actor(features), obs, self.spec)
        choice = Categorical(logits=logits, validate_args=False)
        return Independent(choice, 1, validate_args=False) if self.spec.branches else choice

    def values(self, features: Tensor) -> Tensor:
        """V(h), [batch]. The critic shares the actor's memory."""
        return self.critic(features)[:, 0]

    def act(self, obs: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The likeliest actions, ready for the env, and the state to give with the next `obs`."""
        blank = torch.zeros(obs.shape[0], self.state_size, device=obs.device)
        features, state = self.features(obs, blank if state is None else state)
        return to_env(self.policy(features, obs).mode, self), state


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


def policy_loss(ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """-min(ρ A, clip(ρ, 1 - ε, 1 + ε) A), where ρ = π(a|s) / π_old(a|s). Both are [batch]."""
    return -torch.min(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages).mean()


class Rollout(NamedTuple):
    """--num-steps of every env, as [steps, envs, ...]."""

    obs: Tensor
    actions: Tensor  # as sampled, before any clipping
    log_probs: Tensor  # under the policy that sampled them
    advantages: Tensor
    returns: Tensor  # the critic's targets
    keeps: Tensor  # 0 where the state is wiped after the step, since an episode starts
    weights: Tensor  # 0 where a batched env spent the step on a reset, and else 1
    state: Tensor  # before the first step, [1, envs, state size]


def compute_loss(agent: Agent, batch: Rollout, clip: float, args: Args) -> Loss:
    features = agent.unroll(batch.obs, batch.keeps, batch.state[0])
    batch = Rollout(*(column.flatten(0, 1) for column in batch))  # now a row for each step
    policy, values = agent.policy(features, batch.obs), agent.values(features)
    log_ratios = policy.log_prob(batch.actions) - batch.log_probs
    ratios, advantages = log_ratios.exp(), batch.advantages
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    actor_loss = policy_loss(ratios, batch.weights * advantages, clip)
    critic_loss = (batch.weights * (batch.returns - values).square()).mean()
    entropy = (batch.weights * policy.entropy()).mean()
    loss = actor_loss + args.vf_coef * critic_loss - args.ent_coef * entropy
    if not agent.spec.discrete:
        loss = loss + overshoot(policy.mean, agent)
    metrics = {
        "losses/loss": loss,
        "losses/policy_loss": actor_loss,
        "losses/value_loss": critic_loss,
        "losses/entropy": entropy,
        "losses/approx_kl": (ratios - 1 - log_ratios).mean(),
        "losses/clipfrac": ((ratios - 1).abs() > clip).float().mean(),
    }
    return loss, {name: value.detach() for name, value in metrics.items()}


def update(
    agent: Agent, optimizer: optim.Optimizer, batch: Rollout, clip: float, args: Args
) -> dict[str, Tensor]:
    """One gradient step. Returns metrics."""
    loss, metrics = compute_loss(agent, batch, clip, args)
    loss.backward()
    average_gradients(agent)  # over torchrun's processes, if there are several
    if args.max_grad_norm:
        nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    optimizer.step()
    optimizer.zero_grad()
    return metrics


@torch.no_grad()
def collect(
    run: Run[Args], agent: Agent, obs: Tensor, state: Tensor
) -> tuple[Rollout, Tensor, Tensor]:
    """Play a rollout from `obs` and `state`. Returns it, and the two to go on from."""
    args, played, outcomes, timed_out, first_state = run.args, [], [], {}, state
    for t in range(args.num_steps):
        features, state = agent.features(obs, state)
        actions = agent.policy(features, obs).sample()
        step = run.envs.step(to_env(actions, agent))
        run.record(step)
        played.append((obs, features, actions))
        starts = step.done | step.resets  # where the next observation is an episode's first
        outcomes.append((step.reward, step.terminal, step.done, starts))
        if (step.done & ~step.terminal).any():  # the last observation needs its episode's memory
            timed_out[t] = agent.features(step.next_obs, state)[0]
        obs, state = step.obs, state * state.new_tensor(~starts)[:, None]
        if run.stopping():  # as after Ctrl-C
            break

    # From a tuple for each step to a tensor for each field
    all_obs, features, actions = map(torch.cat, zip(*played, strict=True))
    arrays = map(np.stack, zip(*outcomes, strict=True))  # [steps, envs]
    rewards, terminal, done, wipes = (torch.as_tensor(x, device=run.device) for x in arrays)
    values = agent.values(features).view_as(rewards)
    next_values = torch.cat([values[1:], agent.values(agent.features(obs, state)[0])[None]])
    for t, final in timed_out.items():  # after a time limit, the next row is a new episode's
        next_values[t] = agent.values(final)
    if args.norm_reward:
        agent.reward_scaler.update(rewards, done)
        rewards = agent.reward_scaler(rewards - agent.reward_scaler.offset)
    weights = (done == wipes).float()
    advantages = weights * gae(rewards, values, next_values, terminal, done, args)
    log_probs = agent.policy(features, all_obs).log_prob(actions)
    sequences = [x.unflatten(0, done.shape) for x in (all_obs, actions, log_probs)]
    sequences += [advantages, advantages + values, (~wipes).float(), weights]
    return Rollout._make([*sequences, first_state[None]]), obs, state


def train(args: Args) -> dict[str, Any]:
    with Run(args, PRESETS, actions=args.actions, check=check_flags) as run:
        args, spec = run.args, run.envs.spec
        agent = Agent(spec, args).to(run.device)
        optimizer = make_optimizer(agent, args)
        obs = run.start(agent=agent, optimizer=optimizer)
        state = torch.zeros(args.num_envs, agent.state_size, device=run.device)
        agent.scaler.begin(obs)
        learn = run.compile_update(update)  # which is `update` itself, without --compile

        while run.running():
            anneal(run.progress, args, optimizer)
            clip = args.clip_coef * (1 - run.progress if args.anneal_clip else 1.0)
            rollout, obs, state = collect(run, agent, obs, state)
            if run.stopping():  # a rollout that was cut short is not learned from
                continue
            for _ in range(args.update_epochs):
                order = torch.randperm(args.num_envs, device=run.device)
                for envs in order.tensor_split(args.num_minibatches):
                    if run.stopping():
                        break
                    batch = Rollout(*(column[:, envs] for column in rollout))
                    run.log(learn(agent, optimizer, batch, clip, args))
            run.log({"losses/explained_variance": explained_variance(rollout)})
            # Only now, so that the update saw the inputs that the actor saw
            agent.scaler.update(obs if spec.pixels else rollout.obs.flatten(0, 1))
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


def check_flags(args: Args) -> None:
    if args.num_envs < args.num_minibatches * (2 if args.num_steps == 1 else 1):
        raise UserError("a minibatch needs a whole env and 2 transitions: lower --num-minibatches")


PRESETS = preset_table(
    preset=                ("control",  "continuous", "pixels",   "paper"),
    total_timesteps=       (149_504,    499_712,      1_999_872,  10_000_000),
    num_envs=              (16,         16,           16,         8),
    terminal_on_life_loss= (False,      False,        True,       True),
    network=               ("mlp",      "mlp",        "small",    "nature"),
    hidden_size=           (64,         64,           256,        512),
    precision=             ("auto",     "auto",       "auto",     "float32"),
    eval_every=            (50_000,     250_000,      250_000,    250_000),
    clip_coef=             (0.2,        0.2,          0.2,        0.1),
    anneal_clip=           (False,      False,        False,      True),
    update_epochs=         (8,          5,            2,          3),
    num_minibatches=       (2,          2,            4,          4),
    num_steps=             (32,         32,           32,         128),
    gamma=                 (0.995,      0.99,         0.99,       0.99),
    gae_lambda=            (0.9,        0.95,         0.9,        0.95),
    ent_coef=              (3e-3,       0.0,          0.01,       0.01),
    vf_coef=               (0.5,        0.5,          0.5,        1.0),
    norm_obs=              (True,       True,         True,       False),
    norm_reward=           (True,       True,         True,       False),
    optimizer=             ("adam",     "adam",       "adam",     "adam"),
    learning_rate=         (1.5e-3,     1e-3,         7e-4,       2.5e-4),
    lr_schedule=           ("linear",   "linear",     "linear",   "constant"),
)  # fmt: skip


def load(path: str | Path) -> Agent:
    """The agent in a checkpoint or a run's folder, ready to act on the CPU."""
    return load_agent(path, Agent, Args)


if __name__ == "__main__":
    main(train, Args, PRESETS)
