"""Why a run should stop. Signals are held until it can save."""

import math
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..distributed import largest_over_processes
from ..flags import RunArgs
from ._meter import Meter

_REASONS = ("", "max_minutes", "stop_at_train_return", "on_evaluation", "stop_at_return")


class Stop:
    def __init__(self, args: RunArgs, meter: Meter) -> None:
        self.signal = 0  # written by the handler alone, so that none is lost
        self.reason = ""  # this process's, until `agree`
        self._args, self._meter = args, meter

    @property
    def is_wanted(self) -> bool:
        args, meter = self._args, self._meter
        if (
            args.stop_at_train_return is not None
            and meter.train_return >= args.stop_at_train_return
        ):
            self.reason = self.reason or "stop_at_train_return"
        if meter.minutes >= (args.max_minutes or math.inf):
            self.reason = self.reason or "max_minutes"
        return bool(self.signal or self.reason)

    def agree(self, save: bool = False) -> tuple[int, bool]:
        """Share the reason among the processes. Returns any one's signal, and wish to `save`."""
        reason = _REASONS.index(self.reason) if self.is_wanted else 0
        number, reason, any_saves = largest_over_processes(self.signal, reason, save)
        self.reason = _REASONS[reason]
        return number, bool(any_saves)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name in ("SIGINT", "SIGTERM", "SIGHUP"):
                number = getattr(signal, name, None)
                if not number or threading.current_thread() is not threading.main_thread():
                    continue
                if name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # as by nohup
                    stack.callback(signal.signal, number, signal.signal(number, self._note))
            yield

    def _note(self, number: int, _: object) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C doesn't wait for the checkpoint
        self.signal = number


def exit_by_signal(number: int) -> BaseException:
    """The exception that ends the program as that signal would have. By default, as Ctrl-C."""
    return KeyboardInterrupt() if number in (0, signal.SIGINT) else SystemExit(128 + number)
