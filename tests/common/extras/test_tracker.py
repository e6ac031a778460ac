"""What --track asks of W&B, whose package is a stand-in here."""

import sys
from unittest.mock import Mock

from algos import dqn

import pytest
from helpers import train_briefly


def test_wandb_never_prompts(monkeypatch, capsys):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock(login=Mock(return_value=False)))
    assert train_briefly(dqn, track=True)["steps"] == 64 and not wandb.init.called
    assert wandb.login.call_args.kwargs["prompt"] is False
    assert "run wandb login" in capsys.readouterr().err


def test_wandb_hears_of_a_crash(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    train_briefly(dqn, "fine", track=True)
    with pytest.raises(ZeroDivisionError):
        train_briefly(dqn, env_id="odd_envs:Breaks", env_kwargs={"at": 9}, track=True)
    calls = wandb.init.return_value.finish.call_args_list
    assert [call.kwargs["exit_code"] for call in calls] == [0, 1]
