"""Why a run should stop. A signal is held until the run can save, unless an env hangs."""

import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import fmean

from ..distributed import process_count, torchrun
from ..envs import Envs
from ..flags import RunArgs
from .meter import Meter

_REASONS = ("", "max_minutes", "stop_at_train_return", "on_evaluation", "stop_at_return")
_SIGNALS = [x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_PATIENCE = 3.0  # seconds that a signal waits for an env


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

    @contextmanager
    def catching_signals(self, leave: Callable[[BaseException], None]) -> Iterator[None]:
        """`leave` saves, if an env is stuck where Python can't interrupt it."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in _SIGNALS:
                    if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:
                        stack.callback(signal.signal, number, signal.signal(number, self._note))
                bell, ear = socket.socketpair()  # which hears a signal before any handler runs
                stack.enter_context(bell).setblocking(False)
                stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(bell.fileno()))
                stack.callback(setattr, self, "leaving", True)
                threading.Thread(target=self._watch, args=(ear, leave), daemon=True).start()
            yield

    def _note(self, number: int, _: object) -> None:
        again, self.signal = self.signal == number == signal.SIGINT, number
        if not self.leaving and (again or self.env_wait > _PATIENCE):
            self.leaving = self.env_wait > 0  # elsewhere, a second Ctrl-C doesn't wait for a save
            raise exit_by_signal(number)

    def _watch(self, ear: socket.socket, leave: Callable[[BaseException], None]) -> None:
        with ear:
            heard = (byte[0] for byte in iter(lambda: ear.recv(1), b""))
            number = next((x for x in heard if x in _SIGNALS), 0)
            while number and not self.leaving and self.env_wait <= _PATIENCE:
                time.sleep(0.1)
        if number and not self.leaving:
            os.kill(os.getpid(), number) if os.name == "posix" else signal.raise_signal(number)
            time.sleep(_PATIENCE)
            if not self.leaving:
                leave(exit_by_signal(number))
                os._exit(128 + number)


def exit_by_signal(number: int) -> BaseException:
    """The exception that ends the program as that signal would have. By default, as Ctrl-C."""
    return KeyboardInterrupt() if number in (0, signal.SIGINT) else SystemExit(128 + number)
