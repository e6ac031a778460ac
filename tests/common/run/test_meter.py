"""What a run measures and shows."""

import subprocess
import sys
import types
from pathlib import Path

from algos import dqn
from common.run import Run, evaluator, folder, meter

import pytest
from helpers import ROOT, brief, metric, train, words


def test_the_logged_speed_leaves_out_evaluations_and_saves(monkeypatch):
    clock = [0.0]  # a step takes one second, and a pause a thousand

    def taking(seconds, function):
        def slowed(*args, **options):
            clock[0] += seconds
            return function(*args, **options)

        return slowed

    monkeypatch.setattr(meter, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(Run, "record", taking(4, Run.record))
    monkeypatch.setattr(evaluator, "play_episodes", taking(1000, evaluator.play_episodes))
    monkeypatch.setattr(folder.Folder, "save", taking(1000, folder.Folder.save))
    train(dqn, num_envs=4, eval_every=64, stop_at_return=1e9)
    assert {round(speed, 3) for _, speed in metric("charts/SPS")} == {1}


def test_progress_shows_after_the_first_thousand_steps(capsys):
    train(dqn, total_timesteps=2000, learning_starts=1990, buffer_size=2000)
    assert "1.00k/2.00k" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_outlives_the_reader_of_its_output():
    process = subprocess.Popen(
        [sys.executable, ROOT / "algos/dqn.py", "--run-dir=run", *words(brief("dqn"))],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    process.stdout.close()
    assert process.wait(300) == 0 and Path("run/result.json").exists()
