"""FQF: learn the return's quantile function, and also which fractions to look at.

iqn.py draws its fractions at random. Here a second network proposes them for each state, and is
trained to bring the staircase that they make as close as it can, in Wasserstein distance, to the
quantile function. A step's priority is its quantile loss.

Paper: Yang et al. 2019, "Fully parameterized quantile function for distributional reinforcement
learning".

    python algos/fqf.py --env-id CartPole-v1
    python algos/fqf.py --env-id Pong --n-step 3 --per

The defaults are tuned to learn in minutes: a smaller network, AdamW, a falling learning rate and
far fewer steps. --preset paper has the published settings.
In every preset the target is the next state's own staircase, each stair weighted by its width;
the paper reuses this state's fractions and weighs them equally, which biases the target.

Below: the flags, the algorithm (from Agent to train), its parts, and the presets.
Differs from iqn.py in: Args.num_quantiles, Args.check, Agent.distribution, Agent.greedy,
compute_targets, quantile_loss, compute_loss, make_optimizers, report.
"""

import copy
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
from common.flags import PRESET, Count, NonNegative, Positive, RunArgs, Share, Whole, preset_table
from common.replay import Batch, Replay
from common.run import Run, main
from common.spaces import Spec

import torch
from torch import Tensor, nn, optim
from torch.nn import functional as F

Optimizers = dict[str, optim.Optimizer]
Loss = tuple[Tensor, Tensor, dict[str, Tensor]]  # the loss, each step's priority, and metrics


@dataclass(kw_only=True)
class Args(RunArgs):
    algo = "fqf"
    num_quantiles: Count = PRESET  # N, fractions proposed for each state
    fraction_learning_rate: NonNegative = PRESET  # RMSprop's, for the fraction network
    fraction_ent_coef: NonNegative = PRESET  # the bonus that keeps the fractions apart
    num_cosines: Count = PRESET  # in the embedding of τ; fewer make the quantile function smoother
    kappa: NonNegative = PRESET  # κ: smaller errors are squared; 0 is the pure quantile loss
    gamma: Share = PRESET  # γ, the discount
    target_network_frequency: Count = PRESET  # steps between moves of the target network
    tau: Share = 1.0  # how far each move goes; 1 is a copy
    # Extensions
    double: bool = False  # the online network picks the next action, and the target values it
    dueling: bool = False  # separate streams for the state's value and the actions' advantages
    noisy: bool = False  # after the warm-up, explore with noisy weights in place of ε
    per: bool = False  # prioritized replay: draw steps with large errors more often
    per_alpha: Share = PRESET  # α: 0 draws evenly, 1 in proportion to priority
    per_beta: Share = 0.4  # β at the start, rising to 1: how fully the bias of α is undone
    n_step: Count = 1  # rewards to sum before bootstrapping
    munchausen: bool = False  # the targets of mdqn.py, for quantiles (Vieillard et al. 2020)
    munchausen_temperature: Positive = 0.03  # τ of the softmax policy π = softmax(Q / τ)
    munchausen_alpha: Share = 0.9  # α, the weight of the bonus τ log π(a|s)
    munchausen_clip: NonNegative = 1.0  # τ log π is kept above minus this
    # Exploration
    start_e: Share = 1.0  # ε, the chance of a random action, at step 0
    end_e: Share = PRESET  # ε from --exploration-steps on
    exploration_steps: Count = PRESET  # steps over which ε falls
    eval_epsilon: Share = PRESET  # ε in evaluation
    # Replay
    buffer_size: Count = PRESET  # steps that each process's replay holds
    buffer_device: Literal["auto", "cpu"] = "auto"  # auto keeps the replay on --device
    batch_size: Count = PRESET  # steps in each process's share of an update
    learning_starts: Whole = PRESET  # steps of random play before the first update
    train_frequency: Positive = PRESET  # steps between updates; 0.5 is two updates a step
    # Optimiser
    optimizer: Literal["adam", "rmsprop"] = PRESET  # AdamW, or centred RMSprop
    optimizer_eps: Positive = PRESET  # added to the optimiser's denominator
    learning_rate: NonNegative = PRESET  # at the start
    lr_schedule: Literal["constant", "linear", "cosine"] = PRESET  # the last two fall to zero
    weight_decay: NonNegative = PRESET  # AdamW's, per unit of learning rate

    def check(self) -> None:
        super().check()
        self.only_if(self.per, "without --per", "per_alpha", "per_beta")
        self.only_if(not self.noisy, "with --noisy", "start_e", "end_e", "exploration_steps")
        falls = self.exploration_steps > self.learning_starts
        self.only_if(falls, "when --exploration-steps ends within the warm-up", "start_e")
        self.only_if(self.optimizer == "adam", "with RMSprop", "weight_decay")
        tuning = ("munchausen_temperature", "munchausen_alpha", "munchausen_clip")
        self.only_if(self.munchausen, "without --munchausen", *tuning)
        self.only_if(not self.munchausen, "with --munchausen, which takes no maximum", "double")


