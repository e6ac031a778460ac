"""The work that the benchmark gives to every library, and plainrl's flags for it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Case:
    algo: str
    env: str
    peers: tuple[str, ...]
    envs: int = 16
    hidden: int = 512  # the Nature network's last layer, or each layer of an MLP
    batch: int = 32  # for ppo, a minibatch
    steps_per_update: int = 4  # with a replay
    rollout: int = 0  # steps of each env, for ppo and a2c
    epochs: int = 1
    quantiles: int = 0
    n_step: int = 1

    @property
    def atari(self) -> bool:
        return self.env == "Pong"

    @property
    def continuous(self) -> bool:
        return self.env == "Pendulum-v1"

    @property
    def layers(self) -> list[int]:
        return [self.hidden, self.hidden * 3 // 4 if self.algo == "ddpg" else self.hidden]


class Race(NamedTuple):
    """A score for each library to reach with its own defaults."""

    algos: tuple[str, ...]
    env: str
    goal: float
    every: int  # steps between evaluations
    limit: int  # steps after which a side gives up


BUFFER, WARM_UP, TARGET_EVERY, EPSILON = 20_000, 320, 2000, 0.05  # all but the last in steps
BOTH, ALL = ("sb3", "tianshou"), ("sb3", "sbx", "tianshou")  # SBX only on vectors
CASES = {
    "dqn": Case("dqn", "Pong", BOTH),
    "c51": Case("c51", "Pong", ("tianshou",)),
    "qr_dqn": Case("qr_dqn", "Pong", BOTH, quantiles=200),
    "iqn": Case("iqn", "Pong", ("tianshou",), quantiles=32),
    "fqf": Case("fqf", "Pong", ("tianshou",), quantiles=32),
    "ppo": Case("ppo", "Pong", BOTH, envs=8, rollout=128, batch=256, epochs=4),
    "a2c": Case("a2c", "Pong", BOTH, rollout=5, batch=80),
    "dqn-cartpole": Case("dqn", "CartPole-v1", ALL, hidden=128, batch=64),
    "ppo-cartpole": Case(
        "ppo", "CartPole-v1", ALL, envs=4, hidden=64, rollout=128, batch=128, epochs=4
    ),
    "ddpg-pendulum": Case("ddpg", "Pendulum-v1", ALL, hidden=128, batch=128, steps_per_update=8),
    "td3-pendulum": Case("td3", "Pendulum-v1", ALL, hidden=128, batch=128, steps_per_update=8),
    "sac-pendulum": Case("sac", "Pendulum-v1", ALL, hidden=128, batch=128, steps_per_update=8),
}
# The settings of Tianshou's own FQF example, which its published Pong curve comes from.
TIANSHOU_EXAMPLE = replace(CASES["fqf"], envs=10, steps_per_update=10, n_step=3)
OTHER_CASES = ("headline", "large", "cores", "together", "scaling", "batched", "replay")
LONG_CASES: dict[str, dict[str, Any]] = {"whole": {}, "to-18": {"stop_at_return": 18.0}}
RACES = {
    "to-475": Race(("dqn", "ppo"), "CartPole-v1", goal=475, every=4096, limit=100_000),
    "to-5000": Race(("sac",), "HalfCheetah-v5", goal=5000, every=8000, limit=200_000),
}
ALL_CASES = (*CASES, *OTHER_CASES, *LONG_CASES, *RACES)
COMMAND = {"env_id": "Pong", "n_step": 3, "per": True}
HEADLINE = COMMAND | {"learning_starts": WARM_UP}
LARGE = HEADLINE | {"preset": "large", "buffer_size": 100_000}


def our_args(case: Case) -> dict[str, Any]:
    args: dict[str, Any] = {"env_id": case.env, "num_envs": case.envs, "hidden_size": case.hidden}
    args |= {"network": "nature" if case.atari else "mlp", "learning_rate": 1e-4}
    if case.rollout:
        args |= {"num_steps": case.rollout, "norm_obs": False, "norm_reward": False}
        if case.algo == "ppo":
            minibatches = case.envs * case.rollout // case.batch
            args |= {"num_minibatches": minibatches, "update_epochs": case.epochs}
        return args
    args |= {"batch_size": case.batch, "train_frequency": case.steps_per_update}
    args |= {"buffer_size": BUFFER, "learning_starts": WARM_UP, "n_step": case.n_step}
    if case.algo == "sac":  # as the peers do
        args["policy_frequency"] = 1
    if not case.continuous:
        args |= {"target_network_frequency": TARGET_EVERY, "end_e": EPSILON, "exploration_steps": 1}
        args |= {"norm_head": False, "recency": 0}
    if case.quantiles:
        args["num_quantiles"] = case.quantiles
    if case.algo in ("iqn", "fqf"):
        args["num_cosines"] = 64
    if case.algo == "iqn":
        args["num_policy_quantiles"] = case.quantiles
    return args
