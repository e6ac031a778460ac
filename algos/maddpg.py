"""MADDPG: each agent acts on what it sees, and learns from a critic that sees the whole team.

With ddpg.py in each agent, the others are a part of the env that keeps changing. Here an agent's
critic is given every agent's observation and action, so the env that it sees holds still. Only the
actors are needed to play. A transition's priority is the critics' mean absolute TD error.

Paper: Lowe et al. 2017, "Multi-agent actor-critic for mixed cooperative-competitive environments".

    python algos/maddpg.py --env-id mpe2.simple_spread_v4:parallel_env
    python algos/maddpg.py --env-id unity:Tennis.x86_64

A discrete action is one-hot, and Gumbel-softmax lets the critic's gradient through it.
Differs from ddpg.py in: Args.weight_decay, Args.max_grad_norm, Args.env_id, Agent.policy,
Agent.values, Agent.to_env, critic_loss, actor_loss, explore, train, Network.
"""

import copy
import math
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

sys.path.append(str(Path(__file__).resolve().parents[1]))  # where a checkout has common/

from common.checkpoints import load_agent
from common.distributed import average_gradients
from common.envs import Step
from common.flags import PRESET, BatchSize, Count, Few, Interval
from common.flags import NonNegative, Positive, Resumable, RunArgs, Share, Whole, preset_table
from common.replay import Batch, Replay, Steps
from common.run import Run, main
from common.spaces import RewardScaler, Scaler, Spec

import numpy as np
import torch
from torch import Tensor, nn, optim
from torch.nn import functional as F

Optimizers = dict[str, optim.Optimizer]


@dataclass(kw_only=True)
class Args(RunArgs):
    algo, actions, env_extras = "maddpg", "finite", ("team",)
    independent: bool = False  # give each critic only its own agent's observation and action
    gamma: Share = PRESET  # γ, the discount
    tau: Share = PRESET  # how far the target networks move each time
    per: bool = False  # prioritized replay: sample transitions with large errors more often
    per_alpha: Share = 0.5  # α: 0 samples uniformly, 1 in proportion to priority
    per_beta: Share = 0.4  # β at the start, rising to 1: how fully the bias of α is undone
    n_step: Few = PRESET  # rewards to sum before bootstrapping
    noise: Literal["gaussian", "ou"] = PRESET  # independent each step, or Ornstein-Uhlenbeck
    exploration_noise: NonNegative = PRESET  # σ at step 0, as if each action ran from -1 to 1
    end_noise: NonNegative = PRESET  # σ from --exploration-steps on
    exploration_steps: Count = PRESET  # steps over which σ moves
    buffer_size: Count = PRESET  # transitions that each process's replay holds
    buffer_device: Resumable[Literal["auto", "cpu"]] = "auto"  # auto keeps the replay on --device
    batch_size: BatchSize = PRESET  # transitions that each process samples for an update
    learning_starts: Whole = PRESET  # steps of random play before the first update
    train_frequency: Interval = PRESET  # steps between updates; 0.5 is two updates a step
    learning_rate: NonNegative = PRESET  # the critic's, at the start
    actor_learning_rate: NonNegative = PRESET  # the actor's, at the start
    lr_schedule: Literal["constant", "linear", "cosine"] = PRESET  # the last two fall to zero
    weight_decay: NonNegative = 0.0  # the L2 penalty on the critic's weights
    max_grad_norm: Positive | None = PRESET  # clip each network's gradient to this norm
    env_id: str = "Pendulum-v1"  # my_module:NAME for a PettingZoo env; any other is a team of one


