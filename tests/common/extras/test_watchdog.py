"""An env that hangs can't keep a signal from saving the run and ending it."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

from algos import dqn
from tools.scripts import import_script

import pytest
from helpers import ROOT, brief, checkpoint, finish, start, wait_for, words
from run_helpers import living_env_processes, train_on

SAVED_AT = {"step": 76, "reset": 76, "first reset": 0, "evaluation": 128, "opening": 128}
TERM, ONCE, TWICE = [signal.SIGTERM], [signal.SIGINT], [signal.SIGINT] * 2


def signal_once_hung(pid, numbers):
    deadline = time.monotonic() + 300
    while not Path("hung").exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    for number in numbers:
        time.sleep(0.05)
        os.kill(pid, number)


@pytest.mark.parametrize(
    "algo, where, numbers, closes",
    [
        ("dqn", "step", TERM, True),
        ("ppo", "step", ONCE, True),
        ("vqn", "step", TWICE, True),
        ("dqn", "reset", ONCE, True),
        ("dqn", "first reset", TERM, True),
        ("dqn", "evaluation", TERM, True),
        ("ppo", "evaluation", TWICE, True),
        ("dqn", "opening", TERM, True),
        ("dqn", "step", TERM, False),
    ],
)
def test_a_signal_interrupts_an_env_that_sleeps(algo, where, numbers, closes, monkeypatch, capsys):
    monkeypatch.setattr("common.run.stop.PATIENCE", 0.5)
    monkeypatch.setattr("common.extras.watchdog.PATIENCE", 1.5)
    monkeypatch.setattr("common.extras.own_envs._SECONDS_TO_CLOSE", 0.1)
    threading.Thread(target=signal_once_hung, args=(os.getpid(), numbers), daemon=True).start()
    kwargs = {"where": where, "closes": closes}
    with pytest.raises(SystemExit if numbers == TERM else KeyboardInterrupt):
        train_on(import_script(algo), "Hangs", env_kwargs=kwargs, eval_every=128)
    assert time.time() - Path("hung").stat().st_mtime < 12
    assert checkpoint()["step"] == SAVED_AT[where]
    assert f"Saved at step {SAVED_AT[where]}. To go on: " in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "where, in_c, workers, numbers",
    [
        ("evaluation", True, 0, TERM),
        ("step", True, 2, ONCE),
    ],
)
def test_a_run_saves_and_exits_without_an_env_that_no_signal_reaches(where, in_c, workers, numbers):
    kwargs = json.dumps({"where": where, "in_c": in_c})
    flags = {"env_id": "odd_envs:Hangs", "env_kwargs": kwargs, "env_workers": workers}
    flags |= brief(dqn) | {"run_dir": "run", "eval_every": 128}
    process = start(sys.executable, ROOT / "algos/dqn.py", *words(flags))
    wait_for(Path("hung").exists, process)
    signal_once_hung(process.pid, numbers)
    output = finish(process, 128 + numbers[0])
    assert time.time() - Path("hung").stat().st_mtime < 30
    assert checkpoint()["step"] == SAVED_AT[where] and not living_env_processes()
    assert output.count("To go on: ") == 1 and output.endswith("--resume run\n"), output
    assert "Traceback" not in output and "Exception" not in output, output
