"""Which script serves which actions, read from the text of the files in algos/."""

import re
from pathlib import Path

import numpy as np

from ..errors import UserError
from ..spaces import Spec


def scripts_by_actions() -> dict[str, str]:
    """Each script's name, and the `actions` that it gives to `Run`. None of them is imported."""
    found = {}
    for path in sorted(Path(__file__).resolve().parent.parent.parent.glob("algos/[!_.]*.py")):
        if served := re.search(rb"""\bactions=["'](\w+)["']""", path.read_bytes()):
            found[path.stem] = served[1].decode()
    return found


def check_actions(algo: str, spec: Spec, served: str) -> None:
    bounded = np.isfinite(spec.action_low + spec.action_high).all()
    kind = "discrete" if spec.discrete else "bounded" if bounded else "unbounded"
    if served not in ("any", kind):
        words = {"discrete": "Discrete", "bounded": "Box", "unbounded": "unbounded Box"}[kind]
        able = [name for name, its in scripts_by_actions().items() if its in ("any", kind)]
        others = " or ".join(", ".join(able).rsplit(", ", 1)) or "another of plainrl's scripts"
        raise UserError(f"{algo} can't serve this env's {words} actions: use {others}")
