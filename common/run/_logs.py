"""A run's measurements, written to metrics.csv, TensorBoard and, if asked, Weights & Biases."""

import csv
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm

from ..errors import RunError, UserError, first_line


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def lock_folder(file: IO[str], folder: Path) -> None:
    """Claim a run's metrics.csv, and so its folder, for as long as the file is open."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise UserError(f"another process is training in {folder}: stop it first") from None
        except OSError:
            pass  # a network file system without locks


class Logs:
    def __init__(self, folder: Path, step: int) -> None:
        """Open the logs at `step`, dropping what a killed run measured after its checkpoint."""
        self._folder = folder
        self._wandb: Any = None
        self._latest: dict[str, int] = {}
        self._file = (folder / "metrics.csv").open("a+", newline="", encoding="utf-8")
        self._csv = csv.writer(self._file, lineterminator="\n")
        lock_folder(self._file, folder)
        with self._writing():
            # TensorBoard's files are rebuilt from the table, so that the two always agree.
            for events in folder.glob("events.out.tfevents.*"):
                events.unlink()
            # SummaryWriter would wake a thread and reopen the file for each short episode.
            name = f"events.out.tfevents.{time.time():.6f}"
            self._board = RecordWriter((folder / name).open("wb"))
            self._add_event(file_version="brain.Event:2")
            self._add_event(step=0, session_log={"status": SessionLog.START})  # forget older files
            self._replay_rows(step)

    def _add_event(self, **fields: Any) -> None:
        self._board.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def _add_scalar(self, name: str, value: float, step: int) -> None:
        self._add_event(step=step, summary={"value": [{"tag": name, "simple_value": value}]})
        self._latest[name] = step

    def _replay_rows(self, last_step: int) -> None:
        kept = 0
        with (self._folder / "metrics.csv").open("rb") as file:
            for line in file:
                if not line.endswith(b"\n"):
                    break
                with suppress(ValueError):  # the header
                    step, _, name, value = next(csv.reader([line.decode()]))
                    if int(step) > last_step:
                        break
                    self._add_scalar(name, float(value), int(step))
                kept += len(line)
        self._file.truncate(kept)
        if not kept:
            self._csv.writerow(["step", "seconds", "name", "value"])

    def track(self, config: dict[str, Any]) -> None:
        args = config["args"]
        with self._tracking():
            import wandb

            self._wandb = wandb.init(
                project=args["wandb_project_name"],
                entity=args["wandb_entity"],
                name=self._folder.name,
                id=config["id"],
                resume="allow",
                config=args | {"algo": config["algo"]},
                dir=self._folder,
                settings=wandb.Settings(init_timeout=30, login_timeout=30, finish_timeout=60),
            )
            # W&B drops its own steps when they go back, as they do after a resume.
            self._wandb.define_metric("*", step_metric="global_step")

    def write(self, step: int, seconds: float, values: dict[str, float]) -> None:
        values = {name: x for name, x in values.items() if self._latest.get(name) != step}
        with self._writing():
            for name, value in values.items():
                self._csv.writerow([step, f"{seconds:.2f}", name, f"{value:.10g}"])
                self._add_scalar(name, value, step)
        if self._wandb:
            with self._tracking():
                self._wandb.log({"global_step": step, **values})

    def flush(self) -> None:
        with self._writing():
            self._file.flush()
            self._board.flush()

    def close(self) -> None:
        for output in (self._board, self._file):
            with suppress(OSError):  # a full disk has been reported by now
                output.close()
        if self._wandb:
            with self._tracking():
                self._wandb.finish()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"can't write the logs in {self._folder} ({first_line(error)}): "
                "free some space, then use --resume"
            ) from error

    @contextmanager
    def _tracking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._wandb = None
            say(f"warning: W&B failed ({first_line(error)}); the logs stay in {self._folder}")