class Agent(nn.Module):
    def __init__(self, spec: Spec, args: Args) -> None:
        super().__init__()
        self.num_actions, self.first_action = spec.num_actions, spec.first_action
        self.torso = Torso(spec, args)
        self.head = Head(self.torso.size, spec.num_actions, 1, args)
        self.embedding = Embedding(self.torso.size, args)
        self.proposal = nn.Linear(self.torso.size, args.num_quantiles)
        nn.init.zeros_(self.proposal.weight)  # the fractions start even
        nn.init.zeros_(self.proposal.bias)

    def propose(self, features: Tensor) -> "Fractions":
        return make_fractions(self.proposal(features.detach().float()))

    def quantiles(self, features: Tensor, fractions: Tensor) -> Tensor:
        """Z_τ, the return at each fraction, [batch, actions, fractions]."""
        mixed = features[:, None, :] * self.embedding(fractions)  # [batch, fractions, features]
        return self.head(mixed).squeeze(3).transpose(1, 2)

    def distribution(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns and their probabilities, each [batch, actions, atoms]."""
        features = self.torso(obs)
        fractions = self.propose(features)
        quantiles = self.quantiles(features, fractions.middles)
        return quantiles, fractions.widths[:, None, :].expand_as(quantiles)

    def q_values(self, obs: Tensor) -> Tensor:
        """Expected returns, [batch, actions]."""
        return expectation(*self.distribution(obs))

    def greedy(self, obs: Tensor) -> Tensor:
        return self.q_values(obs).argmax(1)

    def act(self, obs: Tensor) -> Tensor:
        """The best actions, numbered as the env numbers them."""
        return self.greedy(obs) + self.first_action

    forward = act  # what torch.export traces


class Fractions(NamedTuple):
    edges: Tensor  # τ, [batch, N + 1], rising from 0 to 1
    middles: Tensor  # τ̂, [batch, N]
    widths: Tensor  # [batch, N], each quantile's probability
    entropy: Tensor  # of the widths, [batch]


def make_fractions(logits: Tensor) -> Fractions:
    """Only `edges` and `entropy` carry gradients, so the quantile loss can't move the fractions."""
    log_widths = logits.log_softmax(1)
    widths = log_widths.exp()
    edges = F.pad(widths.cumsum(1), (1, 0))
    middles = (edges[:, :-1] + edges[:, 1:]).detach() / 2
    return Fractions(edges, middles, widths.detach(), -(widths * log_widths).sum(1))


@torch.no_grad()
def compute_targets(agent: Agent, target: Agent, batch: Batch, args: Args) -> tuple[Tensor, Tensor]:
    """r + γ Z(s', a*), as returns and their probabilities, each [batch, targets]."""
    returns, probabilities = target.distribution(batch.next_obs)  # [batch, actions, atoms]
    next_values = expectation(returns, probabilities)
    if args.munchausen:
        rewards = batch.rewards + munchausen_bonus(target.q_values(batch.obs), batch.actions, args)
        next_returns = soft_returns(returns, next_values, args)
    else:
        best = agent.greedy(batch.next_obs) if args.double else next_values.argmax(1)
        rewards, next_returns = batch.rewards, pick(returns, best)
    return rewards[:, None] + batch.discounts[:, None] * next_returns, probabilities[:, 0]


def munchausen_bonus(q_values: Tensor, actions: Tensor, args: Args) -> Tensor:
    """α τ log π(a|s), [batch]: a penalty on actions that the policy would rarely take."""
    log_policy = (q_values / args.munchausen_temperature).log_softmax(1)
    bonus = args.munchausen_temperature * pick(log_policy, actions)
    return args.munchausen_alpha * bonus.clamp(min=-args.munchausen_clip)


def soft_returns(returns: Tensor, q_values: Tensor, args: Args) -> Tensor:
    """Σ π(a) (Z(a) - τ log π(a)): [batch, actions, atoms] to [batch, atoms]."""
    log_policy = (q_values / args.munchausen_temperature).log_softmax(1)[:, :, None]
    return (log_policy.exp() * (returns - args.munchausen_temperature * log_policy)).sum(1)


def quantile_loss(
    quantiles: Tensor, fractions: Tensor, targets: Tensor, probabilities: Tensor, kappa: float
) -> Tensor:
    """Quantile Huber loss of each sample, [batch] (Dabney et al. 2018).

    Guessing too low costs τ and too high 1 - τ, so the minimum is the τ-quantile.
    """
    guesses, targets = torch.broadcast_tensors(quantiles[:, :, None], targets[:, None, :])
    huber = F.smooth_l1_loss(guesses, targets, reduction="none", beta=kappa)  # Huber / κ
    costs = torch.where(guesses > targets, 1 - fractions[:, :, None], fractions[:, :, None])
    return expectation((costs * huber).sum(1), probabilities)  # from [batch, quantiles, targets]


def fraction_loss(fractions: Fractions, at_edges: Tensor, at_middles: Tensor, args: Args) -> Tensor:
    """A loss, [batch], with the Wasserstein distance's gradient, less an entropy bonus.

    The distance has no closed form, but ∂W/∂τ_i = 2 Z(τ_i) - Z(τ̂_i) - Z(τ̂_i-1) (Proposition 1).
    """
    slopes = 2 * at_edges - at_middles[:, 1:] - at_middles[:, :-1]  # [batch, N - 1]
    distance = (slopes.detach() * fractions.edges[:, 1:-1]).sum(1)
    return distance - args.fraction_ent_coef * fractions.entropy


def compute_loss(agent: Agent, target: Agent, batch: Batch, args: Args) -> Loss:
    targets, probabilities = compute_targets(agent, target, batch, args)
    features = agent.torso(batch.obs)
    fractions = agent.propose(features)
    quantiles = pick(agent.quantiles(features, fractions.middles), batch.actions)  # [batch, N]
    losses = quantile_loss(quantiles, fractions.middles, targets, probabilities, args.kappa)
    with torch.no_grad():
        at_edges = pick(agent.quantiles(features, fractions.edges[:, 1:-1]), batch.actions)
    total = losses + fraction_loss(fractions, at_edges, quantiles, args)  # they share no weights
    metrics = {
        "losses/q_values": expectation(quantiles.detach(), fractions.widths).mean(),
        "losses/fraction_entropy": fractions.entropy.detach().mean(),
    }
    return (batch.weights * total).mean(), losses.detach(), metrics


def update(
    agent: Agent,
    target: Agent,
    optimizers: Optimizers,
    batch: Batch,
    args: Args,
    loss_fn: Callable[..., Loss] = compute_loss,
) -> tuple[Tensor, dict[str, Tensor]]:
    """One gradient step. Returns the batch's new priorities, and metrics."""
    if args.noisy:
        resample_noise(agent, target)
    loss, priorities, metrics = loss_fn(agent, target, batch, args)
    loss.backward()
    average_gradients(agent)
    for optimizer in optimizers.values():
        optimizer.step()
        optimizer.zero_grad()
    return priorities, {"losses/loss": loss.detach(), **metrics}


@torch.no_grad()
def move_target(target: nn.Module, agent: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), agent.parameters(), strict=True):
        old.lerp_(new, tau)


