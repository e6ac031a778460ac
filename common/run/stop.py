"""Why a run should stop. A signal is held until the run can save, unless an env hangs."""

import math
import signal
import threading
import time
from contextlib import ExitStack
from statistics import fmean

from ..distributed import process_count, torchrun
from ..envs import Envs
from ..flags import RunArgs
from .meter import Meter

_REASONS = ("", "max_minutes", "stop_at_train_return", "on_evaluation", "stop_at_return")
SIGNALS = [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")]
PATIENCE = 3.0  # seconds that a signal waits for an env


class Stop:
    def __init__(self, args: RunArgs, meter: Meter, envs: list[Envs]) -> None:
        self.signal = 0  # written by the handler alone, so that none is lost
        self.reason = ""  # this process's, until `agree`
        self.leaving = False  # once the run is saving on its way out, which nothing interrupts
        self._args, self._meter, self._envs = args, meter, envs

    @property
    def is_wanted(self) -> bool:
        goal, scores = self._args.stop_at_train_return, self._meter.scores
        if goal is not None and len(scores) == 100 and fmean(scores) >= goal:
            self.reason = self.reason or "stop_at_train_return"
        if self._meter.minutes >= (self._args.max_minutes or math.inf):
            self.reason = self.reason or "max_minutes"
        return bool(self.signal or self.reason)

    @property
    def env_wait(self) -> float:
        """For how long an env has had control. No update is half done then, so the run can save."""
        starts = [envs.waiting_since for envs in self._envs]
        return max((time.monotonic() - x + 1e-9 for x in starts if x is not None), default=0.0)

    def agree(self, save: bool = False) -> tuple[int, bool]:
        """Share the reason among the processes. Returns any one's signal, and wish to `save`."""
        own = _REASONS.index(self.reason) if self.is_wanted else 0, self.signal, save
        reason, number, any_saves = torchrun().largest(own) if process_count() > 1 else own
        self.reason = _REASONS[reason]
        return number, bool(any_saves)

    def catch_signals(self, stack: ExitStack) -> None:
        """Until `stack` closes. A hang-up that is ignored, as under nohup, stays so."""
        for number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, self._note))

    def _note(self, number: int, _: object) -> None:
        again, self.signal = self.signal == number == signal.SIGINT, number
        if not self.leaving and (again or self.env_wait > PATIENCE):
            self.leaving = self.env_wait > 0  # elsewhere, a second Ctrl-C doesn't wait for a save
            raise exit_by_signal(number)


def exit_by_signal(number: int) -> BaseException:
    """The exception that ends the program as that signal would have. By default, as Ctrl-C."""
    return KeyboardInterrupt() if number in (0, signal.SIGINT) else SystemExit(128 + number)
