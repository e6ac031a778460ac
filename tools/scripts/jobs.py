"""One run of a sweep: its command, its folder and how it ended."""

import itertools
import sys
import time
from pathlib import Path
from typing import NamedTuple


class Job(NamedTuple):
    script: Path
    flags: list[str]
    folder: Path

    @property
    def log(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.log")

    @property
    def finished(self) -> bool:
        return (self.folder / "result.json").exists()

    def flag(self, name: str, default: str) -> str:
        """The last value that the run is given for a flag."""
        words = [part for word in self.flags for part in word.split("=", 1)]
        return [default, *(after for word, after in itertools.pairwise(words) if word == name)][-1]

    def command(self) -> list[str]:
        where = "--resume" if (self.folder / "checkpoint.pt").exists() else "--run-dir"
        return [sys.executable, str(self.script), *self.flags, f"{where}={self.folder}"]

    def number(self, name: str, default: int) -> int:
        """As `flag`. The script will say what is wrong with a value that is no count."""
        return int(text) if (text := self.flag(name, "")).isdecimal() else default

    def make_way(self) -> None:
        """A run with no checkpoint can't go on, so it starts again. What it left is kept."""
        if self.folder.exists() and not (self.folder / "checkpoint.pt").exists():
            aside = self.folder.parent / "no-checkpoint"
            aside.mkdir(exist_ok=True)
            self.folder.rename(aside / f"{self.folder.name}__{time.time_ns()}")

    def failure(self, status: int) -> str:
        """What went wrong, if anything did."""
        if self.finished and not status:
            return ""
        last = ["", *self.log.read_text(errors="replace").strip().splitlines()][-1]
        return f"FAILED with status {status} ({last})"