def epsilon_at(step: int, args: Args) -> float:
    if step < args.learning_starts:
        return 1.0
    if args.noisy:
        return 0.0
    return args.start_e + (args.end_e - args.start_e) * min(1.0, step / args.exploration_steps)


@torch.no_grad()
def explore(agent: Agent, obs: Tensor, epsilon: float, args: Args) -> Tensor:
    """ε-greedy action indices, drawn apart for each env."""
    actions = torch.randint(agent.num_actions, (len(obs),), device=obs.device)
    if epsilon == 1:
        return actions
    if args.noisy:
        resample_noise(agent)
    return actions.where(torch.rand(len(obs), device=obs.device) < epsilon, agent.greedy(obs))


def train(args: Args) -> dict[str, Any]:
    with Run(args, PRESETS, actions="discrete") as run:
        args, envs = run.args, run.envs
        agent = Agent(envs.spec, args).to(run.device)
        target = copy.deepcopy(agent).requires_grad_(False)
        optimizers = make_optimizers(agent, args)
        replay = Replay.from_flags(envs, args, shrink=agent.torso.shrink)
        obs = run.start(agent=agent, target=target, replay=replay, **optimizers)

        @run.compile_update  # with --compile, all of this becomes one graph
        def learn(beta: float) -> dict[str, Tensor]:
            batch = replay.sample(args.batch_size, beta=beta)
            priorities, metrics = update(agent, target, optimizers, batch, args)
            replay.update_priorities(batch.indices, priorities)
            return metrics

        while run.running():
            epsilon = epsilon_at(run.step, args)
            run.log({"charts/epsilon": epsilon})
            actions = explore(agent, obs, epsilon, args)
            envs.send(actions + agent.first_action)  # the emulators run while we learn

            if run.step < args.learning_starts or not replay.ready:
                agent.torso.watch(obs)
                target.torso.watch(obs)
            else:
                anneal(optimizers, run.progress, args)
                beta = args.per_beta + (1 - args.per_beta) * run.progress
                for _ in range(run.due(args.train_frequency)):
                    report(run, learn(beta))
                for _ in range(run.due(args.target_network_frequency)):
                    move_target(target, agent, args.tau)

            step = envs.recv()
            replay.add(obs, actions, step)
            run.record(step)
            obs = step.obs

        return run.finish()


