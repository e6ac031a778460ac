"""GAIL: learn from demonstrations, by being paid for passing as the one who gave them.

A discriminator learns to tell the expert's steps from the policy's. ppo.py then runs as it is, but
its reward is how well a step fools the discriminator. The env's own reward is only reported.

Paper: Ho and Ermon 2016, "Generative adversarial imitation learning".

    python tools/record.py runs/expert --out demos/pendulum --episodes 10
    python algos/gail.py --env-id Pendulum-v1 --demos demos/pendulum

The paper has TRPO in place of PPO, and no gradient penalty. The defaults are tuned to learn in
minutes, and --preset paper has its networks, γ and λ, with PPO's other published settings.

Below: the flags, the algorithm (from Agent to train), its parts, and the presets.
Differs from ppo.py in: Args.check, collect, train.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
if not any(Path(folder, "common/replay.py").exists() for folder in sys.path):
    print("Put plainrl's common/ beside this copy, or make one with tools/fork.py", file=sys.stderr)
    sys.exit(2)

from common.checkpoints import load_agent
from common.device import autocast
from common.distributed import average_gradients, mean_over_processes
from common.envs.demos import Demonstrations, read_demonstrations
from common.errors import UserError
from common.flags import PRESET, Count, NonNegative, Positive, RunArgs, Share, preset_table
from common.run import Run, main
from common.spaces import Spec

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.distributions import Categorical, Distribution, Independent, Normal
from torch.nn import functional as F

Optimizers = dict[str, optim.Optimizer]
Loss = tuple[Tensor, dict[str, Tensor]]  # the loss, and metrics


@dataclass(kw_only=True)
class Args(RunArgs):
    algo = "gail"
    demos: str = ""  # a Minari data set's folder, or a Unity .demo file
    discriminator_updates: Count = PRESET  # its gradient steps after each rollout
    discriminator_learning_rate: NonNegative = PRESET  # which stays constant
    gradient_penalty: NonNegative = PRESET  # on the slope of its logit, which keeps rewards smooth
    # PPO
    clip_coef: Positive = PRESET  # ε, how far the probability ratio may leave 1
    anneal_clip: bool = PRESET  # lower ε to zero over the run
    update_epochs: Count = PRESET  # passes over each rollout
    num_minibatches: Count = PRESET  # parts that a rollout is split into
    norm_adv: bool = True  # standardise the advantages in each minibatch
    num_steps: Count = PRESET  # steps of each env in a rollout
    gamma: Share = PRESET  # γ, the discount
    gae_lambda: Share = PRESET  # λ: 0 trusts the critic after one step, 1 only at the rollout's end
    ent_coef: NonNegative = PRESET  # the weight of the policy's entropy bonus
    vf_coef: NonNegative = PRESET  # the weight of the critic's squared error
    # Scaling
    norm_obs: bool = PRESET  # standardise vectors, or subtract the mean image
    norm_reward: bool = PRESET  # divide rewards by the spread of the discounted return
    # Optimiser
    optimizer: Literal["adam", "rmsprop"] = PRESET  # each with ε = 1e-5
    learning_rate: NonNegative = PRESET  # at the start
    lr_schedule: Literal["constant", "linear", "cosine"] = PRESET  # the last two fall to zero
    max_grad_norm: Positive | None = 0.5  # clip the gradient to this length

    def check(self) -> None:
        super().check()
        if not self.demos:
            raise UserError("gail needs --demos PATH: tools/record.py makes one from a run")
        if self.num_envs * self.num_steps < 2 * self.num_minibatches:
            raise UserError("a minibatch needs 2 steps: lower --num-minibatches")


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
        self.critic = orthogonal(nn.Linear(args.hidden_size, 1), gain=1.0)
        if not spec.discrete:
            self.log_std = nn.Parameter(torch.zeros(spec.num_actions))
            self.low = nn.Buffer(torch.tensor(spec.action_low))
            self.high = nn.Buffer(torch.tensor(spec.action_high))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def inputs(self, obs: Tensor) -> Tensor:
        return scale_inputs(obs, self)

    def features(self, obs: Tensor, encoder: nn.Module | None = None) -> Tensor:
        """The actor's by default, [batch, hidden]. The output layers always run in float32."""
        with autocast(obs, enabled=self.low_precision and self.training):
            return (self.encoder if encoder is None else encoder)(self.inputs(obs)).float()

    def policy(self, features: Tensor, obs: Tensor | None = None) -> Distribution:
        """π(·|s), under any mask in `obs`. Validating its arguments would wait for the device."""
        if not self.spec.discrete:
            normal = Normal(self.actor(features), self.log_std.exp(), validate_args=False)
            return Independent(normal, 1, validate_args=False)
        logits = allowed_logits(self.actor(features), obs, self.spec)
        choice = Categorical(logits=logits, validate_args=False)
        return Independent(choice, 1, validate_args=False) if self.spec.branches else choice

    def draw(self, features: Tensor, obs: Tensor | None = None) -> Tensor:
        """Actions from π(·|s): `policy(features).sample()`, in far fewer operations."""
        outputs = self.actor(features)
        if not self.spec.discrete:
            return outputs + self.log_std.exp() * torch.randn_like(outputs)
        noisy = outputs - torch.empty_like(outputs).exponential_().log()  # the Gumbel-max trick
        return allowed_logits(noisy, obs, self.spec).argmax(-1)

    def values(self, obs: Tensor, features: Tensor | None = None) -> Tensor:
        """V(s), [batch]. Given the actor's features, a shared encoder need not run again."""
        if features is None or self.critic_encoder is not None:
            features = self.features(obs, self.critic_encoder)
        return self.critic(features)[:, 0]

    def to_env(self, actions: Tensor) -> Tensor:
        return fit_to_space(actions, self)

    def act(self, obs: Tensor) -> Tensor:
        """The likeliest actions, ready for the env."""
        return self.to_env(self.policy(self.features(obs), obs).mode)

    forward = act  # what torch.export traces


