"""Signals, the time limit and training scores stop a run at a step that it can save."""

import os
import pty
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

from algos import dqn
from common.errors import UserError

import pytest
from helpers import (
    ROOT,
    brief,
    checkpoint,
    finish,
    flags_of,
    is_learning,
    metric,
    needs_box,
    scripts,
    start,
    train,
    wait_for,
    words,
)
from run_helpers import LOOPS, breaking

ENDLESS = [ROOT / "algos/dqn.py", "--run-dir=a run", *words(brief("dqn")), "--total-timesteps=1e9"]


COMMAND = [sys.executable, ROOT / "algos/dqn.py", "--run-dir=run", *words(brief("dqn"))]


@pytest.mark.slow
def test_a_signal_saves_and_prints_a_resume_command_that_works():
    process = start(sys.executable, *ENDLESS)
    wait_for(lambda: is_learning("a run"), process)
    with pytest.raises(UserError, match="another process is training"):
        dqn.train(dqn.Args(resume="a run"))
    process.send_signal(signal.SIGINT)
    output = finish(process, 130)
    command, step = shlex.split(output.split("To go on: ")[1]), checkpoint("a run")["step"]
    assert "Traceback" not in output and step >= 1000
    assert command == ["python", str(ENDLESS[0]), "--resume", "a run"]
    assert dqn.train(dqn.Args(resume="a run", total_timesteps=step + 64))["steps"] == step + 64


def test_a_signal_that_arrives_while_the_processes_confer_is_not_lost(monkeypatch):
    signals = [signal.SIGTERM]

    def largest(values):
        while signals:
            signal.raise_signal(signals.pop())
        return values

    monkeypatch.setattr("common.run.stop.process_count", lambda: 2)
    monkeypatch.setattr("common.run.stop.torchrun", lambda: Mock(largest=largest))
    with pytest.raises(SystemExit, match="143"):
        train(dqn)
    assert checkpoint()["step"] == 4


def test_a_hang_up_saves_unless_the_run_was_started_to_ignore_it():
    with pytest.raises(SystemExit, match="129"):
        breaking(dqn, 20, "SIGHUP")
    assert checkpoint()["step"] == 80
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert breaking(dqn, 20, "SIGHUP", folder="nohup")["steps"] == 256
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.slow
def test_a_closed_terminal_saves():
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    process = subprocess.Popen([*COMMAND, "--total-timesteps=1e9"], **streams)
    os.close(theirs)
    wait_for(lambda: Path("run/checkpoint.pt").exists() and metric("losses/loss"), process)
    os.close(ours)
    process.send_signal(signal.SIGHUP)
    finish(process, 129)
    assert checkpoint()["step"] >= 1000


@scripts("ppo", "pqn", "acer")
def test_a_signal_or_the_time_limit_ends_a_long_rollout_at_once(script):
    flags = {"num_steps": 1_000_000, "total_timesteps": 10**9} | flags_of(script, buffer_size=5e6)
    with pytest.raises(SystemExit, match="143"):
        breaking(script, 20, "SIGTERM", **flags)
    assert checkpoint()["step"] == 80
    result = train(script, "late", max_minutes=0.005, **flags)
    assert result["stop_reason"] == "max_minutes" and result["steps"] < 10**6


@scripts("ppo", "pqn")
def test_a_signal_ends_a_long_update_at_once(script, monkeypatch):
    calls = []
    monkeypatch.setattr(
        script, "update", lambda *_: calls.append(signal.raise_signal(signal.SIGTERM)) or {}
    )
    with pytest.raises(SystemExit, match="143"):
        train(script, update_epochs=100)
    assert len(calls) == 1 and checkpoint()["step"] == 32


def test_a_time_limit_stops_the_run():
    result = train(dqn, total_timesteps=10**9, max_minutes=0.005)
    assert result["stop_reason"] == "max_minutes" and checkpoint()["step"] == result["steps"]
    dqn.train(dqn.Args(resume="run", total_timesteps=result["steps"] + 8))
    assert checkpoint()["args"]["max_minutes"] is None  # the limit was that command's


@scripts(*LOOPS)
def test_training_scores_stop_a_run_once_there_are_a_hundred(script):
    env = {"env_id": "toy_envs:Counter-v0", "env_kwargs": {"box": needs_box(script)}}
    assert train(script, stop_at_train_return=2.0, total_timesteps=128, **env)["steps"] == 128
    result = script.train(script.Args(resume="run", total_timesteps=999))  # 64 episodes carry over
    assert (result["steps"], result["stop_reason"]) == (200, "stop_at_train_return")
    result = script.train(script.Args(resume="run", total_timesteps=264, stop_at_train_return=2.1))
    assert result["stop_reason"] == "total_timesteps"
