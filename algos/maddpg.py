"""MADDPG: each agent acts on what it sees, and learns from a critic that sees the whole team.

With ddpg.py in each agent, the others are a part of the env that keeps changing. Here an agent's
critic is given every agent's observation and action, so what it must predict holds still. Only the
actors are needed to play. A step's priority is the critics' mean absolute TD error.

Paper: Lowe et al. 2017, "Multi-agent actor-critic for mixed cooperative-competitive environments".

    python algos/maddpg.py --env-id mpe2.simple_speaker_listener_v4:parallel_env \\
        --env-kwargs '{"continuous_actions": true}'
    python algos/maddpg.py --env-id unity:Tennis.x86_64

The defaults are tuned to learn in minutes: many envs, smaller batches, n-step returns and falling
rates. --preset paper has the settings of the authors' code. Every preset has standardised inputs,
LayerNorm and added noise, where that code draws from a softmax.

Below: the flags, the algorithm (from Agent to train), its parts, and the presets.
Differs from ddpg.py in: Args.env_id, Agent.policy, Agent.values, critic_loss, actor_loss, train,
Network.
"""

import copy
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
if not any(Path(folder, "common/replay.py").exists() for folder in sys.path):
    print("Put plainrl's common/ beside this copy, or make one with tools/fork.py", file=sys.stderr)
    sys.exit(2)

from common.checkpoints import load_agent
from common.distributed import average_gradients, mean_over_processes
from common.flags import PRESET, Count, NonNegative, Positive, RunArgs, Share, Whole, preset_table
from common.replay import Batch, Replay
from common.run import Run, main
from common.spaces import Spec

import torch
from torch import Tensor, nn, optim
from torch.nn import functional as F

Optimizers = dict[str, optim.Optimizer]


@dataclass(kw_only=True)
class Args(RunArgs):
    algo = "maddpg"
    independent: bool = False  # give each critic only its own agent's observation and action
    gamma: Share = PRESET  # γ, the discount
    tau: Share = PRESET  # how far the target networks move each time
    # Extensions
    per: bool = False  # prioritized replay: draw steps with large errors more often
    per_alpha: Share = 0.5  # α: 0 draws evenly, 1 in proportion to priority
    per_beta: Share = 0.4  # β at the start, rising to 1: how fully the bias of α is undone
    n_step: Count = PRESET  # rewards to sum before bootstrapping
    # Exploration
    noise: Literal["gaussian", "ou"] = PRESET  # independent each step, or Ornstein-Uhlenbeck
    exploration_noise: NonNegative = PRESET  # σ at step 0, in halves of each action's range
    end_noise: NonNegative = PRESET  # σ from --exploration-steps on
    exploration_steps: Count = PRESET  # steps over which σ moves
    # Replay
    buffer_size: Count = PRESET  # steps that each process's replay holds
    buffer_device: Literal["auto", "cpu"] = "auto"  # auto keeps the replay on --device
    batch_size: Count = PRESET  # steps in each process's share of an update
    learning_starts: Whole = PRESET  # steps of random play before the first update
    train_frequency: Positive = PRESET  # steps between updates; 0.5 is two updates a step
    # Optimiser
    learning_rate: NonNegative = PRESET  # the critic's, at the start
    actor_learning_rate: NonNegative = PRESET  # the actor's, at the start
    lr_schedule: Literal["constant", "linear", "cosine"] = PRESET  # the last two fall to zero
    weight_decay: NonNegative = PRESET  # the L2 penalty on the critic's weights
    max_grad_norm: Positive | None = None  # clip each network's gradient to this length
    # Env
    env_id: str = "Pendulum-v1"  # my_module:NAME for a PettingZoo env; any other is a team of one

    def check(self) -> None:
        super().check()
        self.only_if(self.per, "without --per", "per_alpha", "per_beta")
        moves = self.exploration_steps > self.learning_starts
        self.only_if(moves, "when --exploration-steps ends within the warm-up", "exploration_noise")


