"""Making a run's folder, and the record of how the run was set up."""

import dataclasses
import importlib.metadata
import inspect
import itertools
import os
import platform
import re
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from .checkpoints import _FORMAT, _read_checkpoint, _read_config
from .distributed import _process_count
from .errors import UserError
from .flags import RunArgs
from .logs import _lock


def _script(args: RunArgs) -> Path:
    """The file that holds the algorithm: ours, or a user's copy."""
    with suppress(TypeError, OSError):  # a notebook has no file
        return Path(inspect.getfile(type(args)))
    return Path(f"{args.algo}.py")


def _resume_command(args: RunArgs, folder: Path) -> str:
    script, module = _script(args), type(args).__module__
    words = ["python", sys.argv[0] if module == "__main__" else str(script)]
    if _process_count() > 1:
        here = int(os.environ.get("LOCAL_WORLD_SIZE", _process_count()))
        words[:1] = ["torchrun", f"--nproc-per-node={here}"]
        if here < _process_count():
            return (
                f"start torchrun on each host as before, with --resume {shlex.quote(str(folder))}"
            )
    elif module.startswith("plainrl."):
        words = ["plainrl", script.stem]
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join([*words, "--resume", str(folder)])


def _safe_name(text: str) -> str:
    return re.sub(r"[^\w.=+-]+", "-", text).strip(".-")[:60] or "run"


def _make_folder(args: RunArgs) -> Path:
    """A folder of the run's own. Two runs that start together can't claim the same one."""
    name = f"{_safe_name(args.env_id)}__{_safe_name(args.exp_name or args.algo)}__{args.seed}"
    first = Path(args.run_dir or f"runs/{name}__{time.strftime('%Y%m%d-%H%M%S')}")
    folder = first
    for attempt in itertools.count(2):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not any(folder.iterdir()):
                with suppress(FileExistsError):
                    (folder / "metrics.csv").touch(exist_ok=False)
                    break
        except OSError as error:
            raise UserError(f"can't write to {folder} ({error.strerror}): set --run-dir") from None
        if args.run_dir:
            raise UserError(f"{folder} is not empty: choose another --run-dir, or --resume it")
        folder = first.with_name(f"{first.name}-{attempt}")
    return folder


def _run_folder(path: str) -> Path:
    return Path(path).parent if Path(path).name == "checkpoint.pt" else Path(path)


def _resumed(path: str, algo: str) -> list[dict[str, Any]]:
    """What each process needs to go on with a saved run."""
    folder = _run_folder(path)
    with suppress(OSError), (folder / "metrics.csv").open("r+") as file:
        _lock(file, folder)  # a process that is still saving would outdate what is read here
    config, saved = _read_config(folder, algo), _read_checkpoint(folder, algo)
    if "processes" not in saved:
        raise UserError(f"{folder}/checkpoint.pt holds only an agent: start a new run")
    if len(processes := saved.pop("processes")) != _process_count():
        raise UserError(
            f"{folder} holds the envs' streams and replay of {len(processes)} process(es), which "
            f"can't be shared among {_process_count()}: resume it with {len(processes)}"
        )
    return [saved | own | {"config": config} for own in processes]


def _hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()


def _describe_run(args: RunArgs, device: torch.device) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in ("plainrl", "torch", "gymnasium", "ale-py", "numpy"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    commit = None
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        found = subprocess.run(command, cwd=_script(args).parent, capture_output=True, timeout=10)
        commit = found.stdout.decode().strip() or None
    return {
        "format": _FORMAT,
        "algo": args.algo,
        "script": _script(args).stem,
        "args": dataclasses.asdict(args),
        "hardware": _hardware_name(device),
        "versions": versions,
        "git_commit": commit,
    }
