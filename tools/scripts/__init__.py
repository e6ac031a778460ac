"""Finding and importing an algorithm's script: one of ours by name, or a user's copy by path."""

import importlib
import importlib.util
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
    spec = importlib.util.spec_from_file_location(f"users_{path.stem}", path)
    assert spec and spec.loader
    sys.path.append(str(path.parent))  # as when it runs: its common/ may be beside it
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_flags(path: Path, saved: Any, typed: dict[str, Any], *, trust: bool) -> dict[str, Any]:
    """A checkpoint's flags under those `typed`. Another's run names no code unless trusted."""
    from common.extras.trust import is_own, vouched  # which imports torch

    if not is_own(path if path.is_dir() else path.parent, saved):
        vouched(path, saved["args"], typed | {"trust": trust}, may_track=True)
    return saved["args"] | typed


def load_run(path: Path, script: str | None = None) -> Any:
    """The agent at `path`, by the script that the run names if that is one of ours."""
    from common.loading import read_checkpoint, read_config  # which import torch

    folder, algo = path if path.is_dir() else path.parent, read_checkpoint(path)["algo"]
    made_by = read_config(folder).get("script", algo) if (folder / "config.json").exists() else algo
    if script is None and made_by not in ALGOS:
        raise UserError(f"this run was made by {made_by}.py: give that file with --script")
    module = import_script(script or made_by)
    if not hasattr(module, "load"):
        raise UserError(f"{script} has no load(path): give a copy of one of the scripts")
    try:
        return module.load(path)
    except Exception as error:
        if type(error).__name__ == "UserError":  # a fork or an export has a class of its own
            raise UserError(str(error)) from None
        raise