def discriminator_loss(expert_logits: Tensor, policy_logits: Tensor) -> Tensor:
    """-log D on the expert's steps and -log(1 - D) on the policy's, where D = sigmoid(logit)."""
    return F.softplus(-expert_logits).mean() + F.softplus(policy_logits).mean()


def imitation_rewards(logits: Tensor) -> Tensor:
    """-log(1 - D). It is always positive, so it also pays for staying alive."""
    return F.softplus(logits)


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


def policy_loss(ratios: Tensor, advantages: Tensor, clip: Tensor) -> Tensor:
    """-min(r A, clip(r, 1 - ε, 1 + ε) A), where r = π(a|s) / π_old(a|s). Both are [batch]."""
    return -torch.min(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages).mean()


class Rollout(NamedTuple):
    """--num-steps of every env, flattened to [steps * envs, ...]."""

    obs: Tensor
    actions: Tensor  # as drawn, before any clipping
    log_probs: Tensor  # under the policy that drew them
    advantages: Tensor
    returns: Tensor  # the critic's targets


def compute_loss(agent: Agent, batch: Rollout, clip: Tensor, args: Args) -> Loss:
    features = agent.features(batch.obs)
    policy, values = agent.policy(features, batch.obs), agent.values(batch.obs, features)
    log_ratios = policy.log_prob(batch.actions) - batch.log_probs
    ratios, advantages = log_ratios.exp(), batch.advantages
    if args.norm_adv:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    actor_loss = policy_loss(ratios, advantages, clip)
    critic_loss = (batch.returns - values).square().mean()
    entropy = policy.entropy().mean()
    loss = actor_loss + args.vf_coef * critic_loss - args.ent_coef * entropy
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
    agent: Agent,
    optimizer: optim.Optimizer,
    batch: Rollout,
    clip: Tensor,
    args: Args,
    loss_fn: Callable[..., Loss] = compute_loss,
) -> dict[str, Tensor]:
    """One gradient step. Returns metrics."""
    loss, metrics = loss_fn(agent, batch, clip, args)
    loss.backward()
    average_gradients(agent)
    if args.max_grad_norm:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], args.max_grad_norm)
    optimizer.step()
    optimizer.zero_grad()
    return metrics


def update_discriminator(
    discriminator: "Discriminator", agent: Agent, demos: Demonstrations, played: Rollout, args: Args
) -> Tensor:
    """Leaves the gradients of one minibatch from each side. Returns the loss."""
    size, device = len(played.obs) // args.num_minibatches, played.obs.device
    theirs, ours = (torch.randint(len(x.obs), (size,), device=device) for x in (demos, played))
    expert = pair_inputs(agent, demos.obs[theirs], demos.actions[theirs])
    policy = pair_inputs(agent, played.obs[ours], agent.to_env(played.actions[ours]))
    loss = discriminator_loss(discriminator(expert), discriminator(policy))
    between = expert.lerp(policy, torch.rand(size, 1, device=device)).requires_grad_()
    [slopes] = torch.autograd.grad(discriminator(between).sum(), between, create_graph=True)
    (loss + args.gradient_penalty * slopes.square().sum(1).mean()).backward()
    average_gradients(discriminator)
    return loss.detach()


