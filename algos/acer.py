"""ACER: an actor-critic that also learns from old rollouts, corrected for the policy's change.

a2c.py uses a rollout once. This file replays sequences with the probabilities μ that they were
played with. Retrace makes targets for Q from them. The policy gradient's ratio ρ = π / μ is
truncated, with a term that corrects the bias, and a trust region holds π near its own average.

Paper: Wang et al. 2017, "Sample efficient actor-critic with experience replay", for discrete
actions.

    python algos/acer.py --env-id CartPole-v1
    python algos/acer.py --env-id Pong

The defaults are tuned to learn in minutes: Adam, normalised inputs, a smaller network and fewer
replays. --preset paper has the published settings, as in OpenAI Baselines.

Below: the flags, the algorithm (from Agent to train), its parts, and the presets.
Differs from a2c.py in: Args.max_grad_norm, Agent.policy, Agent.act, compute_loss, update, collect,
train.
"""

import copy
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
from common.replay import Replay, Sequences
from common.run import Run, main
from common.spaces import Spec

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.nn import functional as F

Optimizers = dict[str, optim.Optimizer]
Loss = tuple[Tensor, dict[str, Tensor]]  # the loss, and metrics
TINY = 1e-6  # added to a probability that is divided by


@dataclass(kw_only=True)
class Args(RunArgs):
    algo = "acer"
    replay_ratio: NonNegative = PRESET  # replayed updates for each fresh one, on average
    truncation: Positive = 10.0  # c, the largest ρ in the policy gradient
    trust_region: NonNegative = 1.0  # δ: how fast a step may raise the KL from the average policy
    tau: Share = 0.01  # how far the average network moves after each update
    num_steps: Count = PRESET  # steps of each env in a rollout
    gamma: Share = PRESET  # γ, the discount
    ent_coef: NonNegative = PRESET  # the weight of the policy's entropy bonus
    vf_coef: NonNegative = PRESET  # the weight of the critic's squared error
    # Replay
    buffer_size: Count = PRESET  # steps that each process's replay holds
    buffer_device: Literal["auto", "cpu"] = "auto"  # auto keeps the replay on --device
    replay_starts: Whole = PRESET  # steps before the first replayed update
    # Scaling
    norm_obs: bool = PRESET  # standardise vectors, or subtract the mean image
    norm_reward: bool = PRESET  # divide rewards by the spread of the discounted return
    # Optimiser
    optimizer: Literal["adam", "rmsprop"] = PRESET  # each with ε = 1e-5
    learning_rate: NonNegative = PRESET  # at the start
    lr_schedule: Literal["constant", "linear", "cosine"] = PRESET  # the last two fall to zero
    max_grad_norm: Positive | None = 10.0  # clip the gradient to this length


class Agent(nn.Module):
    def __init__(self, spec: Spec, args: Args) -> None:
        super().__init__()
        self.spec, self.norm_obs = spec, args.norm_obs
        self.low_precision = args.precision == "bfloat16"
        self.obs_moments, self.return_moments = Moments(spec.obs_shape), Moments(())
        self.encoder = make_encoder(spec, args)
        # Convolutions are costly enough to share. On vectors the critic does better with its own.
        self.critic_encoder = None if spec.pixels or spec.images else make_encoder(spec, args)
        self.actor = orthogonal(nn.Linear(args.hidden_size, spec.num_actions), gain=0.01)
        self.critic = orthogonal(nn.Linear(args.hidden_size, spec.num_actions), gain=0.01)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def inputs(self, obs: Tensor) -> Tensor:
        return scale_inputs(obs, self)

    def features(self, obs: Tensor, encoder: nn.Module | None = None) -> Tensor:
        """The actor's by default, [batch, hidden]. The output layers always run in float32."""
        with autocast(obs, enabled=self.low_precision and self.training):
            return (self.encoder if encoder is None else encoder)(self.inputs(obs)).float()

    def policy(self, features: Tensor, obs: Tensor) -> Tensor:
        """π(·|s), under any mask in `obs`, [batch, actions]."""
        return allowed_logits(self.actor(features), obs, self.spec).softmax(1)

    def action_values(self, obs: Tensor, features: Tensor) -> Tensor:
        """Q(s, ·), [batch, actions]. A shared encoder need not run again."""
        if self.critic_encoder is not None:
            features = self.features(obs, self.critic_encoder)
        return self.critic(features)

    def act(self, obs: Tensor) -> Tensor:
        """The likeliest actions, ready for the env."""
        return self.policy(self.features(obs), obs).argmax(1) + self.spec.first_action

    forward = act  # what torch.export traces


