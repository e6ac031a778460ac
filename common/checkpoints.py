"""Files that are whole or absent, and reading them back without running any code."""

import errno
import json
import os
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import torch

from .errors import RunError, UserError, first_line
from .flags import ArgsT, build_args, check_types
from .spaces import Spec

FORMAT = 1
# Buffers that networks have gained since format 1. Each starts at a value that changes nothing,
# which an agent saved without it keeps.
ADDED_BUFFERS = (".zoom", "moments.epsilon")
_ADVICE = {
    errno.ENOSPC: "free some space, then use --resume or, if nothing was saved, the same command",
    errno.ENOENT: "the run's folder was moved or deleted",
    errno.EACCES: "it is read-only, or another program has it open",
}
_ADVICE |= {errno.EDQUOT: _ADVICE[errno.ENOSPC], errno.EROFS: "the disk is read-only"}
_ADVICE |= {errno.EPERM: _ADVICE[errno.EACCES]}
_AgentT = TypeVar("_AgentT", bound=torch.nn.Module)


def load_agent(
    path: str | Path, agent_class: Callable[[Spec, ArgsT], _AgentT], args_class: type[ArgsT]
) -> _AgentT:
    """The agent in a `.pt` file, or a run folder's last one: on the CPU, frozen, in eval mode."""
    saved = read_checkpoint(path, args_class.algo)
    spec, args = Spec(**saved["spec"]), build_args(args_class, saved["args"], set())
    check_types(args, set(saved["args"]))
    with torch.random.fork_rng(devices=[]):
        agent = agent_class(spec, args)
    vars(agent).setdefault("spec", spec)  # for `prepare_obs`
    restore_part(agent, saved["parts"]["agent"], path)
    return agent.eval().requires_grad_(False)


def restore_part(part: Any, state: Any, path: str | Path) -> None:
    if isinstance(part, torch.nn.Module):
        state = {
            key: x for key, x in part.state_dict().items() if key.endswith(ADDED_BUFFERS)
        } | state
    try:
        part.load_state_dict(state)
    except (RuntimeError, ValueError, KeyError) as error:
        raise UserError(
            f"{path} doesn't fit this script's networks: use the script that trained it"
        ) from error


def _check_origin(saved: Any, path: Path, algo: str | None) -> None:
    whole = isinstance(saved, dict) and {"format", "algo"} <= saved.keys()
    if not whole or not isinstance(saved.get("args"), dict):
        raise UserError(f"{path} was not written by plainrl: give a run's folder or a .pt in one")
    if saved["format"] != FORMAT:
        raise UserError(f"{path} has format {saved['format']}, not {FORMAT}: upgrade plainrl")
    if algo not in (None, saved["algo"]):
        raise UserError(f"{path} belongs to {saved['algo']}, not {algo}: use {saved['algo']}.py")


def read_checkpoint(path: str | Path, algo: str | None = None) -> dict[str, Any]:
    file = Path(path) / "checkpoint.pt" if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise UserError(f"there is no {file}: give a run's folder or a .pt file in one")
    try:
        with zipfile.ZipFile(file) as archive:  # torch.load doesn't verify the checksums
            if archive.testzip():
                raise zipfile.BadZipFile
        saved: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        raise UserError(f"{file} is damaged or not a checkpoint: use another copy") from error
    _check_origin(saved, file, algo)
    return saved


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise UserError(f"can't read {file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON ({first_line(error)}): mend it") from None
    if not isinstance(content, dict):
        raise UserError(f"{file} must hold one JSON object: mend it")
    return content


def read_config(path: str | Path, algo: str | None = None) -> dict[str, Any]:
    """From a run's folder, or from that file itself."""
    file = (
        Path(path)
        if Path(path).is_file() and str(path).endswith(".json")
        else Path(path, "config.json")
    )
    if not file.is_file():
        raise UserError(f"{path} is not a run's folder: it has no config.json")
    _check_origin(config := read_json(file), file, algo)
    return config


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
