"""A run's folder: claiming it, writing its files, and reading them to go on."""

import dataclasses
import importlib.metadata
import inspect
import itertools
import math
import os
import platform
import re
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ..checkpoints import FORMAT, read_checkpoint, read_config, replacing, write_json
from ..device import hardware_name, on_cpu
from ..distributed import process_count
from ..envs import env_seeds
from ..errors import UserError
from ..flags import RunArgs
from ..spaces import Spec
from ._logs import Logs, lock_folder
from ._meter import Meter


class Folder:
    """The first process's. It is this run's alone until `close`."""

    def __init__(self, args: RunArgs, spec: Spec, meter: Meter, record: dict[str, Any]) -> None:
        self._args, self._spec, self._meter = args, spec, meter
        self.path = _run_folder(args.resume) if args.resume else _make_folder(args)
        self._logs = Logs(self.path, meter.step)
        args.run_dir = str(self.path)
        config = _describe_run(args) | record
        write_json(self.path / "config.json", config)
        if meter.step < args.total_timesteps:
            (self.path / "result.json").unlink(missing_ok=True)
        try:
            self._best = read_checkpoint(self.path / "best.pt")["eval_return"]
        except UserError:
            self._best = -math.inf
        meter.open(self.path, self._logs, config)

    def close(self) -> None:
        self._meter.close()
        self._logs.close()

    def write_checkpoint(self, content: dict[str, Any]) -> None:
        self._logs.flush()
        self._write("checkpoint.pt", content)

    def keep_if_best(self, agent: torch.nn.Module, score: float) -> None:
        if score >= self._best:
            self._best = score
            self._write("best.pt", {"parts": {"agent": agent.state_dict()}, "eval_return": score})

    def write_result(self, scores: list[float], stop_reason: str) -> dict[str, Any]:
        steps, seconds = self._meter.step, self._meter.seconds
        result = {
            "steps": steps,
            "seconds": seconds,
            "steps_per_second": steps / seconds,
            "stop_reason": stop_reason,
            "eval_return": fmean(scores),
            "eval_returns": scores,
            "eval_seeds": env_seeds(self._args.seed, len(scores)),
        }
        write_json(self.path / "result.json", result)
        return result

    def _write(self, name: str, content: dict[str, Any]) -> None:
        header = {
            "format": FORMAT,
            "algo": self._args.algo,
            "args": dataclasses.asdict(self._args),
            "spec": dataclasses.asdict(self._spec),
            "step": self._meter.step,
            "seconds": self._meter.seconds,
        }
        with replacing(self.path / name) as file:
            torch.save(on_cpu(header | content), file)


def script_file(args: RunArgs) -> Path:
    """The file that holds the algorithm: ours, or a user's copy."""
    with suppress(TypeError, OSError):  # a notebook has no file
        return Path(inspect.getfile(type(args)))
    return Path(f"{args.algo}.py")


def resume_command(args: RunArgs, folder: Path) -> str:
    script, module = script_file(args), type(args).__module__
    words = ["python", sys.argv[0] if module == "__main__" else str(script)]
    if process_count() > 1:
        here = int(os.environ.get("LOCAL_WORLD_SIZE", process_count()))
        words[:1] = ["torchrun", f"--nproc-per-node={here}"]
        if here < process_count():
            return (
                f"start torchrun on each host as before, with --resume {shlex.quote(str(folder))}"
            )
    elif sys.argv[0] == f"plainrl {script.stem}":
        words = ["plainrl", script.stem]
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join([*words, "--resume", str(folder)])


def safe_name(text: str) -> str:
    return re.sub(r"[^\w.=+-]+", "-", text).strip(".-")[:60] or "run"


def _make_folder(args: RunArgs) -> Path:
    """A folder of the run's own. Two runs that start together can't claim the same one."""
    name = f"{safe_name(args.env_id)}__{safe_name(args.exp_name or args.algo)}__{args.seed}"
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


def read_resumed(path: str, algo: str) -> list[dict[str, Any]]:
    """What each process needs to go on with a saved run."""
    folder = _run_folder(path)
    with suppress(OSError), (folder / "metrics.csv").open("r+") as file:
        lock_folder(file, folder)  # a process that is still saving would outdate what is read here
    config, saved = read_config(folder, algo), read_checkpoint(folder, algo)
    if "processes" not in saved:
        raise UserError(f"{folder}/checkpoint.pt holds only an agent: start a new run")
    if len(processes := saved.pop("processes")) != process_count():
        raise UserError(
            f"{folder} holds the envs' streams and replay of {len(processes)} process(es), which "
            f"can't be shared among {process_count()}: resume it with {len(processes)}"
        )
    return [saved | own | {"config": config} for own in processes]


def _describe_run(args: RunArgs) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in ("plainrl", "torch", "gymnasium", "ale-py", "numpy"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    commit = None
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        found = subprocess.run(
            command, cwd=script_file(args).parent, capture_output=True, timeout=10
        )
        commit = found.stdout.decode().strip() or None
    return {
        "format": FORMAT,
        "algo": args.algo,
        "script": script_file(args).stem,
        "args": dataclasses.asdict(args),
        "hardware": hardware_name(torch.device(args.device)),
        "versions": versions,
        "git_commit": commit,
    }
