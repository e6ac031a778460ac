"""ACER: an actor-critic that also learns from old rollouts, corrected for the policy's change.

a2c.py uses a rollout once. This file replays sequences with the probabilities μ that they were
played with. Retrace makes targets for Q from them. The policy gradient's ratio ρ = π / μ is
truncated, with a term that corrects the bias, and a trust region holds π near its own average.

Paper: Wang et al. 2017, "Sample efficient actor-critic with experience replay", for discrete
actions.

    python algos/acer.py --env-id CartPole-v1
    python algos/acer.py --env-id Pong

--preset paper has the published settings, as in OpenAI Baselines.
Differs from a2c.py in: Args.max_grad_norm, Agent.policy, Agent.act, compute_loss, update, collect,
train.
"""

import copy
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

sys.path.append(str(Path(__file__).resolve().parents[1]))  # where a checkout has common/

from common.checkpoints import load_agent
from common.device import MixedPrecision
from common.distributed import average_gradients
from common.envs import Envs
from common.flags import PRESET, RunArgs, preset_table
from common.flags import Count, NonNegative, Positive, Range, Resumable, RolloutSteps, Share, Whole
from common.replay import Replay, Steps
from common.run import Run, main
from common.spaces import RewardScaler, Scaler, Spec

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.distributions import Categorical
from torch.nn import functional as F

Loss = tuple[Tensor, dict[str, Tensor]]  # the loss, and metrics
TINY = 1e-6  # added to a probability that is divided by


@dataclass(kw_only=True)
class Args(RunArgs):
    algo, actions = "acer", "packed"
    replay_ratio: Annotated[float, Range(0, 1000)] = PRESET  # replayed updates for each fresh one
    truncation: Positive = 10.0  # c, the largest ρ in the policy gradient
    trust_region: NonNegative = 1.0  # δ: how fast a step may raise the KL from the average policy
    tau: Share = 0.01  # how far the average network moves after each update
    num_steps: RolloutSteps = PRESET  # steps of each env in a rollout
    gamma: Share = PRESET  # γ, the discount
    ent_coef: NonNegative = PRESET  # the weight of the policy's entropy bonus
    vf_coef: NonNegative = PRESET  # the weight of the critic's squared error
    buffer_size: Count = PRESET  # transitions that each process's replay holds
    buffer_device: Resumable[Literal["auto", "cpu"]] = "auto"  # auto keeps the replay on --device
    replay_starts: Whole = PRESET  # steps before the first replayed update
    norm_obs: bool = PRESET  # standardise vectors, or subtract the mean image
    norm_reward: bool = PRESET  # divide rewards by a running measure of their size
    optimizer: Literal["adam", "rmsprop"] = PRESET  # each with ε = 1e-5
    learning_rate: NonNegative = PRESET  # at the start
    lr_schedule: Literal["constant", "linear", "cosine"] = PRESET  # the last two fall to zero
    max_grad_norm: Positive | None = 10.0  # clip the gradient to this norm


class Agent(nn.Module):
    def __init__(self, spec: Spec, args: Args) -> None:
        super().__init__()
        self.spec, self.scaler = spec, Scaler(spec, standardise=args.norm_obs)
        self.reward_scaler = RewardScaler(args.gamma, by_returns=not spec.pixels, centre="rewards")
        self.torso, size = make_torso(self.scaler, args)
        # Convolutions are costly enough to share. On vectors the critic does better with its own.
        self.critic_torso = make_torso(self.scaler, args)[0] if args.network == "mlp" else None
        self.actor = orthogonal(nn.Linear(size, spec.num_actions), gain=0.01)
        self.critic = orthogonal(nn.Linear(size, spec.num_actions), gain=0.01)

    def features(self, obs: Tensor) -> Tensor:
        return self.torso(self.scaler(obs))

    def policy(self, features: Tensor, obs: Tensor) -> Tensor:
        """π(·|s), under any mask in `obs`, [batch, actions]."""
        return allowed_logits(self.actor(features), obs, self.spec).softmax(1)

    def action_values(self, obs: Tensor, features: Tensor) -> Tensor:
        """Q(s, ·), [batch, actions]. A shared torso need not run again."""
        if self.critic_torso is not None:
            features = self.critic_torso(self.scaler(obs))
        return self.critic(features)

    def act(self, obs: Tensor) -> Tensor:
        """The likeliest actions, ready for the env."""
        return self.policy(self.features(obs), obs).argmax(1) + self.spec.first_action


def retrace_targets(batch: Steps, taken: Tensor, values: Tensor, ratios: Tensor) -> Tensor:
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
    """For each state, the nearest gradient that raises KL(average, π) no faster than δ."""
    slope = -average_policy / (policy + TINY)  # k, the KL's own gradient
    excess = ((slope * gradient).sum(-1, keepdim=True) - delta).clamp(min=0)
    return gradient - slope * excess / slope.square().sum(-1, keepdim=True)


