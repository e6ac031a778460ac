"""What a run prints. Losing the terminal loses only the words."""

import math
import os
import sys
from contextlib import suppress
from typing import Any

from tqdm import tqdm


class Console:
    """Standard error, which goes quiet once its terminal has closed or its pipe has broken."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), sys.stderr.fileno())  # or Python fails again as it exits

    def flush(self) -> None:
        pass


CONSOLE: Any = Console()


def say(message: str) -> None:
    tqdm.write(printable(message), file=CONSOLE)


def printable(text: str) -> str:
    """`text` with its control characters written out, so that they act on no terminal or file."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def show_number(value: float, decimals: int = 1) -> str:
    """`decimals` places, or as many as a small number needs to show one digit more than that."""
    if value and math.isfinite(value):
        decimals = max(decimals, decimals - math.floor(math.log10(abs(value))))
    return f"{value:.{decimals}f}" if decimals < 8 else f"{value:.2e}"


def either(names: list[str]) -> str:
    return " or ".join(", ".join(names).rsplit(", ", 1))
