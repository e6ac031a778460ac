"""C51: learn the whole distribution of the return, as probabilities on a fixed grid.

From dqn.py, each action's one value becomes a softmax over evenly spaced returns, the atoms. The
target r + γ Z(s', a*) falls between atoms, so it is projected back onto them, and the loss is the
cross-entropy. A transition's priority is its KL divergence. Rainbow is this file with --double
--dueling --noisy --per --n-step 3.

Paper: Bellemare et al. 2017, "A distributional perspective on reinforcement learning".

    python algos/c51.py --env-id CartPole-v1
    python algos/c51.py --env-id Pong --n-step 3 --per

Differs from dqn.py in: Agent.q_values, compute_targets, compute_loss, train, check_flags.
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
from common.errors import UserError
from common.flags import PRESET, BatchSize, Count, Few, Inherited, Interval
from common.flags import NonNegative, Positive, Resumable, RunArgs, Share, Whole, preset_table
from common.replay import Batch, Replay
from common.run import Run, main
from common.spaces import RewardScaler, Scaler, Spec

import torch
from torch import Tensor, nn, optim
from torch.nn import functional as F

Optimizers = dict[str, optim.Optimizer]
Loss = tuple[Tensor, Tensor, dict[str, Tensor]]  # the loss, each transition's priority, and metrics


@dataclass(kw_only=True)
class Args(RunArgs):
    algo, actions, overlaps = "c51", "masked", True
    n_atoms: Few = PRESET  # returns on the grid
    v_min: float | None = PRESET  # the lowest of them; None follows the returns that come
    v_max: float | None = PRESET  # the highest, likewise
    gamma: Share = PRESET  # γ, the discount
    target_network_frequency: Count = PRESET  # steps between moves of the target network
    tau: Share = 1.0  # how far each move goes; 1 is a copy
    double: bool = False  # the online network picks the next action, and the target values it
    dueling: bool = False  # separate streams for the state's value and the actions' advantages
    noisy: bool = False  # after the warm-up, explore with noisy weights in place of ε
    per: bool = False  # prioritized replay: sample transitions with large errors more often
    per_alpha: Share = PRESET  # α: 0 samples uniformly, 1 in proportion to priority
    per_beta: Share = 0.4  # β at the start, rising to 1: how fully the bias of α is undone
    n_step: Few = 1  # rewards to sum before bootstrapping
    start_e: Annotated[Share, Inherited(0.0)] = 1.0  # ε, the chance of a random action, at step 0
    end_e: Share = PRESET  # ε from --exploration-steps on
    exploration_steps: Count = PRESET  # steps over which ε falls
    eval_epsilon: Resumable[Share] = PRESET  # ε in evaluation
    buffer_size: Count = PRESET  # transitions that each process's replay holds
    buffer_device: Resumable[Literal["auto", "cpu"]] = "auto"  # auto keeps the replay on --device
    recency: Whole = PRESET  # for this many first steps, sample newer transitions more often
    batch_size: BatchSize = PRESET  # transitions that each process samples for an update
    learning_starts: Whole = PRESET  # steps of random play before the first update
    train_frequency: Interval = PRESET  # steps between updates; 0.5 is two updates a step
    norm_head: bool = PRESET  # LayerNorm in the head, so that its ReLU units can't all go dead
    optimizer: Literal["adam", "rmsprop"] = PRESET  # AdamW, or centred RMSprop
    optimizer_eps: Positive = PRESET  # added to the optimiser's denominator
    learning_rate: NonNegative = PRESET  # at the start
    lr_schedule: Literal["constant", "linear", "cosine"] = PRESET  # the last two fall to zero
    weight_decay: NonNegative = PRESET  # AdamW's, per unit of learning rate


class Agent(nn.Module):
    def __init__(self, spec: Spec, args: Args) -> None:
        super().__init__()
        self.spec, tiny, nature = spec, args.network == "tiny", args.network == "nature"
        self.scaler = Scaler(spec, halve=tiny, standardise=not nature)
        self.reward_scaler = RewardScaler(args.gamma, centre="values")  # sets the grid
        self.torso, size = make_torso(self.scaler, args)
        self.head = Head(size, spec.num_actions, args.n_atoms, args)
        self.places = nn.Buffer(torch.linspace(0, 1, args.n_atoms), persistent=False)
        self.v_min, self.v_max = args.v_min, args.v_max
        self.limits = -math.inf if args.v_min is None else args.v_min, args.v_max

    @property
    def atoms(self) -> Tensor:
        """The grid. An end that no flag fixes has room for 1.5 times the largest return so far."""
        reach = 1.5 * self.reward_scaler.largest.maximum(self.reward_scaler.scale)
        middle = self.reward_scaler.base.clamp(*self.limits)  # which is 0 in most envs
        low = middle - reach if self.v_min is None else self.v_min
        high = middle + reach if self.v_max is None else self.v_max
        return low + (high - low) * self.places

    def features(self, obs: Tensor) -> Tensor:
        return self.torso(self.scaler(obs))

    def distribution(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns and their probabilities, each [batch, actions, atoms]."""
        probabilities = self.head(self.features(obs)).softmax(2)
        return self.atoms.expand_as(probabilities), probabilities

    def q_values(self, obs: Tensor) -> Tensor:
        """Expected returns, [batch, actions]."""
        return expectation(*self.distribution(obs))

    def greedy(self, obs: Tensor) -> Tensor:
        return self.scaler.mask(self.q_values(obs), obs).argmax(1)

    def act(self, obs: Tensor) -> Tensor:
        """The best actions. An env may number them from other than 0."""
        return self.greedy(obs) + self.spec.first_action


