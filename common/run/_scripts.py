"""Which script serves which actions, read from the text of the files in algos/."""

import re
from pathlib import Path
from typing import Literal

import numpy as np

from ..errors import UserError
from ..spaces import Spec
from ..text import either

# "masked" is Discrete, with masks and images in a Dict. "any" is Discrete or Box. "multi" is all.
# "goals" and "team" are "bounded", for a goal env and for several agents.
Actions = Literal["discrete", "masked", "bounded", "any", "multi", "goals", "team"]
_KINDS = {  # as users know them, and what serves them
    "Discrete": ("discrete", "masked", "any", "multi"),
    "Box": ("bounded", "any", "multi"),
    "unbounded Box": ("any", "multi"),
    "MultiDiscrete or MultiBinary": ("multi",),
    "masked": ("masked", "multi"),
}


def scripts_by_actions() -> dict[str, str]:
    """Each script's name, and the `actions` that it gives to `Run`. None of them is imported."""
    found = {}
    for path in sorted(Path(__file__).resolve().parent.parent.parent.glob("algos/[!_.]*.py")):
        if served := re.search(rb"""\bactions=["'](\w+)["']""", path.read_bytes()):
            found[path.stem] = served[1].decode()
    return found


def action_kind(spec: Spec) -> str:
    if spec.discrete:
        return "MultiDiscrete or MultiBinary" if spec.branches else "Discrete"
    return "Box" if np.isfinite(spec.action_low + spec.action_high).all() else "unbounded Box"


def check_actions(algo: str, kind: str, served: Actions) -> None:
    if ("bounded" if served in ("goals", "team") else served) not in _KINDS[kind]:
        able = [name for name, its in scripts_by_actions().items() if its in _KINDS[kind]]
        others = either(able) or "another of plainrl's scripts"
        raise UserError(f"{algo} can't serve this env's {kind} actions: use {others}")
