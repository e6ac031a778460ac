"""The project's own version and requirements, in a checkout or an install."""

import importlib.metadata
import tomllib
from typing import Any

from tools.scripts import ROOT

IS_CHECKOUT = (ROOT / "pyproject.toml").exists()


def project() -> dict[str, Any]:
    """`version`, `requires-python` and `dependencies`, as in pyproject.toml."""
    if IS_CHECKOUT:
        return tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    installed = importlib.metadata.distribution("plainrl")
    return {
        "version": installed.version,
        "requires-python": installed.metadata["Requires-Python"],
        "dependencies": [line for line in installed.requires or [] if "extra ==" not in line],
    }
