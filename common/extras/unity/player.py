"""A Unity player's process and its connection. The player calls, and each call waits for us."""

import atexit
import os
import queue
import signal
import struct
import subprocess
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import RunError, UserError, say
from .. import missing_extra
from .protocol import UNITY_SERVICE, UNITY_VERSION, unity_messages

_ENGINE_CHANNEL = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
_QUALITY_LEVEL = 5
_CAPTURE_FRAME_RATE = 60  # fixes the time step of `Update()`, however long a frame takes


def engine_settings(*, width: int, height: int, time_scale: float, target_frame_rate: int) -> bytes:
    """The side channel's frames for what mlagents-learn sets. Each begins with its number."""
    settings = [
        struct.pack("<iii", 0, width, height),
        struct.pack("<ii", 1, _QUALITY_LEVEL),
        struct.pack("<if", 2, time_scale),
        struct.pack("<ii", 3, target_frame_rate),
        struct.pack("<ii", 4, _CAPTURE_FRAME_RATE),
    ]
    return b"".join(_ENGINE_CHANNEL.bytes_le + struct.pack("<i", len(x)) + x for x in settings)


class Player:
    """Without a `path`, it waits for the editor. `brains` has each behaviour seen so far."""

    def __init__(self, path: Path | None, *, port: int, graphics: bool, timeout: float) -> None:
        try:
            import grpc
        except ImportError as error:
            raise missing_extra("a Unity scene", "unity", "grpcio protobuf pillow") from error

        self.brains: dict[str, Any] = {}
        self._timeout, self._messages = timeout, unity_messages()
        self._calls, self._answers = queue.SimpleQueue[Any](), queue.SimpleQueue[Any]()
        self._process: subprocess.Popen[bytes] | None = None
        self._failure: type[Exception] = UserError  # until the player has introduced itself
        message = self._messages.Message
        method: Any = grpc.unary_unary_rpc_method_handler(
            self._serve, message.FromString, message.SerializeToString
        )
        self._server: Any = grpc.server(
            ThreadPoolExecutor(1),
            [grpc.method_handlers_generic_handler(UNITY_SERVICE, {"Exchange": method})],
            options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", -1)],
        )
        try:
            port = self._server.add_insecure_port(f"127.0.0.1:{port}")
        except RuntimeError:
            raise UserError(f"port {port} is taken: stop the trainer that has it") from None
        self._server.start()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        atexit.register(self.close)
        try:
            if path:
                self._launch(path, port, graphics)
            else:
                say(f"Waiting for the Unity editor on port {port}: press Play")
        except BaseException:
            self.close()
            raise

    def greet(self, seed: int) -> None:
        version = self._next_call().hello.version
        if version.split(".")[0] != UNITY_VERSION.split(".")[0]:
            raise UserError(
                f"the player speaks protocol {version!r}, and plainrl {UNITY_VERSION}: "
                "build it with ML-Agents 1.0 or later"
            )
        skills = dict.fromkeys(self._messages.Skills.DESCRIPTOR.fields_by_name, True)
        welcome = {"seed": seed, "version": UNITY_VERSION, "package": "plainrl", "areas": 1}
        self._answer(welcome=welcome | {"skills": skills})
        self._next_call()
        self._failure = RunError

    def exchange(self, **step: Any) -> list[tuple[str, Any]]:
        """Answer with an `Input`'s fields. Returns the next call's agents, and their behaviours."""
        self._answer(step=step)
        output = self._next_call()
        self.brains |= {brain.name: brain for brain in output.hello.brains}
        return [(x.name, agent) for x in output.step.behaviours for agent in x.value.agents]

    def close(self) -> None:
        atexit.unregister(self.close)
        for _ in range(2):  # for a call that waits, and for one on its way
            self._answers.put(self._messages.Message(header={"status": 400}))
        self._server.stop(1).wait()
        if process := self._process:
            self._process = None
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
            if hasattr(os, "killpg"):  # with whatever it has started
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait()
        self._log.close()

    def _launch(self, path: Path, port: int, graphics: bool) -> None:
        program = next(path.glob("Contents/MacOS/*"), path).resolve()
        flags = ["--mlagents-port", str(port), "-logFile", "-"]
        try:
            self._process = subprocess.Popen(
                [program, *flags, *([] if graphics else ["-nographics", "-batchmode"])],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # so that Ctrl-C lets the run save first
            )
        except OSError as error:
            raise UserError(
                f"can't start the Unity player {path} ({error.strerror}): give a build's program, "
                "with the right to execute it"
            ) from None

    def _serve(self, call: Any, _: Any) -> Any:
        self._calls.put(call)
        return self._answers.get()

    def _answer(self, **fields: Any) -> None:
        self._answers.put(self._messages.Message(header={"status": 200}, input=fields))

    def _next_call(self) -> Any:
        deadline = time.monotonic() + self._timeout
        while True:
            with suppress(queue.Empty):
                if (call := self._calls.get(timeout=0.1)).header.status == 200:
                    return call.output
                raise self._failed("has quit")
            if self._process and self._process.poll() is not None:
                raise self._failed(f"died, with exit code {self._process.returncode}")
            if time.monotonic() > deadline:
                raise self._failed(
                    f"was silent for {self._timeout:g} seconds: see that its agents' Behavior Type "
                    "is Default, or raise timeout in --env-kwargs"
                )

    def _failed(self, how: str) -> Exception:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 300))
        last = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return self._failure(". Its log ends: ".join([f"the Unity player {how}", *last]))