@torch.no_grad()
def compute_targets(agent: Agent, target: Agent, batch: Batch, args: Args) -> Tensor:
    """Φ(r + γ Z(s', a*)), as probabilities, [batch, atoms]."""
    returns, probabilities = target.distribution(batch.next_obs)  # [batch, actions, atoms]
    next_values = target.scaler.mask(expectation(returns, probabilities), batch.next_obs)
    best = agent.greedy(batch.next_obs) if args.double else next_values.argmax(1)
    targets = batch.rewards[:, None] + batch.discounts[:, None] * pick(returns, best)
    return project(targets, pick(probabilities, best), agent.atoms)


def project(returns: Tensor, probabilities: Tensor, atoms: Tensor) -> Tensor:
    """Φ: share each return's probability between the two nearest atoms. All are [batch, atoms]."""
    last = len(atoms) - 1
    position = ((returns - atoms[0]) / (atoms[-1] - atoms[0]) * last).clamp(0, last)
    below = position.long().clamp(0, last - 1)  # the top atom counts as all the way above
    above = probabilities * (position - below)
    projected = torch.zeros_like(probabilities).scatter_add(1, below, probabilities - above)
    return projected.scatter_add(1, below + 1, above)


def compute_loss(agent: Agent, target: Agent, batch: Batch, args: Args) -> Loss:
    targets = compute_targets(agent, target, batch, args)
    logits = pick(agent.head(agent.features(batch.obs)), batch.actions)  # [batch, atoms]
    log_probabilities = logits.log_softmax(1)
    losses = -(targets * log_probabilities).sum(1)  # [batch]
    priorities = losses.detach() + targets.xlogy(targets).sum(1)  # KL: add Σ p log p
    metrics = {
        "losses/q_values": expectation(agent.atoms, log_probabilities.detach().exp()).mean(),
        "losses/edge_mass": (targets[:, 0] + targets[:, -1]).mean(),
    }
    return (batch.weights * losses).mean(), priorities, metrics


def update(
    agent: Agent, target: Agent, optimizers: Optimizers, batch: Batch, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """One gradient step. Returns the batch's new priorities, and metrics."""
    if args.noisy:
        resample_noise(agent, target)
    loss, priorities, metrics = compute_loss(agent, target, batch, args)
    loss.backward()
    average_gradients(agent)  # over torchrun's processes, if there are several
    for optimizer in optimizers.values():
        optimizer.step()
        optimizer.zero_grad()
    return priorities, {"losses/loss": loss.detach(), **metrics}


@torch.no_grad()
def move_target(target: nn.Module, agent: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), agent.parameters(), strict=True):
        old.lerp_(new, tau)
    for stale, fresh in zip(target.buffers(), agent.buffers(), strict=True):
        stale.copy_(fresh)


