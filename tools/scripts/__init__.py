"""Finding and importing an algorithm's script: one of ours by name, or a user's copy by path."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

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
    sys.path.insert(1, str(path.parent))  # as when it runs: its common/ may be beside it
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
