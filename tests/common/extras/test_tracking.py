"""--track sends the metrics and nothing else, and its failure costs nothing."""

import json
import socket
import sys
from pathlib import Path
from unittest.mock import Mock

from algos import dqn

import pytest
from helpers import ROOT, brief, python, train, words
from run_helpers import edit_config


def test_without_track_nothing_touches_the_network(monkeypatch):
    # They note each call and raise nothing, since a run outlives W&B's errors.
    monkeypatch.setattr(socket, "socket", sockets := Mock())
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    train(dqn)
    assert not sockets.mock_calls and not wandb.mock_calls
    train(dqn, "tracked", track=True)
    assert wandb.init.called


@pytest.mark.slow
def test_track_sends_the_metrics_to_wandb():
    python(ROOT / "algos/dqn.py", "--track", "--run-dir=run", *words(brief("dqn")))
    record = next(Path("run/wandb").glob("offline-run-*/*.wandb")).read_bytes()
    assert b"eval/episodic_return" in record and b"global_step" in record
    assert b"preset control" not in record  # the console
    name = socket.gethostname().encode()
    assert bytes([len(name)]) + name not in record  # as a protobuf holds a string
    assert not list(Path("run/wandb").glob("offline-run-*/files/*"))  # packages, code and machine


@pytest.mark.parametrize("broken", ["init", "log", "finish"])
def test_wandb_failing_costs_no_local_result(broken, monkeypatch, capsys):
    class Service:
        def __getattr__(self, name):
            if name == broken:
                raise ConnectionError("logged out")
            return lambda *_, **__: self

    monkeypatch.setitem(sys.modules, "wandb", Service())
    train(dqn, track=True)
    assert json.loads(Path("run/result.json").read_text())["steps"] == 256
    assert capsys.readouterr().err.count("W&B failed (logged out)") == 1


def test_tracking_can_be_turned_off_in_config_json(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    train(dqn, track=True, total_timesteps=8)
    edit_config(track=False)
    dqn.train(dqn.Args(resume="run"))
    assert wandb.init.call_count == 1