def epsilon_at(steps_done: int, args: Args) -> float:
    if steps_done < args.learning_starts and not args.init_from:
        return 1.0
    fallen = min(1.0, steps_done / args.exploration_steps)
    return 0.0 if args.noisy else args.start_e + (args.end_e - args.start_e) * fallen


@torch.no_grad()
def explore(agent: Agent, obs: Tensor, epsilon: float, args: Args) -> Tensor:
    """ε-greedy actions, for each env. On images, all values tie at 0 until a reward comes."""
    at_random = torch.randint(agent.spec.num_actions, (len(obs),), device=obs.device)
    if agent.spec.mask_size:  # which ends each observation, with 1 for an allowed action
        at_random = obs[:, -agent.spec.mask_size :].multinomial(1)[:, 0]
    if epsilon == 1 or (args.preset in ("pixels", "large") and not agent.reward_scaler.count):
        return at_random
    if args.noisy:
        resample_noise(agent)
    explores = torch.rand(len(obs), device=obs.device) < epsilon
    return torch.where(explores, at_random, agent.greedy(obs))


def train(args: Args) -> dict[str, Any]:
    with Run(args, PRESETS, actions=args.actions, check=check_flags) as run:
        args, envs = run.args, run.envs
        agent = Agent(envs.spec, args).to(run.device)
        target = copy.deepcopy(agent).requires_grad_(False)
        target.scaler, target.reward_scaler = agent.scaler, agent.reward_scaler
        optimizers = make_optimizers(agent, args)
        replay = Replay.from_flags(envs, args, shrink=agent.scaler.shrink, recency=args.recency)
        obs = run.start(agent=agent, target=target, replay=replay, **optimizers)

        @run.compile_update  # which does nothing without --compile
        def learn(beta: float) -> dict[str, Tensor]:
            batch = replay.sample(args.batch_size, beta=beta)
            priorities, metrics = update(agent, target, optimizers, batch, args)
            replay.update_priorities(batch.indices, priorities)
            return metrics

        while run.running():
            epsilon = epsilon_at(run.step, args)
            run.log({"charts/epsilon": epsilon})
            actions = explore(agent, obs, epsilon, args)
            if envs.spec.pixels and agent.reward_scaler.count < 10:  # while rewards are scarce,
                actions[1::2] = run.step // len(obs) // 100 % envs.spec.num_actions  # hold actions
            envs.send(actions + envs.spec.first_action)  # half of `envs.step`: they run as we learn

            if run.step < args.learning_starts or not envs.spec.pixels:  # a mean image hardly moves
                agent.scaler.update(obs)
            if run.step >= args.learning_starts and replay.ready:
                anneal(run.progress, args, *optimizers.values())
                for _ in range(run.due(args.train_frequency)):  # with many envs, maybe several
                    run.log(learn(args.per_beta + (1 - args.per_beta) * run.progress))
                if run.logged.get("losses/edge_mass", 0.0) > 0.1 + 2 / args.n_atoms:
                    run.warn("returns are piling up at an edge: widen --v-min and --v-max")
                for _ in range(run.due(args.target_network_frequency)):
                    move_target(target, agent, args.tau)

            step = envs.recv()
            replay.add(obs, actions, step)
            agent.reward_scaler.update(step.reward, step.terminal)
            run.record(step)
            obs = step.obs
        return run.finish()


# ---- The parts ----


def pick(values: Tensor, actions: Tensor) -> Tensor:
    """values[i, actions[i]] for each row i: [batch, actions, ...] to [batch, ...]."""
    return values.take_along_dim(actions.view(-1, *[1] * (values.ndim - 1)), 1).squeeze(1)


def expectation(returns: Tensor, probabilities: Tensor) -> Tensor:
    return (returns * probabilities).sum(-1)