class Agent(nn.Module):
    """Inside, every action runs from -1 to 1. Only `to_env` knows the env's bounds."""

    def __init__(self, spec: Spec, args: Args) -> None:
        super().__init__()
        self.num_actions, self.action_shape = spec.num_actions, spec.action_shape
        self.independent, self.shared = args.independent, int(spec.time_feature)
        team = spec.team or ((spec.obs_shape[0] - self.shared, spec.num_actions),)
        self.obs_sizes, self.action_sizes = zip(*team, strict=True)
        self.obs_moments = Moments(spec.obs_shape)
        self.actor, self.critic = nn.ModuleList(), nn.ModuleList()
        for seen, moves in team:
            own, whole = seen + self.shared + moves, spec.obs_shape[0] + spec.num_actions
            self.actor.append(Network(seen + self.shared, moves, args))
            self.critic.append(Network(own if args.independent else whole, 1, args))
        self.low = nn.Buffer(torch.tensor(spec.action_low))
        self.high = nn.Buffer(torch.tensor(spec.action_high))

    def views(self, inputs: Tensor) -> list[Tensor]:
        """Each agent's own observation o_i, followed by any time feature."""
        own = inputs[:, : sum(self.obs_sizes)].split(list(self.obs_sizes), dim=1)
        return [torch.cat([x, inputs[:, -1:]], dim=1) if self.shared else x for x in own]

    def outputs(self, obs: Tensor) -> Tensor:
        views = self.views(self.obs_moments.standardise(obs))
        return torch.cat([actor(view) for actor, view in zip(self.actor, views, strict=True)], 1)

    def policy(self, obs: Tensor) -> Tensor:
        """μ_1(o_1), μ_2(o_2) and so on, side by side: [batch, actions]."""
        return self.outputs(obs).tanh()

    def values(self, obs: Tensor, own_actions: Tensor, other_actions: Tensor) -> Tensor:
        """Each Q_i, [batch, agents], with agent i's action from `own_actions`."""
        inputs, values = self.obs_moments.standardise(obs), []
        own, others = (x.split(list(self.action_sizes), 1) for x in (own_actions, other_actions))
        for i, (critic, view) in enumerate(zip(self.critic, self.views(inputs), strict=True)):
            whole = (inputs, *others[:i], own[i], *others[i + 1 :])
            values.append(critic(view, own[i]) if self.independent else critic(*whole))
        return torch.cat(values, dim=1)

    def to_env(self, actions: Tensor) -> Tensor:
        return self.low.lerp(self.high, (actions + 1) / 2).reshape(-1, *self.action_shape)

    def act(self, obs: Tensor) -> Tensor:
        """The policy's actions, within the env's bounds."""
        return self.to_env(self.policy(obs))

    forward = act  # what torch.export traces