# ---- The parts ----


def pick(values: Tensor, actions: Tensor) -> Tensor:
    """Each row's entry for its action: [batch, actions, ...] to [batch, ...]."""
    index = actions.view(-1, *[1] * (values.ndim - 1)).expand(-1, 1, *values.shape[2:])
    return values.gather(1, index).squeeze(1)


def expectation(returns: Tensor, probabilities: Tensor) -> Tensor:
    return (returns * probabilities).sum(-1)


class Torso(nn.Module):
    """Observations to features: one layer for vectors, convolutions for images."""

    def __init__(self, spec: Spec, args: Args) -> None:
        super().__init__()
        self.network, self.low_precision = args.network, args.precision == "bfloat16"
        self.layers = nn.Sequential()
        self.size = spec.obs_shape[0]
        self.tuned = args.network in ("small", "tiny")
        halves = args.network == "tiny" and min(spec.obs_shape[1:]) >= 80
        self.full_width = spec.obs_shape[2] if halves else None
        if spec.pixels:
            blank = self.shrink(torch.zeros(1, *spec.obs_shape, dtype=torch.uint8)).float()
            widths = [32, 64, 64] if args.network == "nature" else [16, 32, 32]
            shapes = [(8, 4, 0), (4, 2, 0), (3, 1, 0)]  # kernel, stride, padding
            if min(spec.obs_shape[1:]) < 36:  # too small for those strides
                shapes = [(3, 1, 1), (3, 2, 1), (3, 1, 1)]
            if halves:
                widths, shapes = [32, 32], [(6, 3, 0), (3, 2, 0)]
            conv = MotionConv if self.tuned and spec.stack > 1 else nn.Conv2d
            for width, shape in zip(widths, shapes, strict=True):
                self.layers.extend([conv(self.size, width, *shape), nn.ReLU(inplace=True)])
                self.size, conv = width, nn.Conv2d
            self.size = self.layers.append(nn.Flatten())(blank).numel()
            self.offset = nn.Buffer(blank)  # minus the mean image
        else:
            self.mean = nn.Buffer(torch.zeros(self.size))
            self.variance = nn.Buffer(torch.ones(self.size))
            self.zoom = nn.Buffer(torch.zeros(self.size))  # on features in very small units
        self.watched = nn.Buffer(torch.zeros(()))
        if args.network != "nature":
            width = 256 if spec.pixels else args.hidden_size
            self.layers.extend([nn.Linear(self.size, width), nn.LayerNorm(width), nn.ReLU()])
            self.size = width
        if spec.pixels:  # from torch's default weights, a high learning rate kills most units
            for layer in self.layers:
                if isinstance(layer, nn.Conv2d | nn.Linear):
                    nn.init.orthogonal_(layer.weight, 1 if self.tuned else math.sqrt(2))
                    nn.init.zeros_(layer.get_parameter("bias"))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def shrink(self, frames: Tensor) -> Tensor:
        """tiny sees the mean of each 2×2 pixels. The replay stores that, so may have done it."""
        if frames.shape[-1] != self.full_width:
            return frames
        quarters = frames >> 2  # in bytes, this is four times as fast as avg_pool2d
        rows = quarters[:, :, :-1:2] + quarters[:, :, 1::2]
        return rows[..., :-1:2] + rows[..., 1::2]

    def watch(self, obs: Tensor) -> None:
        """Learn from the warm-up what is usual, so that `forward` can make the rest stand out."""
        mean = mean_over_processes(self.shrink(obs).float().mean(0))
        share = 1 / self.watched.add_(1)
        if self.tuned:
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
            obs = offset.add(self.shrink(obs), alpha=1 / 64 if self.tuned else 1 / 255)
        with autocast(obs, enabled=bfloat16):
            return self.layers(obs)


