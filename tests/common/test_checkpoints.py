"""A file is whole or absent, and a failed write names its cause."""

import errno
import os
from pathlib import Path

from algos import dqn
from common.errors import RunError, UserError

import pytest
import torch
from helpers import ROOT, checkpoint, python, train


@pytest.mark.slow
def test_kill_9_in_the_middle_of_a_save_leaves_the_last_checkpoint_whole():
    train(dqn)
    Path("die.py").write_text(f"""
import os, sys, torch
sys.path.insert(0, {str(ROOT)!r})
from algos import dqn
def save_half(content, file):
    file.write(b"half a checkpoint"), file.flush(), os.kill(os.getpid(), 9)
torch.save = save_half
dqn.train(dqn.Args(resume="run", total_timesteps=512))
""")
    python("die.py", status=-9)
    assert checkpoint()["step"] == 256
    assert dqn.train(dqn.Args(resume="run"))["steps"] == 512
    assert not list(Path("run").glob("*.partial"))


def test_a_full_disk_leaves_the_last_checkpoint_whole(monkeypatch):
    def fill_up(content, file):
        file.write(b"half a checkpoint")
        raise OSError(errno.ENOSPC, "No space left on device")

    train(dqn)
    monkeypatch.setattr(torch, "save", fill_up)
    with pytest.raises(RunError, match="No space left.*--resume"):
        dqn.train(dqn.Args(resume="run", total_timesteps=512))
    assert checkpoint()["step"] == 256 and not list(Path("run").glob("*.partial"))


@pytest.mark.parametrize("number", [errno.EACCES, errno.EROFS])
def test_a_read_only_folder_is_named_as_the_cause(number, monkeypatch):
    def read_only(path, mode="r", *args, **options):  # as root, no mode would stop a write
        if set(mode) & set("wxa+"):
            raise OSError(number, os.strerror(number))
        return real_open(path, mode, *args, **options)

    train(dqn)
    real_open = Path.open
    monkeypatch.setattr(Path, "open", read_only)
    with pytest.raises(UserError, match="read-only") as refusal:
        dqn.train(dqn.Args(resume="run", total_timesteps=512))
    assert "space" not in str(refusal.value)


def test_after_a_full_disk_at_the_first_checkpoint_the_same_command_works(monkeypatch):
    def fill_up(content, file):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="the same command"):
        patch.setattr(torch, "save", fill_up)
        train(dqn)
    with pytest.raises(UserError, match="its first command"):
        dqn.train(dqn.Args(resume="run"))
    assert train(dqn)["steps"] == 256
