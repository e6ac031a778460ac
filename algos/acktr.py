"""ACKTR: follow the natural gradient, which measures a step by how far it moves the policy.

a2c.py steps along the gradient. This file first divides it by the Fisher matrix. K-FAC makes that
affordable: for each layer, the matrix is taken to be the Kronecker product of two small ones.
The step is then shortened until the KL divergence that it causes is within a bound.

Paper: Wu et al. 2017, "Scalable trust-region method for deep reinforcement learning using
Kronecker-factored approximation".

    python algos/acktr.py --env-id CartPole-v1
    python algos/acktr.py --env-id InvertedPendulum-v5

The defaults are tuned to learn in minutes: normalised inputs, a smaller network and shorter
rollouts. --preset paper has the published settings for Atari. In every preset one optimiser
serves the actor and the critic, and each bias is a block of its own.

Below: the flags, the algorithm (from Agent to train), its parts, and the presets.
Differs from a2c.py in: Args.learning_rate, Args.max_grad_norm, train, make_optimizers.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, cast

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
if not any(Path(folder, "common/replay.py").exists() for folder in sys.path):
    print("Put plainrl's common/ beside this copy, or make one with tools/fork.py", file=sys.stderr)
    sys.exit(2)

from common.checkpoints import load_agent
from common.device import autocast
from common.distributed import average_gradients, mean_over_processes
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
Samples = tuple[Tensor, Tensor, int]  # x, [rows, inputs]; g, [rows, outputs]; the batch's size


@dataclass(kw_only=True)
class Args(RunArgs):
    algo = "acktr"
    kl_clip: Positive = PRESET  # κ, the bound on a step's squared length in the Fisher metric
    damping: Positive = PRESET  # added to the Fisher matrix's eigenvalues
    fisher_batch_size: Count = PRESET  # at most this many of a rollout's steps update the factors
    refresh_updates: Count = PRESET  # updates between two eigendecompositions of the factors
    num_steps: Count = PRESET  # steps of each env in a rollout
    gamma: Share = PRESET  # γ, the discount
    gae_lambda: Share = PRESET  # λ: 0 trusts the critic after one step, 1 only at the rollout's end
    ent_coef: NonNegative = PRESET  # the weight of the policy's entropy bonus
    vf_coef: NonNegative = PRESET  # the weight of the critic's squared error
    # Scaling
    norm_obs: bool = PRESET  # standardise vectors, or subtract the mean image
    norm_reward: bool = PRESET  # divide rewards by the spread of the discounted return
    # Optimiser
    learning_rate: NonNegative = PRESET  # η at the start: the longest step that κ may allow
    lr_schedule: Literal["constant", "linear", "cosine"] = PRESET  # the last two fall to zero
    max_grad_norm: Positive | None = None  # clip the gradient to this length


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
            # From a2c's wider σ, clipped draws pull the mean into a corner before σ can narrow.
            self.log_std = nn.Parameter(torch.full((spec.num_actions,), -1.0))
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
    actions: Tensor  # as drawn, before any clipping
    advantages: Tensor
    returns: Tensor  # the critic's targets


def compute_loss(agent: Agent, batch: Rollout, args: Args) -> Loss:
    features = agent.features(batch.obs)
    policy, values = agent.policy(features, batch.obs), agent.values(batch.obs, features)
    actor_loss = policy_loss(policy.log_prob(batch.actions), batch.advantages)
    critic_loss = (batch.returns - values).square().mean()
    entropy = policy.entropy().mean()
    loss = actor_loss + args.vf_coef * critic_loss - args.ent_coef * entropy
    metrics = {
        "losses/loss": loss,
        "losses/policy_loss": actor_loss,
        "losses/value_loss": critic_loss,
        "losses/entropy": entropy,
    }
    return loss, {name: value.detach() for name, value in metrics.items()}


def fisher_samples(agent: Agent, obs: Tensor, actions: Tensor) -> dict[Tensor, Samples]:
    """Each weight's inputs x and output gradients g, under the model's own log-likelihood.

    That is log π(a|s), and for the critic a unit Gaussian around V(s). The rewards play no part.
    """
    with recording(agent) as calls:
        features = agent.features(obs)
        policy: Any = agent.policy(features, obs)
        values = agent.values(obs, features)
    errors = values.detach() + torch.randn_like(values) - values
    likelihood = (policy.log_prob(actions) - errors.square() / 2).sum()  # so each g is its step's
    outputs = [output for _, output in calls.values()]
    stds = [] if agent.spec.discrete else [policy.base_dist.scale]  # [batch, actions]
    gradients, samples = torch.autograd.grad(likelihood, outputs + stds), dict[Tensor, Samples]()
    for (layer, (inputs, _)), gradient in zip(calls.items(), gradients, strict=False):
        samples |= layer_samples(layer, inputs.detach().float(), gradient.float())
    if stds:
        samples[agent.log_std] = bias_samples(gradients[-1] * stds[0].detach())
    return samples


class KFAC(optim.Optimizer):
    """Takes each weight's Fisher matrix to be S ⊗ A, where A = E[x xᵀ] and S = E[g gᵀ]."""

    @torch.no_grad()
    def observe(self, samples: dict[Tensor, Samples], refresh_updates: int) -> None:
        """Bring the factors' running means up to date, and now and then their eigenvectors."""
        group = self.param_groups[0]
        count = group["observed"] = group.get("observed", 0) + 1
        for weight, (inputs, gradients, size) in samples.items():
            state = self.state[weight]
            # A convolution has a row for each place. A is their mean, and S a step's sum over them.
            factors = {"A": inputs.T @ inputs / len(inputs), "S": gradients.T @ gradients / size}
            for name, factor in factors.items():
                mean = state.setdefault(name, torch.zeros_like(factor))
                mean.lerp_(mean_over_processes(factor), max(1 / count, 0.01))
                if (count - 1) % refresh_updates == 0:
                    for key, part in zip(("values", "vectors"), eigen(mean), strict=True):
                        state.setdefault(f"{name} {key}", part).copy_(part)

    def natural_gradient(self, weight: Tensor, gradient: Tensor) -> Tensor:
        """v, where (S ⊗ A + damping) v = ∇. In the factors' eigenbases that is a division."""
        state, damping = self.state[weight], self.param_groups[0]["damping"]
        left, right = state["S vectors"], state["A vectors"]
        rotated = left.T @ gradient.reshape(len(weight), -1) @ right  # [outputs, inputs]
        scaled = rotated / (state["S values"].outer(state["A values"]) + damping)
        return (left @ scaled @ right.T).view(weight.shape)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        weights, rate = group["params"], group["lr"]
        naturals = [self.natural_gradient(weight, weight.grad) for weight in weights]
        products = [(v * weight.grad).sum() for v, weight in zip(naturals, weights, strict=True)]
        length = rate**2 * torch.stack(products).sum().abs()  # of the step η v, squared
        scale = (group["kl_clip"] / length).sqrt().clamp(max=1)  # ν
        for weight, natural in zip(weights, naturals, strict=True):
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            weight.sub_(rate * momentum.lerp_(scale * natural, 0.1))