@torch.no_grad()
def collect(
    run: Run[Args], agent: Agent, discriminator: nn.Module, obs: Tensor, discounted: np.ndarray
) -> tuple[Rollout, Tensor]:
    """Play a rollout from `obs`. Returns it, and the observations to go on from.

    `discounted` is each env's discounted sum of rewards so far, and is kept up in place.
    """
    args, played, outcomes, final_values = run.args, [], [], {}
    for t in range(args.num_steps):
        features = agent.features(obs)
        actions = agent.draw(features, obs)
        run.envs.send(agent.to_env(actions))
        played.append((obs, features, actions))
        logits = discriminator(pair_inputs(agent, obs, agent.to_env(actions)))
        reward = imitation_rewards(logits).cpu().numpy()
        step = run.envs.recv()
        run.record(step)
        discounted[:] = args.gamma * discounted + reward
        outcomes.append((reward, discounted.copy(), step.terminal, step.done))
        discounted[step.done] = 0
        if (step.done & ~step.terminal).any():  # after a time limit, `step.obs` is a new episode's
            final_values[t] = agent.values(step.next_obs)
        obs = step.obs
        if run.stopping():
            break

    all_obs, features, actions = (torch.cat(column) for column in zip(*played, strict=True))
    rewards, sums, terminal, done = (
        torch.from_numpy(np.stack(column)).to(run.device) for column in zip(*outcomes, strict=True)
    )
    values = agent.values(all_obs, features).view_as(rewards)  # [steps, envs], all in one pass
    next_values = torch.cat([values[1:], agent.values(obs)[None]])
    for t, true_values in final_values.items():
        next_values[t] = true_values
    if args.norm_reward:
        agent.return_moments.update(sums.flatten())
        rewards = agent.return_moments.standardise(rewards, centre=False)
    advantages = gae(rewards, values, next_values, terminal, done, args)
    returns = advantages + values
    log_probs = agent.policy(features, all_obs).log_prob(actions)
    return Rollout(all_obs, actions, log_probs, advantages.flatten(), returns.flatten()), obs


def train(args: Args) -> dict[str, Any]:
    with Run(args, PRESETS, actions="multi") as run:
        args, spec = run.args, run.envs.spec
        agent = Agent(spec, args).to(run.device)
        optimizers = make_optimizers(agent, args)
        demos = Demonstrations(*(x.to(run.device) for x in read_demonstrations(args.demos, spec)))
        discriminator = Discriminator(spec, args).to(run.device)
        its_adam = optim.Adam(discriminator.parameters(), args.discriminator_learning_rate)
        obs = run.start(
            agent=agent, discriminator=discriminator, its_adam=its_adam, demos=demos, **optimizers
        )
        learn = run.compile_update(update)  # with --compile, all of it becomes one graph
        discounted = np.zeros(args.num_envs, np.float32)

        while run.running():
            anneal(optimizers, run.progress, args)
            scale = 1 - run.progress if args.anneal_clip else 1.0
            clip = torch.tensor(args.clip_coef * scale).to(run.device)  # a float would recompile
            rollout, obs = collect(run, agent, discriminator, obs, discounted)
            if run.stopping():
                continue
            for _ in range(args.update_epochs):
                order = torch.randperm(len(rollout.obs), device=run.device)
                for rows in order.tensor_split(args.num_minibatches):
                    if run.stopping():
                        break
                    batch = Rollout(*(column[rows] for column in rollout))
                    run.log(learn(agent, optimizers["optimizer"], batch, clip, args))
            for _ in range(args.discriminator_updates):
                its_adam.zero_grad()
                loss = update_discriminator(discriminator, agent, demos, rollout, args)
                its_adam.step()
                run.log({"losses/discriminator_loss": loss})
            run.log({"losses/explained_variance": explained_variance(rollout)})
            if args.norm_obs:  # only now, so that the update saw the inputs that the actor saw
                agent.obs_moments.update(obs.float() if spec.pixels else rollout.obs)

        return run.finish()


