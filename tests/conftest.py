"""`@scripts(...)` runs a test on each script named. `--script=FILE` runs them on your own copy."""

import os
import signal
from pathlib import Path

from tools.scripts import import_script

import pytest
import torch
from helpers import allow_blank_demos

os.environ.update(
    WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true", WANDB_X_DISABLE_MACHINE_INFO="true", SDL_AUDIODRIVER="dummy",
    ORT_DISABLE_TELEMETRY="1",
)  # fmt: skip
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)  # outlive a hang-up, but keep nohup from the runs
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as in a shell's background job
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--script", help="check this copy of a script, and nothing else")


def pytest_configure(config):
    config.addinivalue_line("markers", "scripts(*names): the scripts that a test applies to")
    path = config.getoption("--script")
    if path and not Path(path).is_file():
        raise pytest.UsageError(f"--script: there is no {path}")
    config.users_script = path and import_script(path)


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("scripts"):
        metafunc.parametrize("script", marker.args, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.users_script:
        algo = config.users_script.Args.algo
        tested = [item for item in items if item.get_closest_marker("scripts")]
        items[:] = [item for item in tested if item.callspec.params["script"] == algo]
        if not items:
            raise pytest.UsageError(f"no test for algo = {algo!r}: keep the original's name")


@pytest.fixture
def script(request):
    return allow_blank_demos(request.config.users_script or import_script(request.param))


@pytest.fixture(autouse=True)
def fresh_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        os.environ.pop(name, None)
    torch.manual_seed(0)
    torch.set_num_threads(1)