class MotionConv(nn.Conv2d):
    """Weighs what differs between stacked frames by 2, and what they share by 1/2."""

    def forward(self, frames: Tensor) -> Tensor:
        weight = 2 * self.weight - 1.5 * self.weight.mean(1, keepdim=True)
        return F.conv2d(frames, weight, self.bias, self.stride, self.padding)


class Head(nn.Module):
    """Features to `atoms` numbers for each action: [..., features] to [..., actions, atoms]."""

    def __init__(self, features: int, actions: int, atoms: int, args: Args) -> None:
        super().__init__()
        self.shape = (actions, atoms)
        self.advantage = Stream(features, actions * atoms, args)
        self.value = Stream(features, atoms, args) if args.dueling else None

    def forward(self, features: Tensor) -> Tensor:
        advantages = self.advantage(features).unflatten(-1, self.shape)
        if self.value is None:
            return advantages
        values = self.value(features)[..., None, :]
        return values + advantages - advantages.mean(-2, keepdim=True)  # Wang et al. 2016


class Stream(nn.Module):
    """A hidden layer, then an output layer that always runs in float32."""

    def __init__(self, inputs: int, outputs: int, args: Args) -> None:
        super().__init__()
        linear = NoisyLinear if args.noisy else nn.Linear
        self.hidden = linear(inputs, args.hidden_size)
        self.output = linear(args.hidden_size, outputs)
        if args.network == "nature":
            nn.init.orthogonal_(self.hidden.weight, math.sqrt(2))
            nn.init.zeros_(self.hidden.bias)
        if args.network != "mlp":  # no opinion at first, for the targets to echo
            nn.init.zeros_(self.output.weight)
            nn.init.constant_(self.output.bias, 1e-3)  # from 0, nothing moves until a reward comes
        self.low_precision = args.precision == "bfloat16"

    def forward(self, features: Tensor) -> Tensor:
        with autocast(features, enabled=self.low_precision and self.training):
            hidden = self.hidden(features).relu()
        return self.output(hidden.float())


class Embedding(nn.Module):
    """φ(τ) = ReLU(W cos(π i τ)), i from 0: [batch, fractions] to [batch, fractions, size]."""

    def __init__(self, size: int, args: Args) -> None:
        super().__init__()
        self.frequencies = nn.Buffer(math.pi * torch.arange(args.num_cosines))
        self.linear = nn.Linear(args.num_cosines, size)
        self.low_precision = args.precision == "bfloat16"

    def forward(self, fractions: Tensor) -> Tensor:
        # Flat, since a linear layer's 3-D output is a view, and ReLU in place on one is slow.
        cosines = (fractions.reshape(-1, 1) * self.frequencies).cos()
        with autocast(cosines, enabled=self.low_precision and self.training):
            return self.linear(cosines).relu_().unflatten(0, fractions.shape)