# ---- The parts ----


class Discriminator(nn.Module):
    """The logit, [batch], that each row of `pair_inputs` is the expert's. Two tanh layers."""

    def __init__(self, spec: Spec, args: Args) -> None:
        super().__init__()
        self.num_actions, self.shape = spec.num_actions, spec.obs_shape if spec.pixels else (-1,)
        images = spec.pixels or spec.images
        self.encoder = make_encoder(spec, args) if images else nn.Identity()
        size = spec.num_actions + (
            args.hidden_size if images else spec.obs_shape[0] - spec.mask_size
        )
        hidden = [nn.Linear(size, 100), nn.Tanh(), nn.Linear(100, 100), nn.Tanh()]
        self.layers = nn.Sequential(*hidden, nn.Linear(100, 1))

    def forward(self, pairs: Tensor) -> Tensor:
        features = self.encoder(pairs[:, : -self.num_actions].unflatten(1, self.shape))
        return self.layers(torch.cat([features, pairs[:, -self.num_actions :]], dim=1))[:, 0]


def pair_inputs(agent: Agent, obs: Tensor, actions: Tensor) -> Tensor:
    """Observations and the env's actions as flat rows, scaled and clipped alike for both sides."""
    spec, actions = agent.spec, actions.reshape(len(actions), -1)
    if spec.discrete:
        choices = zip(
            spec.action_low or [spec.first_action], spec.branches or [spec.num_actions], strict=True
        )
        hots = [F.one_hot(actions[:, i] - int(x), size) for i, (x, size) in enumerate(choices)]
        actions = torch.cat(hots, dim=1)
    else:
        actions, span = actions.clamp(agent.low, agent.high), agent.high - agent.low
        actions = (2 * (actions - agent.low) / span - 1).where(
            span.isfinite() & (span > 0), actions
        )
    return torch.cat([agent.inputs(obs).flatten(1).float(), actions], dim=1)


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


def fit_to_space(actions: Tensor, agent: Agent) -> Tensor:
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


def explained_variance(rollout: Rollout) -> Tensor:
    """1 if the critic foresaw the returns exactly, 0 if it did no better than their mean."""
    return 1 - rollout.advantages.var(correction=0) / (rollout.returns.var(correction=0) + 1e-8)


PRESETS = preset_table(
    preset=                      ("control", "continuous", "pixels",  "paper"),
    total_timesteps=             (299_008,   499_712,      1_999_872, 5_000_000),
    num_envs=                    (16,        16,           16,        1),
    terminal_on_life_loss=       (False,     False,        True,      False),
    network=                     ("mlp",     "mlp",        "small",   "mlp"),
    hidden_size=                 (64,        64,           256,       100),
    precision=                   ("auto",    "auto",       "auto",    "float32"),
    eval_every=                  (100_000,   250_000,      250_000,   100_000),
    discriminator_updates=       (8,         16,           2,         32),
    discriminator_learning_rate= (1e-3,      1e-3,         3e-4,      3e-4),
    gradient_penalty=            (0.1,       0.1,          0.1,       0.0),
    clip_coef=                   (0.2,       0.2,          0.2,       0.2),
    anneal_clip=                 (False,     False,        False,     False),
    update_epochs=               (8,         5,            2,         10),
    num_minibatches=             (4,         8,            4,         32),
    num_steps=                   (64,        128,          32,        2048),
    gamma=                       (0.99,      0.99,         0.99,      0.995),
    gae_lambda=                  (0.95,      0.95,         0.9,       0.97),
    ent_coef=                    (3e-3,      0.0,          0.01,      0.0),
    vf_coef=                     (0.5,       0.5,          0.5,       0.5),
    norm_obs=                    (True,      True,         True,      True),
    norm_reward=                 (True,      True,         True,      True),
    optimizer=                   ("adam",    "adam",       "adam",    "adam"),
    learning_rate=               (1e-3,      1e-3,         7e-4,      3e-4),
    lr_schedule=                 ("linear",  "linear",     "linear",  "constant"),
)  # fmt: skip


def load(path: str | Path) -> Agent:
    """The agent in a checkpoint or a run's folder, ready to act on the CPU."""
    return load_agent(path, Agent, Args)


if __name__ == "__main__":
    main(train, Args, PRESETS)
