"""An env's steps as someone else played them, for a script to learn from."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import UserError
from ..spaces import Spec


class Demonstrations(NamedTuple):
    obs: Tensor  # [steps, ...], as `act` takes them
    actions: Tensor  # [steps, ...], as `act` gives them

    def state_dict(self) -> dict[str, list[str]]:
        """A checkpoint holds only their digests, since a resume reads them again."""
        arrays = (tensor.cpu().contiguous().numpy() for tensor in self)
        return {"sha256": [hashlib.sha256(array.data).hexdigest() for array in arrays]}

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        if state != self.state_dict():
            raise UserError(
                "the demonstrations in --demos are not those that this run has learned from: "
                "give --demos the original ones, or start a new run with --init-from"
            )


def read_demonstrations(path: str | Path, spec: Spec, *, envs: Any = None) -> Demonstrations:
    """Every transition in `path`, on the CPU. With `envs`, a Dict is read in their key order."""
    from ..extras.demos import read_steps

    return Demonstrations(*read_steps(path, spec, envs=envs))
