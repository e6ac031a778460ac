"""However a run is ended, it saves what it has and says the true cause."""

import shlex
import signal
import sys
from pathlib import Path

from algos import dqn
from common.errors import UserError

import numpy as np
import odd_envs
import pytest
import torch
from helpers import ROOT, brief, checkpoint, python, scripts, train, words
from run_helpers import LOOPS, breaking, train_on

COMMAND = [sys.executable, ROOT / "algos/dqn.py", "--run-dir=run", *words(brief("dqn"))]


@scripts(*LOOPS)
@pytest.mark.parametrize("at, evaluating, step", [(43, False, 168), (3, True, 128)])
def test_an_exception_in_the_env_saves_and_gives_the_resume_command(script, at, evaluating, step):
    with pytest.raises(ZeroDivisionError, match=f"Saved at step {step}. To go on: .* --resume run"):
        breaking(script, at, evaluating=evaluating, eval_every=128 * evaluating)
    assert checkpoint()["step"] == step
    Path("mended").touch()
    assert script.train(script.Args(resume="run"))["steps"] >= 256


@pytest.mark.slow
def test_the_envs_traceback_comes_before_the_resume_command():
    flags = ["--env-id=odd_envs:Breaks", '--env-kwargs={"at": 20}']
    *_, cause, advice = python(*COMMAND[1:], *flags, status=1).splitlines()
    assert cause == "ZeroDivisionError: the solver diverged" and advice.endswith("--resume run")


def test_a_second_ctrl_c_during_the_save_is_not_blamed_on_the_disk(monkeypatch, capsys):
    class Interrupted:
        def __init__(self, file):
            self.flush, self.file = file.flush, file

        def write(self, data):
            if self.file.tell() > 2000:
                signal.raise_signal(signal.SIGINT)
            return self.file.write(data)

    save = torch.save
    monkeypatch.setattr(
        torch, "save", lambda x, file: save(x, Interrupted(file) if x["step"] else file)
    )
    with pytest.raises(KeyboardInterrupt):
        breaking(dqn, 20, "SIGINT", num_envs=1)
    assert "The last checkpoint is of step 0" in capsys.readouterr().err
    assert checkpoint()["step"] == 0 and not list(Path("run").glob("*.partial"))


def test_the_resume_command_runs_for_a_folder_that_starts_with_a_dash():
    with pytest.raises(ZeroDivisionError) as error:
        breaking(dqn, 20, folder="-x")
    assert shlex.split(error.value.__notes__[0])[-2:] == ["--resume", "./-x"]


def test_running_out_of_memory_gets_a_plain_message_and_saves(monkeypatch):
    monkeypatch.setattr(dqn, "update", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match="out of memory: lower.*\nSaved at step 36"):
        train(dqn)


def test_running_out_of_memory_in_an_env_saves(monkeypatch):
    def step(env, action):
        return np.ones(2**60, np.uint8) if Path("run/best.pt").exists() else usual(env, action)

    usual = odd_envs.Plain.step
    monkeypatch.setattr(odd_envs.Plain, "step", step)
    with pytest.raises(UserError, match="out of memory.*\nSaved at step 64"):
        train_on(dqn, "Plain", eval_every=64)
