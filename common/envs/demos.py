"""An env's steps as someone else played them, for a script to learn from."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ..spaces import Spec


class Demonstrations(NamedTuple):
    obs: Tensor  # [steps, ...], as `act` takes them
    actions: Tensor  # [steps, ...], as `act` gives them


def read_demonstrations(path: str | Path, spec: Spec) -> Demonstrations:
    """Every step in `path`, on the CPU. They must fit the env that `spec` describes."""
    from ..extras.demos import read_steps

    return Demonstrations(*read_steps(path, spec))