def make_torso(scaler: Scaler, args: Args) -> tuple[nn.Module, int]:
    """Scaled observations to features, and how many. Images go through convolutions first."""
    layers, size, nature = MixedPrecision(args.precision), scaler.shape[0], args.network == "nature"
    if args.network == "mlp":
        return layers.extend(normed_layer(size, args.hidden_size)), args.hidden_size
    first, rest = (32, 64) if nature else (16, 32)
    plan = [(first, 8, 4, 0), (rest, 4, 2, 0), (rest, 3, 1, 0)]
    if min(scaler.shape[1:]) < 36:  # too small for those strides
        plan = [(first, 3, 1, 1), (rest, 3, 2, 1), (rest, 3, 1, 1)]
    elif scaler.halves:  # --network tiny
        plan = [(32, 6, 3, 0), (32, 3, 2, 0)]
    conv = MotionConv if scaler.spec.stack > 1 and not nature else nn.Conv2d
    for filters, kernel, stride, padding in plan:
        layers.extend([conv(size, filters, kernel, stride, padding), nn.ReLU(inplace=True)])
        size, conv = filters, nn.Conv2d
    size = layers.append(nn.Flatten())(torch.zeros(1, *scaler.shape)).numel()
    if not nature:
        layers, size = layers.extend(normed_layer(size, 256)), 256
    for layer in layers:  # from torch's default weights, a high learning rate kills most units
        if isinstance(layer, nn.Conv2d | nn.Linear):
            orthogonal(layer, gain=math.sqrt(2) if nature else 1.0)
    return layers, size


def normed_layer(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU()]


def orthogonal(layer: nn.Module, gain: float = math.sqrt(2)) -> nn.Module:
    nn.init.orthogonal_(layer.get_parameter("weight"), gain)
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


class MotionConv(nn.Conv2d):
    """Sees each stacked frame as 2 (frame - their mean) + mean / 2, so that motion stands out."""

    def forward(self, frames: Tensor) -> Tensor:
        weight = 2 * self.weight - 1.5 * self.weight.mean(1, keepdim=True)  # cheaper than on frames
        return F.conv2d(frames, weight, self.bias, self.stride, self.padding)


class Head(nn.Module):
    """Features to `outputs` numbers for each action: [..., features] to [..., actions, outputs]."""

    def __init__(self, features: int, actions: int, outputs: int, args: Args) -> None:
        super().__init__()
        self.shape = (actions, outputs)
        self.action_stream = make_stream(features, actions * outputs, args)
        self.state_stream = make_stream(features, outputs, args) if args.dueling else None

    def forward(self, features: Tensor) -> Tensor:
        by_action = self.action_stream(features).unflatten(-1, self.shape)
        if self.state_stream is None:
            return by_action
        advantages = by_action - by_action.mean(-2, keepdim=True)
        return self.state_stream(features)[..., None, :] + advantages  # Wang et al. 2016


def make_stream(inputs: int, outputs: int, args: Args) -> nn.Module:
    linear = NoisyLinear if args.noisy else nn.Linear
    hidden, output = linear(inputs, args.hidden_size), linear(args.hidden_size, outputs)
    if args.network != "mlp" and args.preset != "paper":
        orthogonal(output, gain=0)  # random first values would be bootstrapped from for long
    norm = [nn.LayerNorm(args.hidden_size)] if args.norm_head else []
    return nn.Sequential(MixedPrecision(args.precision, hidden, *norm, nn.ReLU()), output)


