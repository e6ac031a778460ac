"""A sampling profiler, which says where the time goes and leaves the timed code as it is."""

import inspect
import signal
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

_INTERVAL = 0.002  # seconds between two looks at the stack


class Stopwatch:
    """Charges the main thread's time to the innermost of the named functions that is running."""

    def __init__(self) -> None:
        self.parts: dict[CodeType, str] = {}
        self._spent: dict[str, float] = {}
        self._last = 0.0

    def name(self, part: str, *functions: Callable[..., Any]) -> None:
        self.parts |= {inspect.unwrap(function).__code__: part for function in functions}

    def start(self) -> None:
        self._spent, self._last = {}, time.perf_counter()
        if self.parts:
            signal.signal(signal.SIGALRM, self._look)
            signal.siginterrupt(signal.SIGALRM, False)  # a library's system calls go on
            signal.setitimer(signal.ITIMER_REAL, _INTERVAL, _INTERVAL)

    def stop(self) -> dict[str, float]:
        """The seconds of each part since `start`."""
        signal.setitimer(signal.ITIMER_REAL, 0)
        return dict(self._spent)

    def _look(self, number: int, frame: FrameType | None) -> None:
        # A long call into C delays the look, so all the time since the last one counts.
        before, self._last = self._last, time.perf_counter()
        while frame and frame.f_code not in self.parts:
            frame = frame.f_back
        if frame:
            part = self.parts[frame.f_code]
            self._spent[part] = self._spent.get(part, 0) + self._last - before
