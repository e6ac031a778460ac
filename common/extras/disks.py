"""Why a file could not be written, and what to do about it."""

import errno
from pathlib import Path
from typing import Any, NoReturn

from ..errors import RunError, first_line

_ADVICE = {
    errno.ENOSPC: "free some space, then use --resume or, if nothing was saved, the same command",
    errno.ENOENT: "the run's folder was moved or deleted",
    errno.EACCES: "it is read-only, or another program has it open",
    errno.EROFS: "copy the run to a disk that is not read-only",
}


def explain_write(path: Path, error: Exception) -> NoReturn:
    cause: Any = error  # torch.save hides whatever stopped it behind a RuntimeError
    while isinstance(cause, RuntimeError) and cause.__context__:
        cause = cause.__context__
    if isinstance(cause, KeyboardInterrupt):
        raise cause from None
    advice = _ADVICE.get(getattr(cause, "errno", 0), "check the disk")
    reason = getattr(cause, "strerror", None) or first_line(cause)
    raise RunError(f"can't write {path} ({reason}): {advice}") from error