def critic_loss(agent: Agent, target: Agent, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each agent's (r_i + γ Q_i'(s', μ_1'(o_1'), μ_2'(o_2'), ...) - Q_i(s, a))², and priorities."""
    rewards, discounts = (x.reshape(len(x), -1) for x in (batch.rewards, batch.discounts))
    with torch.no_grad():
        next_actions = target.policy(batch.next_obs)
        targets = rewards + discounts * target.values(batch.next_obs, next_actions, next_actions)
    errors = targets - agent.values(batch.obs, batch.actions, batch.actions)  # [batch, agents]
    return (batch.weights * errors.square().sum(1)).mean(), errors.detach().abs().mean(1)


def actor_loss(agent: Agent, batch: Batch) -> Tensor:
    """Each agent's -Q_i(s, a), with its own action from μ_i and the others' from the replay.

    An output far out on tanh's flat ends would get no gradient again, so it is pulled back.
    """
    outputs = agent.outputs(batch.obs)  # [batch, actions]
    overshoot = F.softshrink(outputs, 2.5).square().sum(1)  # tanh(2.5) is 0.99
    values = agent.values(batch.obs, outputs.tanh(), batch.actions)
    return (batch.weights * (overshoot - values.sum(1))).mean()


def update(
    agent: Agent,
    target: Agent,
    optimizers: Optimizers,
    batch: Batch,
    args: Args,
    critic_fn: Callable[..., tuple[Tensor, Tensor]] = critic_loss,
    actor_fn: Callable[..., Tensor] = actor_loss,
) -> tuple[Tensor, dict[str, Tensor]]:
    """A step for the critic, then one for the actor. Returns new priorities, and metrics."""
    loss, priorities = critic_fn(agent, target, batch)
    descend(loss, agent.critic, optimizers["optimizer"], args)
    policy_loss = actor_fn(agent, batch)
    descend(policy_loss, agent.actor, optimizers["actor_optimizer"], args)
    return priorities, {"losses/loss": loss.detach(), "losses/actor_loss": policy_loss.detach()}


def descend(loss: Tensor, network: nn.Module, optimizer: optim.Optimizer, args: Args) -> None:
    """One gradient step for `network` alone."""
    weights = optimizer.param_groups[0]["params"]
    loss.backward(inputs=weights)
    average_gradients(network)
    if args.max_grad_norm:
        nn.utils.clip_grad_norm_(weights, args.max_grad_norm)
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def move_target(target: nn.Module, agent: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), agent.parameters(), strict=True):
        old.lerp_(new, tau)


def sigma_at(step: int, args: Args) -> float:
    start, end = args.exploration_noise, args.end_noise
    return start + (end - start) * min(1.0, step / args.exploration_steps)


def next_noise(noise: Tensor, args: Args) -> Tensor:
    """Noise with σ = 1, [envs, actions]. Ornstein-Uhlenbeck's keeps 1 - θ of the last, θ = 0.15."""
    return (0.85 if args.noise == "ou" else 0.0) * noise + torch.randn_like(noise)


@torch.no_grad()
def explore(agent: Agent, obs: Tensor, noise: Tensor, step: int, args: Args) -> Tensor:
    if step < args.learning_starts:
        return torch.rand_like(noise) * 2 - 1
    return (agent.policy(obs) + sigma_at(step, args) * noise).clamp(-1, 1)


def train(args: Args) -> dict[str, Any]:
    with Run(args, PRESETS, actions="team") as run:
        args, envs = run.args, run.envs
        agent = Agent(envs.spec, args).to(run.device)
        target = copy.deepcopy(agent).requires_grad_(False)
        target.obs_moments = agent.obs_moments
        optimizers = make_optimizers(agent, args)
        replay = Replay.from_flags(envs, args, by_agent=True)
        obs = run.start(agent=agent, target=target, replay=replay, **optimizers)
        noise = torch.zeros(args.num_envs, agent.num_actions, device=run.device)

        @run.compile_update  # with --compile, all of this becomes one graph
        def learn(beta: float) -> dict[str, Tensor]:
            batch = replay.sample(args.batch_size, beta=beta)
            priorities, metrics = update(agent, target, optimizers, batch, args)
            replay.update_priorities(batch.indices, priorities)
            move_target(target, agent, args.tau)
            return metrics

        while run.running():
            noise = next_noise(noise, args)
            run.log({"charts/noise": sigma_at(run.step, args)})
            actions = explore(agent, obs, noise, run.step, args)
            envs.send(agent.to_env(actions))

            agent.obs_moments.update(obs)
            if run.step >= args.learning_starts and replay.ready:
                anneal(optimizers, run.progress, args)
                beta = args.per_beta + (1 - args.per_beta) * run.progress
                for _ in range(run.due(args.train_frequency)):
                    run.log(learn(beta))

            step = envs.recv()
            replay.add(obs, actions, step)
            run.record(step)
            obs = step.obs
            noise[step.done.nonzero()[0]] = 0  # a new episode inherits no drift

        return run.finish()


# ---- The parts ----


class Network(nn.Module):
    """An actor or a critic: two hidden layers."""

    def __init__(self, inputs: int, outputs: int, args: Args) -> None:
        super().__init__()
        self.hidden, width = nn.Sequential(), args.hidden_size
        for size in (inputs, width):
            self.hidden.extend([nn.Linear(size, width), nn.LayerNorm(width), nn.ReLU()])
        self.output = nn.Linear(width, outputs)
        for weight in self.output.parameters():
            nn.init.uniform_(weight, -3e-3, 3e-3)  # so that tanh starts far from its flat ends

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.output(self.hidden(torch.cat(inputs, dim=1)))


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
    fused = agent.low.device.type in ("cpu", "cuda", "mps")  # one kernel for all the weights
    actor, critic, decay = agent.actor.parameters(), agent.critic.parameters(), args.weight_decay
    return {
        "actor_optimizer": optim.Adam(actor, args.actor_learning_rate, fused=fused),
        "optimizer": optim.Adam(critic, args.learning_rate, weight_decay=decay, fused=fused),
    }


def anneal(optimizers: Optimizers, progress: float, args: Args) -> None:
    cosine = (1 + math.cos(math.pi * progress)) / 2
    scale = {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[args.lr_schedule]
    for optimizer in optimizers.values():
        optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * scale


PRESETS = preset_table(
    preset=              ("continuous", "paper"),
    total_timesteps=     (100_000,      1_500_000),
    num_envs=            (16,           1),
    network=             ("mlp",        "mlp"),
    hidden_size=         (64,           64),
    precision=           ("auto",       "float32"),
    eval_every=          (50_000,       100_000),
    gamma=               (0.95,         0.95),
    tau=                 (0.02,         0.01),
    n_step=              (3,            1),
    noise=               ("gaussian",   "gaussian"),
    exploration_noise=   (0.5,          0.2),
    end_noise=           (0.1,          0.2),
    exploration_steps=   (75_000,       1),
    buffer_size=         (500_000,      1_000_000),
    batch_size=          (256,          1024),
    learning_starts=     (5000,         25_600),
    train_frequency=     (16,           100),
    learning_rate=       (3e-3,         1e-2),
    actor_learning_rate= (1e-3,         1e-2),
    lr_schedule=         ("linear",     "constant"),
    weight_decay=        (0.0,          0.0),
)  # fmt: skip


def load(path: str | Path) -> Agent:
    """The agent in a checkpoint or a run's folder, ready to act on the CPU."""
    return load_agent(path, Agent, Args)


if __name__ == "__main__":
    main(train, Args, PRESETS)
