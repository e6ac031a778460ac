"""Files that are whole or absent, and the agent in one."""

import errno
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import torch

from .errors import RunError, first_line
from .flags import ArgsT
from .spaces import Spec

FORMAT = 2
_ADVICE = {
    errno.ENOSPC: "free some space, then use --resume or, if nothing was saved, the same command",
    errno.ENOENT: "the run's folder was moved or deleted",
    errno.EACCES: "it is read-only, or another program has it open",
    errno.EROFS: "copy the run to a disk that is not read-only",
}
_AgentT = TypeVar("_AgentT", bound=torch.nn.Module)


def load_agent(
    path: str | Path, agent_class: Callable[[Spec, ArgsT], _AgentT], args_class: type[ArgsT]
) -> _AgentT:
    """The agent in a `.pt` file, or a run folder's last one: on the CPU, frozen, in eval mode."""
    from .loading import read_checkpoint, rebuild_agent

    return rebuild_agent(read_checkpoint(path, args_class.algo), path, agent_class, args_class)


@contextmanager
def explaining_writes(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause: Any = error  # torch.save hides whatever stopped it behind a RuntimeError
        while isinstance(cause, RuntimeError) and cause.__context__:
            cause = cause.__context__
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        advice = _ADVICE.get(getattr(cause, "errno", 0), "check the disk")
        reason = getattr(cause, "strerror", None) or first_line(cause)
        raise RunError(f"can't write {path} ({reason}): {advice}") from error


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path` and swap at the end, so that a crash leaves the old file whole.

    A link in either place is replaced, and never written through.
    """
    partial = path.with_name(path.name + ".partial")
    try:
        with explaining_writes(path):
            partial.unlink(missing_ok=True)
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            for pause in (0.1, 0.2, 0.5, 1, 2, 4, 8, 16):  # Windows waits for the file's readers
                with suppress(PermissionError):
                    return os.replace(partial, path)
                time.sleep(pause)
            os.replace(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")