class NoisyLinear(nn.Linear):
    """A linear layer with learned, factorised Gaussian noise (Fortunato et al. 2018)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        sigma = 0.5 / math.sqrt(inputs)  # σ0 = 0.5
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma))
        self.noise = nn.Buffer(torch.zeros(inputs + outputs), persistent=False)

    def resample(self) -> None:
        draw = torch.randn_like(self.noise)
        self.noise.copy_(draw.sign() * draw.abs().sqrt())

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return super().forward(inputs)
        input_noise, output_noise = self.noise.split([self.in_features, self.out_features])
        weight = self.weight.addcmul(self.weight_sigma, output_noise.outer(input_noise))
        return F.linear(inputs, weight, self.bias.addcmul(self.bias_sigma, output_noise))


def resample_noise(*networks: nn.Module) -> None:
    for network in networks:
        for layer in network.modules():
            if isinstance(layer, NoisyLinear):
                layer.resample()


def make_optimizers(agent: Agent, args: Args) -> Optimizers:
    proposal, rate = agent.proposal.parameters(), args.fraction_learning_rate
    own: Optimizers = {"fraction_optimizer": optim.RMSprop(proposal, rate, alpha=0.95, eps=1e-5)}
    weights = [weight for name, weight in agent.named_parameters() if "proposal" not in name]
    rate, eps = args.learning_rate, args.optimizer_eps
    if args.optimizer == "rmsprop":
        return {"optimizer": optim.RMSprop(weights, rate, alpha=0.95, eps=eps, centered=True)} | own
    fused = weights[0].device.type in ("cpu", "cuda", "mps")  # one kernel for all the weights
    decay = args.weight_decay
    return {"optimizer": optim.AdamW(weights, rate, eps=eps, weight_decay=decay, fused=fused)} | own


def anneal(optimizers: Optimizers, progress: float, args: Args) -> None:
    cosine = (1 + math.cos(math.pi * progress)) / 2
    scale = {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[args.lr_schedule]
    for optimizer in optimizers.values():
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * scale


def report(run: Run[Args], metrics: dict[str, Tensor]) -> None:
    run.log(metrics)
    even = math.log(run.args.num_quantiles)
    if run.logged.get("losses/fraction_entropy", even) < even / 4:
        run.warn("the fractions have collapsed: try a higher --fraction-ent-coef")


PRESETS = preset_table(
    preset=                   ("control",    "pixels",     "paper",      "large"),
    total_timesteps=          (100_000,      600_000,      50_000_000,   10_000_000),
    num_envs=                 (16,           16,           1,            64),
    terminal_on_life_loss=    (False,        True,         True,         True),
    network=                  ("mlp",        "tiny",       "nature",     "nature"),
    hidden_size=              (128,          128,          512,          512),
    precision=                ("auto",       "auto",       "float32",    "auto"),
    eval_every=               (25_000,       300_000,      250_000,      500_000),
    num_quantiles=            (16,           8,            32,           32),
    fraction_learning_rate=   (1e-4,         1e-6,         2.5e-9,       2.5e-8),
    fraction_ent_coef=        (0.01,         0.01,         0.0,          1e-3),
    num_cosines=              (4,            4,            64,           64),
    kappa=                    (1.0,          1.0,          1.0,          1.0),
    gamma=                    (0.99,         0.97,         0.99,         0.99),
    target_network_frequency= (192,          1200,         10_000,       32_000),
    per_alpha=                (0.5,          0.5,          0.6,          0.5),
    end_e=                    (0.1,          0.01,         0.01,         0.01),
    exploration_steps=        (30_000,       25_000,       1_000_000,    1_000_000),
    eval_epsilon=             (0.0,          1e-3,         1e-3,         1e-3),
    buffer_size=              (100_000,      400_000,      1_000_000,    1_000_000),
    batch_size=               (64,           64,           32,           512),
    learning_starts=          (2000,         5000,         50_000,       100_000),
    train_frequency=          (16,           16,           4,            64),
    optimizer=                ("adam",       "adam",       "adam",       "adam"),
    optimizer_eps=            (1e-5,         1e-8,         3.125e-4,     2e-5),
    learning_rate=            (1e-3,         1e-3,         5e-5,         5e-4),
    lr_schedule=              ("cosine",     "linear",     "constant",   "constant"),
    weight_decay=             (0.1,          0.05,         0.0,          0.0),
)  # fmt: skip


def load(path: str | Path) -> Agent:
    """The agent in a checkpoint or a run's folder, ready to act on the CPU."""
    return load_agent(path, Agent, Args)


if __name__ == "__main__":
    main(train, Args, PRESETS)