class Agent(nn.Module):
    def __init__(self, spec: Spec, args: Args) -> None:
        super().__init__()
        self.spec, self.scaler = spec, Scaler(spec)
        self.reward_scaler = RewardScaler(centre="rewards")  # the critics' units
        self.independent, self.shared = args.independent, int(spec.time_feature)
        team = spec.extras.get("team") or ((spec.obs_shape[0] - self.shared, spec.num_actions),)
        self.obs_sizes, self.action_sizes = zip(*team, strict=True)
        self.choices = list(
            spec.branches or [spec.num_actions]
        )  # in each part of a discrete action
        self.actor, self.critic = nn.ModuleList(), nn.ModuleList()
        for seen, moves in team:
            own, whole = seen + self.shared + moves, spec.obs_shape[0] + spec.num_actions
            self.actor.append(Network(seen + self.shared, moves, args))
            self.critic.append(Network(own if args.independent else whole, 1, args))
        self.low = nn.Buffer(torch.tensor(spec.action_low or [spec.first_action]))
        self.high = nn.Buffer(torch.tensor(spec.action_high))

    def views(self, inputs: Tensor) -> list[Tensor]:
        """Each agent's own observation o_i, followed by any time feature."""
        own = inputs[:, : sum(self.obs_sizes)].split(list(self.obs_sizes), dim=1)
        return [torch.cat([x, inputs[:, -1:]], dim=1) if self.shared else x for x in own]

    def outputs(self, obs: Tensor) -> Tensor:
        views = self.views(self.scaler(obs))
        return torch.cat([actor(view) for actor, view in zip(self.actor, views, strict=True)], 1)

    def policy(self, obs: Tensor) -> Tensor:
        """μ_1(o_1), μ_2(o_2) and so on, side by side: [batch, actions]."""
        outputs = self.outputs(obs)
        return likeliest(outputs, self.choices) if self.spec.discrete else outputs.tanh()

    def values(self, obs: Tensor, own_actions: Tensor, other_actions: Tensor) -> Tensor:
        """Each Q_i, [batch, agents], with agent i's action from `own_actions`."""
        inputs, values = self.scaler(obs), []
        own, others = (x.split(list(self.action_sizes), 1) for x in (own_actions, other_actions))
        for i, (critic, view) in enumerate(zip(self.critic, self.views(inputs), strict=True)):
            whole = (inputs, *others[:i], own[i], *others[i + 1 :])
            values.append(critic(view, own[i]) if self.independent else critic(*whole))
        return torch.cat(values, dim=1)

    def to_env(self, actions: Tensor) -> Tensor:
        """From one-hot parts to the env's choices, or from -1 to 1 to its bounds."""
        if self.spec.discrete:
            indices = [part.argmax(1) for part in actions.split(self.choices, dim=1)]
            actions = torch.stack(indices, dim=1) + self.low.long()
        else:
            actions = self.low.lerp(self.high, (actions + 1) / 2)
        return actions.reshape(-1, *self.spec.action_shape)

    def act(self, obs: Tensor) -> Tensor:
        """The policy's actions, within the env's bounds."""
        return self.to_env(self.policy(obs))


def likeliest(logits: Tensor, choices: list[int]) -> Tensor:
    """A one-hot action for each part, side by side: [batch, actions]."""
    parts = logits.split(choices, dim=1)
    return torch.cat([F.one_hot(x.argmax(1), x.shape[1]) for x in parts], dim=1).float()


def gumbel_softmax(logits: Tensor, choices: list[int]) -> Tensor:
    """One-hot samples of each part's softmax, with a soft sample's gradient (Jang et al. 2017)."""
    return torch.cat([F.gumbel_softmax(x, hard=True) for x in logits.split(choices, dim=1)], dim=1)


def own_returns(batch: Batch, steps: Steps, gamma: float, offset: Tensor) -> Batch:
    """Each agent's n-step reward and discount, [batch, agents], in place of the team's mean."""
    rewards, alive = steps.extras["team_outcomes"].unbind(2)  # [n, batch, agents]
    rewards = rewards - offset  # as the replay does to the team's mean
    returns, discounts = rewards[-1], gamma * alive[-1]
    for t in reversed(range(len(rewards) - 1)):
        runs_on, discount = steps.runs_on[t, :, None] > 0, gamma * alive[t]
        returns = rewards[t] + discount * returns * runs_on
        discounts = torch.where(runs_on, discount * discounts, discount)
    return batch._replace(rewards=returns, discounts=discounts)


