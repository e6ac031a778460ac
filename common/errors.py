"""What a command tells its user: messages, and the two failures that need no traceback."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tqdm import tqdm


class UserError(Exception):
    """A mistake in what was asked for. The message names the cause and the fix."""


class RunError(Exception):
    """A run can't go on: a NaN, a full disk or a lost process. Its last checkpoint is intact."""


@contextmanager
def plain_errors() -> Iterator[None]:
    """Exit with status 2 for a user's mistake, 1 for a failed run and 130 for Ctrl-C."""
    try:
        yield
    except (UserError, RunError) as error:
        for line in (f"error: {error}", *getattr(error, "__notes__", [])):
            say(line)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


class _Console:
    """Standard error, which goes quiet once its terminal has closed or its pipe has broken."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str = "") -> None:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), sys.stderr.fileno())  # or Python fails again as it exits

    flush = write


CONSOLE: Any = _Console()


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
