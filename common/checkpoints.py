"""Files that are whole or absent, and the agent in one."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import torch

from .flags import ArgsT
from .spaces import Spec

FORMAT = 2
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
        from .extras.disks import explain_write

        explain_write(path, error)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path` and swap at the end, so that a crash leaves the old file whole."""
    partial = path.with_name(path.name + ".partial")
    try:
        with explaining_writes(path):
            partial.unlink(missing_ok=True)  # a link in either place is never written through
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