def critic_loss(agent: Agent, target: Agent, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each agent's (r_i + γ Q_i'(s', μ_1'(o_1'), μ_2'(o_2'), ...) - Q_i(s, a))², and priorities."""
    rewards, discounts = (x.reshape(len(x), -1) for x in (batch.rewards, batch.discounts))
    with torch.no_grad():
        next_actions = target.policy(batch.next_obs)
        next_values = target.values(batch.next_obs, next_actions, next_actions)
        targets = agent.reward_scaler(rewards) + discounts * next_values
    errors = targets - agent.values(batch.obs, batch.actions, batch.actions)  # [batch, agents]
    return (batch.weights * errors.square().sum(1)).mean(), errors.detach().abs().mean(1)


def actor_loss(agent: Agent, batch: Batch) -> Tensor:
    """Each agent's -Q_i(s, a), with its own action from μ_i and the others' from the replay."""
    outputs = agent.outputs(batch.obs)  # [batch, actions]
    actions = gumbel_softmax(outputs, agent.choices) if agent.spec.discrete else outputs.tanh()
    losses = -agent.values(batch.obs, actions, batch.actions).sum(1)
    return (batch.weights * (losses + saturation(outputs))).mean()


def update(
    agent: Agent, target: Agent, optimizers: Optimizers, batch: Batch, args: Args
) -> tuple[Tensor, dict[str, Tensor]]:
    """A step for the critic, then one for the actor. Returns new priorities, and metrics."""
    loss, priorities = critic_loss(agent, target, batch)
    descend(loss, agent.critic, optimizers["optimizer"], args)
    policy_loss = actor_loss(agent, batch)
    descend(policy_loss, agent.actor, optimizers["actor_optimizer"], args)
    return priorities, {"losses/loss": loss.detach(), "losses/actor_loss": policy_loss.detach()}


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


def sigma_at(steps_done: int, args: Args) -> float:
    start, end = args.exploration_noise, args.end_noise
    return start + (end - start) * min(1.0, steps_done / args.exploration_steps)


def next_noise(noise: Tensor, args: Args) -> Tensor:
    """Unit Gaussian noise. Ornstein-Uhlenbeck's adds 0.85 of the last, so is 1.9 times as wide."""
    return (0.85 if args.noise == "ou" else 0.0) * noise + torch.randn_like(noise)


@torch.no_grad()
def explore(agent: Agent, obs: Tensor, noise: Tensor, steps_done: int, args: Args) -> Tensor:
    if agent.spec.discrete:  # equal logits in the warm-up
        logits = agent.outputs(obs) * (steps_done >= args.learning_starts)
        return gumbel_softmax(logits, agent.choices)
    if steps_done < args.learning_starts:
        return torch.rand_like(noise) * 2 - 1
    return (agent.policy(obs) + sigma_at(steps_done, args) * noise).clamp(-1, 1)


def train(args: Args) -> dict[str, Any]:
    with Run(args, PRESETS, actions=args.actions, check=check_flags) as run:
        args, envs = run.args, run.envs
        noises = "noise", "exploration_noise", "end_noise", "exploration_steps"
        args.only_if(not envs.spec.discrete, "on discrete actions, which are sampled", *noises)
        agent = Agent(envs.spec, args).to(run.device)
        target = copy.deepcopy(agent).requires_grad_(False)
        target.scaler, target.reward_scaler = agent.scaler, agent.reward_scaler
        optimizers = make_optimizers(agent, args)
        team = envs.spec.extras.get("team", ())
        extras = {"team_outcomes": (2, len(team))} if team else {}  # the rewards, and who is alive
        as_floats = replace(envs.spec, discrete=False)  # it keeps a discrete action one-hot
        offset = agent.reward_scaler.offset
        replay = Replay.from_flags(envs, args, spec=as_floats, extras=extras, offset=offset)
        obs = run.start(agent=agent, target=target, replay=replay, **optimizers)
        noise = torch.zeros(args.num_envs, envs.spec.num_actions, device=run.device)

        @run.compile_update  # which does nothing without --compile
        def learn(beta: float) -> dict[str, Tensor]:
            batch = replay.sample(args.batch_size, beta=beta)
            if team:
                batch = own_returns(batch, replay.steps_from(batch.indices), args.gamma, offset)
            priorities, metrics = update(agent, target, optimizers, batch, args)
            replay.update_priorities(batch.indices, priorities)
            move_target(target, agent, args.tau)
            return metrics

        while run.running():
            noise = next_noise(noise, args)
            run.log({} if envs.spec.discrete else {"charts/noise": sigma_at(run.step, args)})
            actions = explore(agent, obs, noise, run.step, args)
            envs.send(agent.to_env(actions))  # half of `envs.step`: they run as we learn

            agent.scaler.update(obs)
            if run.step >= args.learning_starts and replay.ready:
                anneal(run.progress, args, *optimizers.values())
                beta = args.per_beta + (1 - args.per_beta) * run.progress
                for _ in range(run.due(args.train_frequency)):  # with many envs, maybe several
                    run.log(learn(beta))

            step = envs.recv()
            replay.add(obs, actions, step, **{name: team_outcomes(step) for name in extras})
            # To the scaler, each agent is an env, whose episode also ends if that agent dies.
            rewards, alive = team_outcomes(step).transpose(1, 2, 0) if team else (step.reward, 1)
            agent.reward_scaler.update(rewards.ravel(), (step.done | (alive == 0)).ravel())
            run.record(step)
            obs = step.obs
            noise[step.done.nonzero()[0]] = 0  # a new episode inherits no drift
        return run.finish()


# ---- The parts ----


def saturation(outputs: Tensor) -> Tensor:
    """A penalty, [batch], on outputs so far out on tanh's flat ends that no gradient gets back."""
    return F.softshrink(outputs, 2.5).square().sum(1)  # zero until tanh is 0.99


def team_outcomes(step: Step) -> np.ndarray:
    """[envs, 2, agents]"""
    return np.array([[info["rewards"], ~info["terminals"]] for info in step.info], np.float32)


class Network(nn.Module):
    """An actor or a critic: two hidden layers."""

    def __init__(self, inputs: int, outputs: int, args: Args) -> None:
        super().__init__()
        width = int(args.hidden_size)  # int refuses a PRESET
        self.hidden = nn.Sequential(*normed_layer(inputs, width), *normed_layer(width, width))
        self.output = nn.Linear(width, outputs)
        for weight in self.output.parameters():
            nn.init.uniform_(weight, -3e-3, 3e-3)  # so that tanh starts far from its flat ends

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.output(self.hidden(torch.cat(inputs, dim=1)))


def normed_layer(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU()]


def make_optimizers(agent: Agent, args: Args) -> Optimizers:
    actor, critic, decay = agent.actor.parameters(), agent.critic.parameters(), args.weight_decay
    return {
        "actor_optimizer": optim.Adam(actor, args.actor_learning_rate, fused=True),
        "optimizer": optim.Adam(critic, args.learning_rate, weight_decay=decay, fused=True),
    }


def anneal(progress: float, args: Args, *optimizers: optim.Optimizer) -> None:
    cosine = (1 + math.cos(math.pi * progress)) / 2
    scale = {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[args.lr_schedule]
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * scale


def check_flags(args: Args) -> None:
    args.only_if(args.per, "without --per", "per_alpha", "per_beta")
    moves = args.exploration_steps > args.learning_starts
    args.only_if(moves, "within the warm-up", "exploration_noise")


PRESETS = preset_table(
    preset=              ("control",    "continuous", "paper"),
    total_timesteps=     (100_000,      100_000,      1_500_000),
    num_envs=            (16,           16,           1),
    network=             ("mlp",        "mlp",        "mlp"),
    hidden_size=         (64,           64,           64),
    precision=           ("auto",       "auto",       "float32"),
    eval_every=          (50_000,       50_000,       100_000),
    gamma=               (0.95,         0.95,         0.95),
    tau=                 (0.02,         0.02,         0.01),
    n_step=              (3,            3,            1),
    noise=               ("gaussian",   "gaussian",   "gaussian"),
    exploration_noise=   (0.5,          0.5,          0.2),
    end_noise=           (0.1,          0.1,          0.2),
    exploration_steps=   (75_000,       75_000,       1),
    buffer_size=         (500_000,      500_000,      1_000_000),
    batch_size=          (256,          256,          1024),
    learning_starts=     (5000,         5000,         25_600),
    train_frequency=     (16,           16,           100),
    learning_rate=       (3e-3,         3e-3,         1e-2),
    actor_learning_rate= (1e-3,         1e-3,         1e-2),
    lr_schedule=         ("linear",     "linear",     "constant"),
    max_grad_norm=       (None,         None,         0.5),
)  # fmt: skip


def load(path: str | Path) -> Agent:
    """The agent in a checkpoint or a run's folder, ready to act on the CPU."""
    return load_agent(path, Agent, Args)


if __name__ == "__main__":
    main(train, Args, PRESETS)
