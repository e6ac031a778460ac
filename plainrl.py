"""Deep reinforcement learning, one readable file per algorithm: see `plainrl.algos`."""

from pathlib import Path
from typing import Any

# In a checkout, this makes the folders beside it a package. An install has it as __init__.py.
__path__ = [str(Path(__file__).resolve().parent)]


def load(path: str | Path, *, script: str | None = None) -> Any:
    """The agent in a run's folder or .pt file, whichever script trained it.

    No code comes from the folder, so a run of your own copy needs that file as `script`.
    """
    from plainrl.tools.scripts import load_run

    return load_run(Path(path), script)
