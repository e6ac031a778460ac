"""VAC, the vanilla actor-critic: learn the policy itself, with a critic to judge its actions.

vpg.py waits for each episode's return. Here a critic V(s) learns what return to expect, so the
actor can learn after every step: an action that did better than expected is made more likely.

Paper: Barto, Sutton and Anderson 1983, "Neuronlike adaptive elements that can solve difficult
learning control problems". The name and Adam's settings are the Autonomous Learning Library's.

    python algos/vac.py --env-id CartPole-v1

Differs from vpg.py in: Args, Agent, Batch, compute_targets, compute_loss, update, train,
make_optimizers.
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
from common.flags import PRESET, NonNegative, RunArgs, Share, preset_table
from common.run import Run, main
from common.spaces import RewardScaler, Scaler, Spec

import torch
from torch import Tensor, nn, optim
from torch.distributions import Categorical

Optimizers = dict[str, optim.Optimizer]


@dataclass(kw_only=True)
class Args(RunArgs):
    algo, actions = "vac", "discrete"
    # PRESET takes a flag's value from the table at the end. A Share is a float from 0 to 1.
    gamma: Share = 0.99  # γ, the discount
    learning_rate: NonNegative = PRESET  # the critic's, at the start
    actor_learning_rate: NonNegative = PRESET  # the actor's, at the start
    lr_schedule: Literal["constant", "linear", "cosine"] = PRESET  # the last two fall to zero


class Agent(nn.Module):
    def __init__(self, spec: Spec, args: Args) -> None:
        super().__init__()
        self.spec, self.scaler = spec, Scaler(spec)  # which standardises observations
        self.reward_scaler = RewardScaler(args.gamma, centre="values")  # the outputs' units
        torso, size = make_torso(self.scaler, args)
        self.actor = nn.Sequential(torso, nn.Linear(size, spec.num_actions))
        self.critic = nn.Sequential(make_torso(self.scaler, args)[0], nn.Linear(size, 1))

    def policy(self, obs: Tensor) -> Categorical:
        """π(·|s). Validating its arguments would wait for the device."""
        return Categorical(logits=self.actor(self.scaler(obs)), validate_args=False)

    def values(self, obs: Tensor) -> Tensor:
        """V(s), [batch]."""
        return self.reward_scaler.restore(self.critic(self.scaler(obs))[:, 0])

    def act(self, obs: Tensor) -> Tensor:
        """The likeliest actions. An env may number them from other than 0."""
        return self.policy(obs).mode + self.spec.first_action


class Batch(NamedTuple):
    obs: Tensor  # s, [envs, ...]
    actions: Tensor  # a, [envs]
    rewards: Tensor  # r
    terminal: Tensor  # nothing follows s'. At a time limit this is false: s' still has its value
    next_obs: Tensor  # s'


@torch.no_grad()  # V(s) moves toward the target, and never the target toward it
def compute_targets(agent: Agent, batch: Batch, args: Args) -> Tensor:
    """r + γ V(s'), [envs]."""
    return batch.rewards + args.gamma * agent.values(batch.next_obs) * ~batch.terminal


def compute_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """δ² trains the critic, and -δ log π(a|s) the actor, for which δ is just a number.

    ∇π = π ∇ log π, so over actions sampled from π, δ ∇ log π averages to the gradient of E[δ].
    """
    errors = agent.reward_scaler(compute_targets(agent, batch, args) - agent.values(batch.obs))  # δ
    actor_loss = -(errors.detach() * agent.policy(batch.obs).log_prob(batch.actions)).mean()
    return errors.square().mean() + actor_loss, {"losses/policy_loss": actor_loss.detach()}


def update(agent: Agent, optimizers: Optimizers, batch: Batch, args: Args) -> dict[str, Tensor]:
    """One gradient step. Returns metrics."""
    loss, metrics = compute_loss(agent, batch, args)
    loss.backward()
    average_gradients(agent)  # over torchrun's processes, if there are several
    for optimizer in optimizers.values():
        optimizer.step()
        optimizer.zero_grad()
    return {"losses/loss": loss.detach(), **metrics}


def train(args: Args) -> dict[str, Any]:
    with Run(args, PRESETS, actions=args.actions) as run:
        args, envs = run.args, run.envs  # the flags with the preset filled in, and --num-envs envs
        agent = Agent(envs.spec, args).to(run.device)
        optimizers = make_optimizers(agent, args)
        obs = run.start(agent=agent, **optimizers)  # names what to save, and resets the envs
        learn = run.compile_update(update)  # which is `update` itself, without --compile

        while run.running():  # which also evaluates and saves, when they are due
            agent.scaler.update(obs)
            actions = agent.policy(obs).sample()
            step = envs.step(actions + envs.spec.first_action)
            agent.reward_scaler.update(step.reward, step.terminal)
            rewards = torch.as_tensor(step.reward, device=run.device)
            terminal = torch.as_tensor(step.terminal, device=run.device)
            batch = Batch(obs, actions, rewards, terminal, step.next_obs)
            anneal(run.progress, args, *optimizers.values())
            run.log(learn(agent, optimizers, envs.without_resets(batch), args))
            run.record(step)  # counts the steps, and logs the episodes that ended
            obs = step.obs  # s', or a new episode's first observation where one has ended
        return run.finish()


# ---- The parts ----


def make_torso(scaler: Scaler, args: Args) -> tuple[nn.Module, int]:
    """Scaled observations to features, and how many. Images go through convolutions first."""
    layers, size, hidden = MixedPrecision(args.precision), scaler.shape[0], args.hidden_size
    if args.network == "mlp":
        layers.extend([nn.Linear(size, hidden), nn.ReLU()])
        return layers.extend([nn.Linear(hidden, hidden), nn.ReLU()]), hidden
    first, rest = (32, 64) if args.network == "nature" else (16, 32)
    plan = [(first, 8, 4, 0), (rest, 4, 2, 0), (rest, 3, 1, 0)]
    if min(scaler.shape[1:]) < 36:  # too small for those strides
        plan = [(first, 3, 1, 1), (rest, 3, 2, 1), (rest, 3, 1, 1)]
    for filters, kernel, stride, padding in plan:
        layers.extend([nn.Conv2d(size, filters, kernel, stride, padding), nn.ReLU()])
        size = filters
    size = layers.append(nn.Flatten())(torch.zeros(1, *scaler.shape)).numel()
    return layers.extend([nn.Linear(size, hidden), nn.ReLU()]), hidden


def make_optimizers(agent: Agent, args: Args) -> Optimizers:
    actor, critic = agent.actor.parameters(), agent.critic.parameters()
    return {
        "actor_optimizer": optim.Adam(actor, args.actor_learning_rate, eps=1.5e-4, fused=True),
        "optimizer": optim.Adam(critic, args.learning_rate, eps=1.5e-4, fused=True),
    }


def anneal(progress: float, args: Args, *optimizers: optim.Optimizer) -> None:
    cosine = (1 + math.cos(math.pi * progress)) / 2
    scale = {"constant": 1.0, "linear": 1 - progress, "cosine": cosine}[args.lr_schedule]
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * scale


PRESETS = preset_table(
    preset=                ("control",  "pixels",   "paper",    "paper/control"),
    total_timesteps=       (300_000,    5_000_000,  10_000_000, 500_000),
    num_envs=              (32,         64,         16,         16),
    network=               ("mlp",      "small",    "nature",   "mlp"),
    hidden_size=           (64,         256,        512,        64),
    precision=             ("auto",     "auto",     "float32",  "float32"),
    eval_every=            (100_000,    500_000,    500_000,    100_000),
    learning_rate=         (3e-3,       5e-4,       5e-4,       5e-4),
    actor_learning_rate=   (3e-4,       2e-4,       1e-4,       1e-4),
    lr_schedule=           ("linear",   "linear",   "constant", "constant"),
)  # fmt: skip


def load(path: str | Path) -> Agent:
    """The agent in a checkpoint or a run's folder, ready to act on the CPU."""
    return load_agent(path, Agent, Args)


if __name__ == "__main__":
    main(train, Args, PRESETS)
