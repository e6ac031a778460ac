"""The two failures that end a command with a message instead of a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .text import say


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


def missing_extra(what: str, extra: str, packages: str) -> UserError:
    return UserError(f"{what} needs the {extra} extra: run pip install {packages}")
