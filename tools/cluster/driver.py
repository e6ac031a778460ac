"""Talking to Ray from a process of its own, since Ray ends the process whose node it has lost."""

import multiprocessing
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from common.errors import RunError, UserError
from tools.cluster.connection import Cluster, check_address

_LOST = "lost the Ray cluster, or its node on this host"


class Driver:
    """Runs `work(cluster, pipe, *args)` there. Its errors are raised here, by `receive`."""

    def __init__(self, address: str | None, cores: int, work: Callable[..., None], *args: Any):
        check_address(address)
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, address, cores, work, args))
        self._process.start()
        theirs.close()
        try:
            self.receive()  # that it has connected
        except BaseException:
            self.close()
            raise

    def send(self, message: Any) -> None:
        with suppress(OSError):  # `receive` will tell why
            self._pipe.send(message)

    def receive(self, stopping: Callable[[], bool] = lambda: False) -> Any:
        """The next message, or None if `stopping` says so first."""
        try:
            while not self._pipe.poll(0.2):
                if stopping():
                    return None
                if not self._process.is_alive():  # Ray's processes may hold its end of the pipe
                    raise EOFError
            message = self._pipe.recv()
        except (EOFError, OSError):
            raise RunError(_LOST) from None
        if isinstance(message, Exception):
            raise message
        return message

    def close(self) -> None:
        """Leaving Ray ends the actors, and a private Ray too."""
        self._process.terminate()
        self._process.join(30)
        self._process.kill()
        self._process.join()


def _serve(pipe: Any, address: str | None, cores: int, work: Any, args: tuple[Any, ...]) -> None:
    for name in {"SIGINT", "SIGHUP"}.intersection(dir(signal)):  # those are for the run, to save
        signal.signal(getattr(signal, name), lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with suppress(EOFError, BrokenPipeError, ConnectionResetError):  # the run has gone
        try:
            with Cluster(address, cores) as cluster:
                pipe.send("connected")
                try:
                    work(cluster, pipe, *args)
                except (RunError, RuntimeError) as error:
                    pipe.send(error)  # before leaving Ray, which can take long
        except UserError as error:
            pipe.send(error)
