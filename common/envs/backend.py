"""What `Envs` needs from a kind of env. A backend deals in arrays, and knows no device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..spaces import Reading, Spec


class Recipe(NamedTuple):
    """How to make and read one env."""

    env_id: str | Callable[..., Any]
    env_kwargs: dict[str, Any]
    wrappers: Sequence[str]
    reading: Reading


class Facts(NamedTuple):
    spec: Spec
    has_time_limit: bool
    frame_rate: float  # steps in a second of play
    action_names: list[str]
    notes: list[str]  # how the env is read, for the start of a run


class Outcome(NamedTuple):
    """One step of every env. The fields are those of `Step`, but `score` is the raw reward."""

    obs: np.ndarray
    next_obs: np.ndarray
    reward: np.ndarray
    score: np.ndarray
    terminal: np.ndarray
    done: np.ndarray
    info: Any


class Backend(Protocol):
    """Envs that reset in the step that ends an episode. `Envs` checks the actions and the turns."""

    facts: Facts

    def check(self) -> None:
        """Refuse an env that breaks its own spaces. It may take a step."""

    def reset(self, seeds: list[int]) -> np.ndarray: ...

    def send(self, actions: np.ndarray) -> None: ...

    def recv(self) -> Outcome: ...

    def doubts(self) -> dict[str, str]:
        """Warnings about what has been lost of the observations, each under a lasting key."""

    def render(self) -> np.ndarray:
        """A picture of the first env."""

    def close(self) -> None: ...