def retrace_targets(batch: Sequences, taken: Tensor, values: Tensor, ratios: Tensor) -> Tensor:
    """z = r + γ (min(1, ρ') (z' - Q') + V'), [steps, batch] (Munos et al. 2016).

    `taken` is Q(s, a) and `ratios` is ρ, both [steps, batch]. `values` has one more row.
    """
    targets = batch.rewards + batch.discounts * values[1:]
    traces = (batch.discounts * batch.runs_on)[:-1] * ratios[1:].clamp(max=1)
    for t in reversed(range(len(traces))):
        targets[t] += traces[t] * (targets[t + 1] - taken[t + 1])
    return targets


def policy_gradient(
    policy: Tensor, behaviour: Tensor, chosen: Tensor, gains: Tensor, advantages: Tensor, c: float
) -> Tensor:
    """g, with respect to the probabilities π. All are [..., actions], and `chosen` is one-hot.

    The action taken counts by min(c, ρ) and its real gain z - V. What that cuts off is made up
    for, over all actions, by the critic's advantages Q - V.
    """
    ratios = (policy + TINY) / (behaviour + TINY)
    truncated = chosen * ratios.clamp(max=c) * gains / (policy + TINY)
    return truncated + (1 - c / ratios).clamp(min=0) * advantages


def limit_kl(gradient: Tensor, policy: Tensor, average_policy: Tensor, delta: float) -> Tensor:
    """For each step, the nearest gradient that raises KL(average, π) no faster than δ."""
    slope = -average_policy / (policy + TINY)  # k, the KL's own gradient
    excess = ((slope * gradient).sum(-1, keepdim=True) - delta).clamp(min=0)
    return gradient - slope * excess / slope.square().sum(-1, keepdim=True)


def compute_loss(agent: Agent, average: Agent, batch: Sequences, args: Args) -> Loss:
    obs, shape = batch.obs.flatten(0, 1), (*batch.obs.shape[:2], -1)  # [steps + 1, batch, actions]
    features = agent.features(obs)
    policy = agent.policy(features, obs).view(shape)
    q_values = agent.action_values(obs, features).view(shape)
    values = (policy * q_values).sum(2).detach()
    policy, q_values = policy[:-1], q_values[:-1]  # the last row only gives a value to go on from
    chosen = torch.zeros_like(policy).scatter(2, batch.actions[..., None], 1)
    taken = (chosen * q_values).sum(2)
    with torch.no_grad():
        behaviour, log_policy = batch.probabilities, (policy + TINY).log()
        ratios = (chosen * (policy + TINY) / (behaviour + TINY)).sum(2)
        targets = retrace_targets(batch, taken, values, ratios)
        gains, advantages = (targets - values[:-1])[..., None], q_values - values[:-1, :, None]
        gradient = policy_gradient(policy, behaviour, chosen, gains, advantages, args.truncation)
        gradient -= args.ent_coef * (log_policy + 1)
        average_policy = average.policy(average.features(obs), obs).view(shape)[:-1]
        gradient = limit_kl(gradient, policy, average_policy, args.trust_region)
    shares = batch.played / batch.played.sum()  # an episode's last observation is no step
    actor_loss = -(shares * (gradient * policy).sum(2)).sum()  # whose gradient is just that
    critic_loss = (shares * (targets - taken).square()).sum()
    loss = actor_loss + args.vf_coef * critic_loss
    metrics = {
        "losses/loss": loss,
        "losses/value_loss": critic_loss,
        "losses/entropy": -(shares * (policy * log_policy).sum(2)).sum(),
    }
    return loss, {name: value.detach() for name, value in metrics.items()}


def update(
    agent: Agent, average: Agent, optimizer: optim.Optimizer, batch: Sequences, args: Args
) -> dict[str, Tensor]:
    """One gradient step. Returns metrics."""
    if args.norm_reward:
        rewards = agent.return_moments.standardise(batch.rewards, centre=False)
        batch = batch._replace(rewards=rewards)
    loss, metrics = compute_loss(agent, average, batch, args)
    loss.backward()
    average_gradients(agent)
    if args.max_grad_norm:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], args.max_grad_norm)
    optimizer.step()
    optimizer.zero_grad()
    move_target(average, agent, args.tau)
    return metrics


