"""What `Envs` needs from a kind of env. A backend deals in arrays, and knows no device."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from ..spaces import Spec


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

    spec: Spec
    has_time_limit: bool
    frame_rate: float  # steps in a second of play
    action_names: list[str]

    def reset(self, seeds: list[int]) -> np.ndarray: ...

    def send(self, actions: np.ndarray) -> None: ...

    def recv(self) -> Outcome: ...

    def render(self) -> np.ndarray: ...

    def close(self) -> None: ...
