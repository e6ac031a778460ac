"""Signals that ask a run to stop, held until it can save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


class Signals:
    number = 0  # written by the handler alone, so that none is lost

    @contextmanager
    def caught(self) -> Iterator[None]:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, self._note))
            yield

    def _note(self, number: int, _: object) -> None:
        if self.number == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C doesn't wait for the checkpoint
        self.number = number


def exit_by_signal(number: int) -> BaseException:
    """The exception that ends the program as that signal would have. By default, as Ctrl-C."""
    return KeyboardInterrupt() if number in (0, signal.SIGINT) else SystemExit(128 + number)