@torch.no_grad()
def move_target(target: nn.Module, agent: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), agent.parameters(), strict=True):
        old.lerp_(new, tau)


@torch.no_grad()
def collect(
    run: Run[Args], agent: Agent, replay: Replay, obs: Tensor, discounted: np.ndarray
) -> Tensor:
    """Play a rollout from `obs` into the replay. Returns the observations to go on from.

    `discounted` is each env's discounted sum of rewards so far, and is kept up in place.
    """
    args, sums = run.args, []
    for _ in range(args.num_steps):
        policy = agent.policy(agent.features(obs), obs)
        actions = (policy / torch.empty_like(policy).exponential_()).argmax(1)  # a draw from it
        step = run.envs.step(actions + agent.spec.first_action)
        replay.add(obs, actions, step, probabilities=policy)
        run.record(step)
        discounted[:] = args.gamma * discounted + step.reward
        sums.append(discounted.copy())
        discounted[step.done] = 0
        obs = step.obs
        if run.stopping():
            return obs
    if args.norm_reward:
        agent.return_moments.update(torch.from_numpy(np.concatenate(sums)).to(run.device))
    return obs


def train(args: Args) -> dict[str, Any]:
    with Run(args, PRESETS, actions="masked") as run:
        args, spec = run.args, run.envs.spec
        agent = Agent(spec, args).to(run.device)
        average = copy.deepcopy(agent).requires_grad_(False)
        average.obs_moments = agent.obs_moments
        optimizers = make_optimizers(agent, args)
        replay = Replay.of_sequences(run.envs, args)
        obs = run.start(agent=agent, average=average, replay=replay, **optimizers)
        learn = run.compile_update(update)  # with --compile, all of it becomes one graph
        discounted = np.zeros(args.num_envs, np.float32)

        while run.running():
            anneal(optimizers, run.progress, args)
            obs = collect(run, agent, replay, obs, discounted)
            # Seeded by the step, so that under torchrun every process takes as many updates.
            replays = np.random.default_rng([args.seed, run.step]).poisson(args.replay_ratio)
            for count in range(1 + replays * (run.step >= args.replay_starts)):
                if run.stopping():
                    break
                batch = replay.sequences(latest=count == 0)
                run.log(learn(agent, average, optimizers["optimizer"], batch, args))
                if args.norm_obs and count == 0:
                    agent.obs_moments.update(
                        obs.float() if spec.pixels else batch.obs.flatten(0, 1)
                    )

        return run.finish()


# ---- The parts ----


def scale_inputs(obs: Tensor, agent: Agent) -> Tensor:
    """Most pixels never change, so their variance is no use as a scale: they lose only the mean."""
    spec, moments, scale = agent.spec, agent.obs_moments, 1 / 64 if agent.norm_obs else 1 / 255
    if spec.pixels:
        dtype = torch.bfloat16 if agent.low_precision and agent.training else torch.float32
        return (-scale * moments.mean).to(dtype).add(obs, alpha=scale)
    inputs = moments.standardise(obs) if agent.norm_obs else obs
    if pixels := sum(math.prod(shape) for shape in spec.images):
        inputs = torch.cat([scale * (obs - moments.mean)[:, :pixels], inputs[:, pixels:]], dim=1)
    return inputs[:, : -spec.mask_size] if spec.mask_size else inputs


def allowed_logits(outputs: Tensor, obs: Any, spec: Spec) -> Tensor:
    """[batch, choices], or [batch, branches, choices]. What the mask forbids gets no chance."""
    if spec.mask_size:
        outputs = outputs.masked_fill(obs[:, -spec.mask_size :] == 0, -1e9)
    if not spec.branches:
        return outputs
    parts, widest = outputs.split(list(spec.branches), dim=1), max(spec.branches)
    return torch.stack([F.pad(x, (0, widest - x.shape[1]), value=-1e9) for x in parts], dim=1)