class NoisyLinear(nn.Linear):
    """A linear layer with learned, factorised Gaussian noise (Fortunato et al. 2018)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        sigma = 0.5 / math.sqrt(inputs)  # σ0 = 0.5
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma))
        self.noise = nn.Buffer(torch.zeros(inputs + outputs), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return super().forward(inputs)
        input_noise, output_noise = self.noise.split([self.in_features, self.out_features])
        weight = self.weight.addcmul(self.weight_sigma, output_noise.outer(input_noise))
        return F.linear(inputs, weight, self.bias.addcmul(self.bias_sigma, output_noise))


def resample_noise(*networks: nn.Module) -> None:
    for layer in (layer for network in networks for layer in network.modules()):
        if isinstance(layer, NoisyLinear):
            sample = torch.randn_like(layer.noise)
            layer.noise.copy_(sample.sign() * sample.abs().sqrt())


def make_optimizers(agent: Agent, args: Args) -> Optimizers:
    sigmas = [x for name, x in agent.named_parameters() if "sigma" in name]
    weights = [x for name, x in agent.named_parameters() if "sigma" not in name]
    groups: Any = [{"params": weights}, {"params": sigmas, "weight_decay": 0.0}]  # σ never decays
    lr, eps, decay = args.learning_rate, args.optimizer_eps, args.weight_decay
    if args.optimizer == "rmsprop":
        return {"optimizer": optim.RMSprop(groups, lr, alpha=0.95, eps=eps, centered=True)}
    return {"optimizer": optim.AdamW(groups, lr, eps=eps, weight_decay=decay, fused=True)}


def anneal(progress: float, args: Args, *optimizers: optim.Optimizer) -> None:
    cosine = (1 + math.cos(math.pi * progress)) / 2
    scale = {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[args.lr_schedule]
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * scale


def check_flags(args: Args) -> None:
    """Refuse a typed flag that would do nothing. Each text goes on from "--flag has no effect"."""
    args.only_if(args.per, "without --per", "per_alpha", "per_beta")
    args.only_if(not args.noisy, "with --noisy", "start_e", "end_e", "exploration_steps")
    args.only_if(args.exploration_steps > args.learning_starts, "within the warm-up", "start_e")
    args.only_if(args.optimizer == "adam", "with RMSprop", "weight_decay")
    is_empty = args.v_min is not None and args.v_max is not None and args.v_min >= args.v_max
    if is_empty or args.n_atoms < 2:
        raise UserError("the grid needs --v-min below --v-max, and --n-atoms of 2 or more")


PRESETS = preset_table(
    preset=                   ("control",    "pixels",     "paper",      "large"),
    total_timesteps=          (400_000,      600_000,      50_000_000,   10_000_000),
    num_envs=                 (16,           16,           1,            64),
    terminal_on_life_loss=    (False,        True,         True,         True),
    network=                  ("mlp",        "tiny",       "nature",     "nature"),
    hidden_size=              (128,          128,          512,          512),
    norm_head=                (False,        True,         False,        True),
    precision=                ("auto",       "auto",       "float32",    "auto"),
    eval_every=               (50_000,       300_000,      250_000,      500_000),
    n_atoms=                  (101,          51,           51,           51),
    v_min=                    (None,         None,         -10.0,        -10.0),
    v_max=                    (None,         None,         10.0,         10.0),
    gamma=                    (0.99,         0.97,         0.99,         0.99),
    target_network_frequency= (96,           320,          10_000,       8000),
    per_alpha=                (0.5,          0.5,          0.6,          0.5),
    end_e=                    (0.05,         0.02,         0.01,         0.01),
    exploration_steps=        (30_000,       25_000,       1_000_000,    250_000),
    eval_epsilon=             (0.0,          1e-3,         1e-3,         1e-3),
    buffer_size=              (100_000,      400_000,      1_000_000,    1_000_000),
    recency=                  (0,            160_000,      0,            0),
    batch_size=               (96,           64,           32,           512),
    learning_starts=          (2000,         5000,         50_000,       20_000),
    train_frequency=          (16,           16,           4,            64),
    optimizer=                ("adam",       "adam",       "adam",       "adam"),
    optimizer_eps=            (1e-5,         1e-8,         3.125e-4,     2e-5),
    learning_rate=            (2e-3,         1e-3,         2.5e-4,       5e-4),
    lr_schedule=              ("cosine",     "linear",     "constant",   "constant"),
    weight_decay=             (0.0,          0.05,         0.0,          0.0),
)  # fmt: skip


def load(path: str | Path) -> Agent:
    """The agent in a checkpoint or a run's folder, ready to act on the CPU."""
    return load_agent(path, Agent, Args)


if __name__ == "__main__":
    main(train, Args, PRESETS)
