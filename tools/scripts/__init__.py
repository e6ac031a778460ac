"""Finding and importing an algorithm's script: one of ours by name, or a user's copy by path."""

import importlib
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from common.errors import UserError

ROOT = Path(__file__).resolve().parents[2]
ALGOS = tuple(sorted(path.stem for path in ROOT.glob("algos/[!_.]*.py")))


def import_ours(module: str) -> ModuleType:
    """`algos.fqf`, say, whether this is a checkout or the installed package."""
    return importlib.import_module(__name__.removesuffix("tools.scripts") + module)


def script_path(name: str) -> Path:
    if name in ALGOS:
        return ROOT / "algos" / f"{name}.py"
    if not (name.endswith(".py") and Path(name).is_file()):
        raise UserError(f"there is no script {name!r}: give a .py file or {', '.join(ALGOS)}")
    return Path(name).resolve()


def import_script(name: str) -> ModuleType:
    if name in ALGOS:
        return import_ours(f"algos.{name}")
    path = script_path(name)
    sys.path.append(str(path.parent))  # as when it runs: it may import what is beside it
    module = sys.modules[f"users_{path.stem}"] = ModuleType(f"users_{path.stem}")
    module.__file__ = str(path)
    # In a checkout a fork's `plainrl.common` is the tool's `common`, and must not be loaded twice.
    ours = UserError.__module__.removesuffix("errors").encode()
    source = re.sub(rb"(?m)^( *from )plainrl\.common\.", rb"\1" + ours, path.read_bytes())
    exec(compile(source, path, "exec"), vars(module))
    return module


def run_flags(path: Path, saved: Any, typed: dict[str, Any], *, trust: bool) -> dict[str, Any]:
    """A checkpoint's flags under those `typed`. Another's run names no code unless trusted."""
    from common.extras.trust import is_own, vouched  # which imports torch

    if not is_own(path if path.is_dir() else path.parent, saved):
        vouched(path, saved["args"], typed | {"trust": trust}, may_track=True)
    return saved["args"] | typed


def load_run(path: Path, script: str | None = None, *, saved: Any = None) -> Any:
    """The agent at `path`, by the script that the run names if that is one of ours.

    `saved` is the checkpoint, if the caller has read it: with its replay, that can take long.
    """
    from common.loading import read_checkpoint, read_config, rebuild_agent  # which import torch

    saved = saved or read_checkpoint(path)
    folder, algo = path if path.is_dir() else path.parent, saved["algo"]
    made_by = read_config(folder).get("script", algo) if (folder / "config.json").exists() else algo
    if script is None and made_by not in ALGOS:
        raise UserError(f"this run was made by {made_by}.py: give that file with --script")
    module = import_script(script or made_by)
    if (script or made_by) == algo:  # one of ours, whose `load` does just this
        return rebuild_agent(saved, path, module.Agent, module.Args)
    if not hasattr(module, "load"):
        raise UserError(f"{script} has no load(path): give a copy of one of the scripts")
    try:
        return module.load(path)
    except Exception as error:
        if type(error).__name__ == "UserError":  # an export has a class of its own
            raise UserError(str(error)) from None
        raise