def make_encoder(spec: Spec, args: Args) -> nn.Sequential:
    """Observations to --hidden-size features: two tanh layers, or convolutions for images."""
    layers, size, hidden = nn.Sequential(), spec.obs_shape[0], args.hidden_size
    if spec.images:
        return layers.append(MixedEncoder(spec, args))
    if not spec.pixels:
        size -= spec.mask_size
        first, second = orthogonal(nn.Linear(size, hidden)), orthogonal(nn.Linear(hidden, hidden))
        return nn.Sequential(first, nn.Tanh(), second, nn.Tanh())
    widths = (32, 64, 64) if args.network == "nature" else (16, 32, 32)
    shapes = [(8, 4, 0), (4, 2, 0), (3, 1, 0)]  # kernel, stride, padding
    if min(spec.obs_shape[1:]) < 36:  # too small for those strides
        shapes = [(3, 1, 1), (3, 2, 1), (3, 1, 1)]
    for width, shape in zip(widths, shapes, strict=True):
        layers.extend([orthogonal(nn.Conv2d(size, width, *shape)), nn.ReLU(inplace=True)])
        size = width
    size = layers.append(nn.Flatten())(torch.zeros(1, *spec.obs_shape)).numel()
    layers.append(orthogonal(nn.Linear(size, hidden)))
    if args.network == "small":
        layers.append(nn.LayerNorm(hidden))
    return layers.append(nn.ReLU())


class MixedEncoder(nn.Module):
    """For images packed before a vector: an encoder for each of them, then a layer over all."""

    def __init__(self, spec: Spec, args: Args) -> None:
        super().__init__()
        rest = spec.obs_shape[0] - spec.mask_size - sum(math.prod(shape) for shape in spec.images)
        self.shapes = [*spec.images, (rest,)] if rest else [*spec.images]
        parts = [Spec(obs_shape=shape, num_actions=spec.num_actions) for shape in self.shapes]
        self.encoders = nn.ModuleList(make_encoder(part, args) for part in parts)
        self.joint = orthogonal(nn.Linear(len(parts) * args.hidden_size, args.hidden_size))

    def forward(self, inputs: Tensor) -> Tensor:
        pieces = inputs.split([math.prod(shape) for shape in self.shapes], dim=1)
        parts = zip(self.encoders, pieces, self.shapes, strict=True)
        features = [encoder(piece.unflatten(1, shape)) for encoder, piece, shape in parts]
        return self.joint(torch.cat(features, dim=1)).relu()


def orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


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
    weights, rate = list(agent.parameters()), args.learning_rate
    if args.optimizer == "rmsprop":
        return {"optimizer": optim.RMSprop(weights, rate, alpha=0.99, eps=1e-5)}
    fused = weights[0].device.type in ("cpu", "cuda", "mps")  # one kernel for all the weights
    return {"optimizer": optim.Adam(weights, rate, eps=1e-5, fused=fused)}


def anneal(optimizers: Optimizers, progress: float, args: Args) -> None:
    cosine = (1 + math.cos(math.pi * progress)) / 2
    scale = {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[args.lr_schedule]
    for optimizer in optimizers.values():
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * scale


PRESETS = preset_table(
    preset=                ("control",  "pixels",   "paper"),
    total_timesteps=       (300_032,    1_000_000,  50_000_000),
    num_envs=              (16,         16,         16),
    terminal_on_life_loss= (False,      True,       True),
    network=               ("mlp",      "small",    "nature"),
    hidden_size=           (64,         256,        512),
    precision=             ("auto",     "auto",     "float32"),
    eval_every=            (100_000,    250_000,    250_000),
    replay_ratio=          (2.0,        2.0,        4.0),
    num_steps=             (16,         10,         20),
    gamma=                 (0.99,       0.99,       0.99),
    ent_coef=              (3e-3,       0.01,       0.01),
    vf_coef=               (0.5,        0.5,        0.25),
    buffer_size=           (50_000,     100_000,    800_000),
    replay_starts=         (2000,       5000,       160_000),
    norm_obs=              (True,       True,       False),
    norm_reward=           (True,       False,      False),
    optimizer=             ("adam",     "adam",     "rmsprop"),
    learning_rate=         (2e-3,       7e-4,       7e-4),
    lr_schedule=           ("linear",   "linear",   "linear"),
)  # fmt: skip


def load(path: str | Path) -> Agent:
    """The agent in a checkpoint or a run's folder, ready to act on the CPU."""
    return load_agent(path, Agent, Args)


if __name__ == "__main__":
    main(train, Args, PRESETS)