def update(
    agent: Agent,
    optimizer: optim.Optimizer,
    batch: Rollout,
    args: Args,
    loss_fn: Callable[..., Loss] = compute_loss,
) -> dict[str, Tensor]:
    """One gradient step. Returns metrics."""
    loss, metrics = loss_fn(agent, batch, args)
    loss.backward()
    average_gradients(agent)
    if args.max_grad_norm:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], args.max_grad_norm)
    optimizer.step()
    optimizer.zero_grad()
    return metrics


@torch.no_grad()
def collect(
    run: Run[Args], agent: Agent, obs: Tensor, discounted: np.ndarray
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
        step = run.envs.recv()
        run.record(step)
        discounted[:] = args.gamma * discounted + step.reward
        outcomes.append((step.reward, discounted.copy(), step.terminal, step.done))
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
    return Rollout(all_obs, actions, advantages.flatten(), returns.flatten()), obs


def train(args: Args) -> dict[str, Any]:
    with Run(args, PRESETS, actions="multi") as run:
        args, spec = run.args, run.envs.spec
        agent = Agent(spec, args).to(run.device)
        optimizers = make_optimizers(agent, args)
        obs = run.start(agent=agent, **optimizers)
        learn = run.compile_update(update)  # with --compile, all of it becomes one graph
        discounted = np.zeros(args.num_envs, np.float32)

        while run.running():
            anneal(optimizers, run.progress, args)
            rollout, obs = collect(run, agent, obs, discounted)
            if run.stopping():
                continue
            latest = slice(-args.fisher_batch_size, None)
            samples = fisher_samples(agent, rollout.obs[latest], rollout.actions[latest])
            optimizers["optimizer"].observe(samples, args.refresh_updates)
            run.log(learn(agent, optimizers["optimizer"], rollout, args))
            run.log({"losses/explained_variance": explained_variance(rollout)})
            if args.norm_obs:  # only now, so that the update saw the inputs that the actor saw
                agent.obs_moments.update(obs.float() if spec.pixels else rollout.obs)

        return run.finish()


# ---- The parts ----


@contextmanager
def recording(agent: Agent) -> Iterator[dict[nn.Module, tuple[Tensor, Tensor]]]:
    """The input and output of each layer with weights, as the block runs it."""
    calls = {}

    def note(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        calls[layer] = inputs[0], output
        return output.clone()  # for the next ReLU to write over

    with ExitStack() as hooks:
        for layer in agent.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.LayerNorm):
                hooks.enter_context(layer.register_forward_hook(note))
        yield calls


def layer_samples(layer: Any, inputs: Tensor, gradients: Tensor) -> dict[Tensor, Samples]:
    """A convolution is a linear layer on each patch (Grosse and Martens 2016)."""
    size = len(inputs)
    if isinstance(layer, nn.Conv2d):
        patches = F.unfold(inputs, layer.kernel_size, 1, cast(Any, layer.padding), layer.stride)
        inputs, gradients = (x.flatten(2).mT.flatten(0, 1) for x in (patches, gradients))
    of_weight = inputs, gradients, size
    if isinstance(layer, nn.LayerNorm):  # its gain is like a bias, with another gradient
        of_weight = bias_samples(gradients * F.layer_norm(inputs, layer.normalized_shape))
    return {layer.weight: of_weight, layer.bias: (gradients.new_ones(1, 1), gradients, size)}


def bias_samples(gradients: Tensor) -> Samples:
    """A bias is a weight whose input is always 1."""
    return gradients.new_ones(1, 1), gradients, len(gradients)


def eigen(factor: Tensor) -> tuple[Tensor, Tensor]:
    """In float64 on the host, since MPS has no eigh and float32's can fail to converge."""
    values, vectors = torch.linalg.eigh(factor.cpu().double().nan_to_num(0, 0, 0))
    return values.clamp(min=0).to(factor), vectors.to(factor).contiguous()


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


def make_optimizers(agent: Agent, args: Args) -> dict[str, Any]:
    settings = {"lr": args.learning_rate, "kl_clip": args.kl_clip, "damping": args.damping}
    return {"optimizer": KFAC(agent.parameters(), settings)}


def anneal(optimizers: Optimizers, progress: float, args: Args) -> None:
    cosine = (1 + math.cos(math.pi * progress)) / 2
    scale = {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[args.lr_schedule]
    for optimizer in optimizers.values():
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * scale


def explained_variance(rollout: Rollout) -> Tensor:
    """1 if the critic foresaw the returns exactly, 0 if it did no better than their mean."""
    return 1 - rollout.advantages.var(correction=0) / (rollout.returns.var(correction=0) + 1e-8)


PRESETS = preset_table(
    preset=                ("control",  "continuous", "pixels",   "paper"),
    total_timesteps=       (300_032,    499_712,      2_000_000,  10_000_000),
    num_envs=              (16,         16,           16,         32),
    terminal_on_life_loss= (False,      False,        True,       True),
    network=               ("mlp",      "mlp",        "small",    "nature"),
    hidden_size=           (64,         64,           256,        512),
    precision=             ("auto",     "auto",       "auto",     "float32"),
    eval_every=            (100_000,    100_000,      250_000,    250_000),
    kl_clip=               (5e-3,       0.01,         5e-3,       1e-3),
    damping=               (0.01,       0.1,          0.01,       0.01),
    fisher_batch_size=     (512,        512,          32,         640),
    refresh_updates=       (5,          1,            40,         10),
    num_steps=             (16,         32,           20,         20),
    gamma=                 (0.99,       0.99,         0.99,       0.99),
    gae_lambda=            (0.95,       0.95,         0.9,        1.0),
    ent_coef=              (3e-3,       0.0,          0.01,       0.01),
    vf_coef=               (0.5,        0.5,          0.5,        0.5),
    norm_obs=              (True,       True,         True,       False),
    norm_reward=           (True,       True,         False,      False),
    learning_rate=         (0.25,       0.1,          0.25,       0.25),
    lr_schedule=           ("linear",   "linear",     "linear",   "linear"),
)  # fmt: skip


def load(path: str | Path) -> Agent:
    """The agent in a checkpoint or a run's folder, ready to act on the CPU."""
    return load_agent(path, Agent, Args)


if __name__ == "__main__":
    main(train, Args, PRESETS)
