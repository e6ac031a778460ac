"""Reading a run's files back without running any code, and an agent that is ready to use."""

import functools
import json
import zipfile
from pathlib import Path
from typing import Any

import torch

from .checkpoints import FORMAT
from .errors import UserError, first_line
from .flags import flag_values
from .migrations import migrate
from .spaces import Spec
from .traits import check_values


def rebuild_agent(saved: Any, path: str | Path, agent_class: Any, args_class: Any) -> Any:
    from .extras.predicting import predict

    known = flag_values(args_class())
    flags = {name: value for name, value in saved["args"].items() if name in known}
    spec, args = Spec(**saved["spec"]), args_class(**check_values(args_class, flags))
    with torch.random.fork_rng(devices=[]):
        agent = agent_class(spec, args)
    vars(agent).update(spec=spec, predict=functools.partial(predict, agent))
    if type(agent).forward is torch.nn.Module.forward:  # which torch.export traces
        agent.forward = agent.act
    restore({"agent": agent}, {"agent": saved["parts"]["agent"]}, path)
    return agent.eval().requires_grad_(False)


def restore(parts: dict[str, Any], states: dict[str, Any], path: str | Path) -> None:
    """Load each saved state into the part of that name."""
    try:
        for name, state in migrate({"parts": states}, parts)["parts"].items():
            parts[name].load_state_dict(state)
    except (RuntimeError, ValueError, KeyError) as error:
        advice = "use the script that trained it"
        raise UserError(f"{path} doesn't fit this script's networks: {advice}") from error


def _current(saved: Any, path: Path, algo: str | None) -> dict[str, Any]:
    """A file's content in today's format, if it is a run of `algo`."""
    whole = isinstance(saved, dict) and {"format", "algo"} <= saved.keys()
    if not whole or not isinstance(saved.get("args"), dict):
        raise UserError(f"{path} was not written by plainrl: give a run's folder or a .pt in one")
    if saved["format"] not in range(1, FORMAT + 1):
        raise UserError(f"{path} has format {saved['format']}, not {FORMAT}: upgrade plainrl")
    if algo not in (None, saved["algo"]):
        raise UserError(f"{path} belongs to {saved['algo']}, not {algo}: use {saved['algo']}.py")
    return migrate(saved)


def read_checkpoint(path: str | Path, algo: str | None = None) -> dict[str, Any]:
    file = Path(path) / "checkpoint.pt" if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise UserError(f"there is no {file}: give a run's folder or a .pt file in one")
    try:
        with zipfile.ZipFile(file) as archive:  # torch.load doesn't verify the checksums
            if archive.testzip():
                raise zipfile.BadZipFile
        saved = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        raise UserError(f"{file} is damaged or not a checkpoint: use another copy") from error
    return _current(saved, file, algo)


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
    is_json = Path(path).is_file() and Path(path).suffix.lower() == ".json"
    if not (file := Path(path) if is_json else Path(path, "config.json")).is_file():
        raise UserError(f"{path} is not a run's folder: it has no config.json")
    return _current(read_json(file), file, algo)
