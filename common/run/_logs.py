"""A run's measurements, written to metrics.csv and TensorBoard."""

import csv
import io
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from ..checkpoints import explaining_writes, replacing
from ..errors import UserError
from ..metrics import COLUMNS, read_metrics


def _lock(file: IO[Any], folder: Path) -> None:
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


def check_unlocked(folder: Path) -> None:
    if (path := folder / "metrics.csv").is_file() and not path.is_symlink():
        with suppress(OSError), path.open("r+b") as file:
            _lock(file, folder)


class Logs:
    def __init__(self, folder: Path, step: int) -> None:
        """Open the logs at `step`, dropping what a killed run measured after its checkpoint."""
        self._path = path = folder / "metrics.csv"
        self._latest: dict[str, int] = {}
        self._rows = io.StringIO()  # until `flush`, so that the file ends on a whole row
        self._csv = csv.writer(self._rows, lineterminator="\n")
        header, rows = read_metrics(path) if path.is_file() else (COLUMNS, [])
        rows = [row for row in rows if row.step <= step]
        self._blanks = [""] * (len(header) - len(COLUMNS))
        self._csv.writerows([header, *(row.cells for row in rows)])
        check_unlocked(folder)
        with replacing(path) as file:  # a new file, since the old one may be a link
            file.write(self._take_rows())
        with explaining_writes(path), ExitStack() as stack:
            self._file = stack.enter_context(path.open("ab"))
            _lock(self._file, folder)
            # TensorBoard's files are rebuilt from the table, so that the two always agree.
            for events in folder.glob("events.out.tfevents.*"):
                events.unlink()
            # SummaryWriter would wake a thread and reopen the file for each short episode.
            events = folder / f"events.out.tfevents.{time.time():.6f}"
            self._board = RecordWriter(stack.enter_context(events.open("xb")))
            self._add_event(file_version="brain.Event:2")
            self._add_event(step=0, session_log={"status": SessionLog.START})  # forget older files
            for row in rows:
                self._add_scalar(row.name, row.value, row.step)
            stack.pop_all()

    def write(self, step: int, seconds: float, values: dict[str, float]) -> None:
        with explaining_writes(self._path):
            for name, value in values.items():
                if self._latest.get(name) != step:
                    self._csv.writerow(
                        [step, f"{seconds:.2f}", name, f"{value:.10g}", *self._blanks]
                    )
                    self._add_scalar(name, value, step)

    def flush(self) -> None:
        with explaining_writes(self._path):
            self._file.write(self._take_rows())
            self._file.flush()
            self._board.flush()

    def close(self) -> None:
        for finish in (
            lambda: self._file.write(self._take_rows()),
            self._board.close,
            self._file.close,
        ):
            with suppress(OSError):  # a full disk has been reported by now
                finish()

    def _take_rows(self) -> bytes:
        text = self._rows.getvalue()
        self._rows.seek(0)
        self._rows.truncate()
        return text.encode()

    def _add_event(self, **fields: Any) -> None:
        self._board.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def _add_scalar(self, name: str, value: float, step: int) -> None:
        self._add_event(step=step, summary={"value": [{"tag": name, "simple_value": value}]})
        self._latest[name] = step
