"""For a refusal: which of the scripts beside common/ would take the env."""

import importlib
from contextlib import suppress
from pathlib import Path

from ..errors import UserError
from ..spaces import SERVED_BY


def either(names: list[str]) -> str:
    return " or ".join(", ".join(names).rsplit(", ", 1))


def refusal(algo: str, kind: str) -> UserError:
    """Each script declares what it serves, so a new one is named with no list to keep."""
    able, package = [], __name__.removesuffix("common.extras.suggestions") + "algos"
    for path in sorted(Path(__file__).resolve().parents[2].glob("algos/[!_.]*.py")):
        with suppress(ImportError, AttributeError):
            args = importlib.import_module(f"{package}.{path.stem}").Args
            if args.actions in SERVED_BY[kind] and not args.env_extras:  # as goals or a team
                able.append(path.stem)
    others = either(able) or "another of plainrl's scripts"
    return UserError(f"{algo} can't serve this env's {kind} actions: use {others}")
