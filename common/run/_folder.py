"""A run's folder: claiming it, and writing its files."""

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

from ..checkpoints import FORMAT, explaining_writes, read_checkpoint, replacing, write_json
from ..device import hardware_name, on_cpu
from ..distributed import process_count
from ..envs import Envs, env_seeds
from ..errors import RunError, UserError
from ..flags import RunArgs, flag_values
from ..metrics import COLUMNS
from ..trust import seal
from ._logs import Logs
from ._meter import Meter


class Folder:
    """The first process's. It is this run's alone until `close`."""

    def __init__(self, args: RunArgs, envs: Envs, meter: Meter, record: dict[str, Any]) -> None:
        self._args, self._spec, self._meter, self._record = args, envs.spec, meter, record
        self.path = run_folder(args.resume) if args.resume else _make_folder(args)
        args.run_dir = str(self.path)
        for name, used in (("wandb", args.track), ("videos", args.capture_video)):
            inside = [self.path / name, *(self.path / name).glob("*")] if used else []
            if any(not path.resolve().is_relative_to(self.path.resolve()) for path in inside):
                raise UserError(
                    f"{self.path / name} links out of the run's folder: remove the link"
                )
        try:
            self._logs = Logs(self.path, meter.step)
        except RunError as error:  # nothing has run yet
            raise UserError(str(error)) from None
        try:
            config = self._write_config()
        except RunError:
            self._logs.close()
            raise
        if meter.step < args.total_timesteps:
            (self.path / "result.json").unlink(missing_ok=True)
        try:
            self._best = read_checkpoint(self.path / "best.pt")["eval_return"]
        except UserError:
            self._best = -math.inf
        self._tracker: Any = None
        if args.track:
            from ..extras.tracking import Tracker

            self._tracker = Tracker(self.path, config)
        meter.open(args, envs, self._log)

    def close(self, _: Any, error: BaseException | None, __: Any) -> None:
        self._meter.close()
        self._logs.close()
        if self._tracker:
            self._tracker.close(failed=error is not None)

    def remake_if_gone(self) -> None:
        """After the folder was moved or deleted, so that the run has somewhere to save."""
        if not self.path.exists():
            with explaining_writes(self.path):
                self.path.mkdir(parents=True)
            self._write_config()

    def write_checkpoint(self, content: dict[str, Any]) -> None:
        self._logs.flush()
        self._write("checkpoint.pt", content | {"scores": list(self._meter.scores)})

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
            "run_dir": str(self.path),
        }
        write_json(self.path / "result.json", result)
        return result

    def _log(self, step: int, values: dict[str, float], *, flush: bool) -> None:
        self._logs.write(step, self._meter.seconds, values)
        if flush:
            self._logs.flush()
        if self._tracker:
            self._tracker.write(step, values)

    def _write_config(self) -> dict[str, Any]:
        self._args.origin = seal(self.path, flag_values(self._args))
        write_json(self.path / "config.json", config := _describe_run(self._args) | self._record)
        return config

    def _write(self, name: str, content: dict[str, Any]) -> None:
        header = {
            "format": FORMAT,
            "algo": self._args.algo,
            "args": flag_values(self._args),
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
    if launcher := getattr(args, "launcher", ()):
        words = list(launcher)
    elif process_count() > 1:
        here = int(os.environ.get("LOCAL_WORLD_SIZE", process_count()))
        words[:1] = ["torchrun", f"--nproc-per-node={here}"]
        if here < process_count():
            return (
                f"start torchrun on each host as before, with --resume {shlex.quote(str(folder))}"
            )
    elif sys.argv[0] == f"plainrl {script.stem}":
        words = ["plainrl", script.stem]
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    name = os.path.join(".", folder) if str(folder).startswith("-") else str(folder)
    return join([*words, "--resume", name])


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
            if args.run_dir and _never_started(folder):
                break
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


def run_folder(path: str) -> Path:
    return Path(path).parent if Path(path).name == "checkpoint.pt" else Path(path)


def _never_started(folder: Path) -> bool:
    """Whether all that it holds is what a run writes before its first checkpoint."""
    early = r"(config\.json|metrics\.csv)(\.partial)?|checkpoint\.pt\.partial|events\.out\..*|wandb"
    names, metrics = [path.name for path in folder.iterdir()], folder / "metrics.csv"
    no_rows = metrics.is_file() and metrics.stat().st_size <= len(",".join(COLUMNS)) + 1
    return no_rows and all(re.fullmatch(early, name) for name in names)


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
        "args": flag_values(args) | {"resume": None},  # so that they start a run like this one
        "hardware": hardware_name(torch.device(args.device)),
        "versions": versions,
        "git_commit": commit,
    }
