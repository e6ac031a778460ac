"""Starting a private Ray or joining a cluster, and waiting on it in a way that can end."""

import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from common.errors import RunError, UserError, first_line
from common.extras import missing_extra

_PATIENCE = 20  # seconds for the cluster's head to answer
_PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}  # loopback, a token
_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}
_HOMES = ("HOME", "USERPROFILE")


class Cluster:
    """Use it in a `with` block. Without an `address`, it is a new Ray with room for `cores`."""

    def __init__(self, address: str | None, cores: int = 1) -> None:
        check_address(address)
        variables = _search_path()  # for Ray's workers
        options: dict[str, Any] = {"address": address, "runtime_env": {"env_vars": variables}}
        with ExitStack() as stack:
            stack.enter_context(patch.dict(os.environ, _NO_REPORTS))
            if address is None:
                options |= {"address": "local", "num_cpus": cores, "num_gpus": 0}
                variables |= {name: os.environ[name] for name in _HOMES if name in os.environ}
                os.environ |= _PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
                home = stack.enter_context(tempfile.TemporaryDirectory())
                stack.enter_context(_asking_no_cloud(home))
            try:
                import ray
            except ImportError as error:
                raise missing_extra("this command", "ray", "ray") from error
            self.ray: Any = ray
            stack.callback(ray.shutdown)
            on_sigterm = signal.getsignal(signal.SIGTERM)  # which Ray takes over
            try:
                self.ray.init(**options, include_dashboard=False, logging_level=logging.ERROR)
            except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
                raise UserError(f"can't start or join Ray: {first_line(error)}") from error
            signal.signal(signal.SIGTERM, on_sigterm)
            self.address = address or ray.get_runtime_context().gcs_address
            self._cleanup = stack.pop_all()

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def has_answered(self, calls: list[Any]) -> bool:
        """Wait a second at most, so that the caller can notice Ctrl-C."""
        if not self.ray.wait(calls, num_returns=len(calls), timeout=1)[1]:
            return True
        self.check()
        return False

    def check(self) -> None:
        if problem := _unreachable(self.address):
            raise RunError(f"lost the Ray cluster at {self.address} ({problem})")


def check_address(address: str | None) -> None:
    if address is not None and (problem := _unreachable(address)):
        raise UserError(f"no Ray answers at --address {address} ({problem})")


def why(error: Exception) -> str:
    """The end of the traceback that Ray has brought from another process."""
    return str(error).strip().splitlines()[-1]


def _unreachable(address: str) -> str:
    """Why nothing answers there, if so. Ray itself would try for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _PATIENCE).close()
    except ValueError:
        return "give the head's HOST:PORT, such as 10.0.0.1:6379"
    except OSError as error:
        return error.strerror or first_line(error)
    return ""


def _search_path() -> dict[str, str]:
    """Ray's processes look for a checkout and for the user's modules where this one does."""
    folders = (Path(folder).resolve() for folder in [*sys.path, os.getcwd()])
    pythons = {Path(sys.prefix).resolve(), Path(sys.base_prefix).resolve()}
    own = [str(folder) for folder in folders if not pythons.intersection(folder.parents)]
    return {"PYTHONPATH": os.pathsep.join(dict.fromkeys(own))}


def _asking_no_cloud(home: str) -> AbstractContextManager[Any]:
    """A new Ray asks the clouds' metadata services where it is, unless its home has this file."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return patch.dict(os.environ, dict.fromkeys(_HOMES, home), PYTHONUSERBASE=site.getuserbase())
