"""A tool's command line."""

from typing import Any

from common.command_line import run_tyro
from common.traits import check_values


def parse_options(cls: Any, argv: list[str], description: str | None) -> Any:
    """An instance of the dataclass `cls`, with each field held to its type."""
    return cls(**check_values(cls, vars(run_tyro(cls, argv, description, cls))))
