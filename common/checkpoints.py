"""Files that are whole or absent, and reading them back without running any code."""

import json
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

import torch

from .errors import RunError, UserError, first_line
from .flags import ArgsT, build_args
from .spaces import Spec

FORMAT = 1
_AgentT = TypeVar("_AgentT", bound=torch.nn.Module)


def load_agent(
    path: str | Path, agent_class: Callable[[Spec, ArgsT], _AgentT], args_class: type[ArgsT]
) -> _AgentT:
    """The agent in a `.pt` file, or a run folder's last one: on the CPU, frozen, in eval mode."""
    saved = read_checkpoint(path, args_class.algo)
    with torch.random.fork_rng(devices=[]):
        agent = agent_class(Spec(**saved["spec"]), build_args(args_class, saved["args"], set()))
    restore_part(agent, saved["parts"]["agent"], path)
    return agent.eval().requires_grad_(False)


def restore_part(part: Any, state: Any, path: str | Path) -> None:
    try:
        part.load_state_dict(state)
    except (RuntimeError, ValueError, KeyError) as error:
        raise UserError(
            f"{path} doesn't fit this script's networks: use the script that trained it"
        ) from error


def _check_origin(saved: Any, path: Path, algo: str | None) -> None:
    if not isinstance(saved, dict) or not {"format", "algo", "args"} <= saved.keys():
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


def read_config(folder: str | Path, algo: str | None = None) -> dict[str, Any]:
    file = Path(folder) / "config.json"
    try:
        config: dict[str, Any] = json.loads(file.read_text(encoding="utf-8-sig"))
    except OSError:
        raise UserError(f"{folder} is not a run's folder: it has no config.json") from None
    except ValueError as error:
        raise UserError(f"{file} is damaged ({first_line(error)}): use another copy") from None
    _check_origin(config, file, algo)
    return config


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path` and swap at the end, so that a crash leaves the old file whole."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the latter
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise RunError(
            f"can't write {path} ({first_line(cause)}): free some space, then use --resume"
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")
