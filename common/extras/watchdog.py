"""For a simulator that hangs: after a signal, interrupt it, or else save and exit without it."""

import os
import signal
import socket
import threading
import time
from contextlib import ExitStack
from typing import Any

from ..run.leaving import leave
from ..run.stop import PATIENCE, SIGNALS, exit_by_signal


def watch_for_hangs(run: Any, stack: ExitStack) -> None:
    """Until `stack` closes."""
    if threading.current_thread() is threading.main_thread():
        bell, ear = socket.socketpair()  # which hears a signal even if no handler gets to run
        stack.enter_context(bell).setblocking(False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(bell.fileno()))
        stack.callback(setattr, run.stop, "leaving", True)
        threading.Thread(target=_watch, args=(run, ear), daemon=True).start()


def _watch(run: Any, ear: socket.socket) -> None:
    with ear:
        heard = (byte[0] for byte in iter(lambda: ear.recv(1), b""))
        number = next((x for x in heard if x in SIGNALS), 0)
        while number and not run.stop.leaving and run.stop.env_wait <= PATIENCE:
            time.sleep(0.1)
        if number and not run.stop.leaving:
            _interrupt(run, number)
        list(heard)  # a later signal would find the socket closed, and print an error


def _interrupt(run: Any, number: int) -> None:
    # This time the handler raises, which ends any wait that Python can interrupt.
    os.kill(os.getpid(), number) if os.name == "posix" else signal.raise_signal(number)
    time.sleep(PATIENCE)
    if not run.stop.leaving:
        leave(run, exit_by_signal(number))
        os._exit(128 + number)
