"""What `Envs` needs from a kind of env. A backend deals in arrays, and knows no device."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..spaces import Reading, Spec


class Recipe(NamedTuple):
    """What a backend is made from, and so the arguments of `Envs`."""

    env_id: Any  # a name, or a class or function that makes an env
    num_envs: int = 1
    env_kwargs: dict[str, Any] = {}
    wrappers: Sequence[str] = ()
    reading: Reading = Reading()
    workers: int = 0  # processes to step Gymnasium's envs in
    threads: int | None = None  # for Atari's emulators; by default one for each core
    terminal_on_life_loss: bool = False
    render: bool = False  # gives the backend a `render()`, to picture the first env
    launch_seed: int | tuple[int, ...] = 0  # for a simulator that `reset` can't seed


class Facts(NamedTuple):
    spec: Spec
    has_time_limit: bool
    frame_rate: float  # steps in a second of play
    action_names: list[str]
    notes: list[str]  # how the env is read, for the start of a run
    protocol: dict[str, Any] | None = None  # an Atari game, and the emulator's settings
    fixed_flags: dict[str, Any] = {}  # any that the simulator decides, such as `num_envs`
    single_instance: bool = False  # whether no second one can be opened, for evaluation
    may_hang: bool = False  # as a simulator of the user's may


class Outcome(NamedTuple):
    """One step of every env. The fields are those of `Step`, but `score` is the raw reward."""

    obs: np.ndarray
    next_obs: np.ndarray
    reward: np.ndarray
    score: np.ndarray
    terminal: np.ndarray
    done: np.ndarray
    info: Any
    live: Any = True  # false for an env that rests between two episodes


class Backend(Protocol):
    """Envs that reset in the step that ends an episode. `Envs` checks the actions and the turns."""

    facts: Facts

    def reset(self, seeds: list[int]) -> np.ndarray: ...
    def send(self, actions: np.ndarray) -> None: ...
    def recv(self) -> Outcome: ...
    def close(self) -> None: ...
    def check(self) -> None:
        """Refuse an env that breaks its own spaces. It may take a step."""

    def doubts(self) -> dict[str, str]:
        """What the observations have lost so far, each under a lasting key."""
        return {}