def compute_loss(agent: Agent, average: Agent, batch: Steps, args: Args) -> Loss:
    obs, shape = batch.obs.flatten(0, 1), (*batch.obs.shape[:2], -1)  # [steps + 1, batch, actions]
    features = agent.features(obs)
    policy = agent.policy(features, obs).view(shape)
    q_values = agent.action_values(obs, features).view(shape)
    values = (policy * q_values).sum(2).detach()
    policy, q_values = policy[:-1], q_values[:-1]  # the last row only gives a value to go on from
    chosen = torch.zeros_like(policy).scatter(2, batch.actions[..., None], 1)
    taken = (chosen * q_values).sum(2)
    with torch.no_grad():
        behaviour, log_policy = batch.extras["probabilities"], (policy + TINY).log()
        ratios = (chosen * (policy + TINY) / (behaviour + TINY)).sum(2)
        targets = retrace_targets(batch, taken, values, ratios)
        gains, advantages = (targets - values[:-1])[..., None], q_values - values[:-1, :, None]
        gradient = policy_gradient(policy, behaviour, chosen, gains, advantages, args.truncation)
        gradient -= args.ent_coef * (log_policy + 1)
        average_policy = average.policy(average.features(obs), obs).view(shape)[:-1]
        gradient = limit_kl(gradient, policy, average_policy, args.trust_region)
    played = behaviour.any(2)  # an episode's final observation has a row, but no action
    shares = played / played.sum()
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
    agent: Agent, average: Agent, optimizer: optim.Optimizer, batch: Steps, args: Args
) -> dict[str, Tensor]:
    """One gradient step. Returns metrics."""
    if args.norm_reward:
        rewards = agent.reward_scaler(batch.rewards - agent.reward_scaler.offset)
        batch = batch._replace(rewards=rewards)
    loss, metrics = compute_loss(agent, average, batch, args)
    loss.backward()
    average_gradients(agent)  # over torchrun's processes, if there are several
    if args.max_grad_norm:
        nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
    optimizer.step()
    optimizer.zero_grad()
    move_target(average, agent, args.tau)
    return metrics


@torch.no_grad()
def move_target(target: nn.Module, agent: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), agent.parameters(), strict=True):
        old.lerp_(new, tau)
    for stale, fresh in zip(target.buffers(), agent.buffers(), strict=True):
        stale.copy_(fresh)


@torch.no_grad()
def collect(run: Run[Args], agent: Agent, replay: Replay, obs: Tensor) -> Tensor:
    """Play a rollout from `obs` into the replay. Returns the observations to go on from."""
    outcomes = []
    for _ in range(run.args.num_steps):
        policy = agent.policy(agent.features(obs), obs)
        actions = Categorical(policy, validate_args=False).sample()
        step = run.envs.step(actions + agent.spec.first_action)
        replay.add(obs, actions, step, probabilities=policy)
        run.record(step)
        outcomes.append((step.reward, step.done))
        obs = step.obs
        if run.stopping():  # as after Ctrl-C
            return obs
    if run.args.norm_reward:
        arrays = map(np.stack, zip(*outcomes, strict=True))  # [steps, envs]
        agent.reward_scaler.update(*(torch.as_tensor(x, device=run.device) for x in arrays))
    return obs


def train(args: Args) -> dict[str, Any]:
    with Run(args, PRESETS, actions=args.actions) as run:
        args, spec = run.args, run.envs.spec
        agent = Agent(spec, args).to(run.device)
        average = copy.deepcopy(agent).requires_grad_(False)
        average.scaler = agent.scaler
        optimizer, replay = make_optimizer(agent, args), make_replay(run.envs, args)
        obs = run.start(agent=agent, average=average, replay=replay, optimizer=optimizer)
        agent.scaler.begin(obs)
        learn = run.compile_update(update)  # which is `update` itself, without --compile

        while run.running():
            anneal(run.progress, args, optimizer)
            obs = collect(run, agent, replay, obs)
            # Seeded by the step, so that under torchrun every process takes as many updates.
            replays = np.random.default_rng([args.seed, run.step]).poisson(args.replay_ratio)
            for count in range(1 + replays * (run.step >= args.replay_starts)):
                if run.stopping():
                    break
                starts = replay.sample(args.num_envs).indices if count else replay.latest
                batch = replay.steps_from(starts)
                run.log(learn(agent, average, optimizer, batch, args))
                if count == 0:
                    agent.scaler.update(obs if spec.pixels else batch.obs.flatten(0, 1))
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


def make_replay(envs: Envs, args: Args) -> Replay:
    """It holds sequences of --num-steps, and with each action the probabilities μ."""
    return Replay(
        envs.spec,
        capacity=args.buffer_size,
        num_envs=envs.num_envs,
        gamma=args.gamma,
        n_step=args.num_steps,
        device=envs.device,
        storage_device="cpu" if args.buffer_device == "cpu" else None,
        extras={"probabilities": (envs.spec.num_actions,)},
    )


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
    norm_reward=           (True,       True,       False),
    optimizer=             ("adam",     "adam",     "rmsprop"),
    learning_rate=         (2e-3,       7e-4,       7e-4),
    lr_schedule=           ("linear",   "linear",   "linear"),
)  # fmt: skip


def load(path: str | Path) -> Agent:
    """The agent in a checkpoint or a run's folder, ready to act on the CPU."""
    return load_agent(path, Agent, Args)


if __name__ == "__main__":
    main(train, Args, PRESETS)
