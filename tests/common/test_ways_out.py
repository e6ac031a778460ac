"""However a run is ended, it saves what it has and says the true cause."""

import errno
import os
import pty
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from algos import dqn
from common.errors import RunError, UserError

import odd_envs
import pytest
import torch
from helpers import (
    ALL,
    POLICY,
    ROOT,
    brief,
    checkpoint,
    finish,
    flags_of,
    metric,
    mostly_slow,
    needs_box,
    python,
    scripts,
    train,
    wait_for,
    words,
)

COMMAND = [sys.executable, ROOT / "algos/dqn.py", "--run-dir=run", *words(brief("dqn"))]


def breaking(script, at, how="raise", evaluating=False, folder="run", **flags):
    odd_envs.Breaks.made = 0
    kwargs = {"at": at, "how": how, "evaluating": evaluating, "box": needs_box(script)}
    return train(script, folder, env_id="odd_envs:Breaks", env_kwargs=kwargs, **flags)


@scripts(*mostly_slow(*ALL))
@pytest.mark.parametrize("at, evaluating, step", [(43, False, 168), (3, True, 128)])
def test_an_exception_in_the_env_saves_and_gives_the_resume_command(script, at, evaluating, step):
    with pytest.raises(ZeroDivisionError, match=f"Saved at step {step}. To go on: .* --resume run"):
        breaking(script, at, evaluating=evaluating, eval_every=128 * evaluating)
    assert checkpoint()["step"] == step
    Path("mended").touch()
    assert script.train(script.Args(resume="run"))["steps"] >= 256


def test_the_envs_traceback_comes_before_the_resume_command():
    flags = ["--env-id=odd_envs:Breaks", '--env-kwargs={"at": 20}']
    *_, cause, advice = python(*COMMAND[1:], *flags, status=1).splitlines()
    assert cause == "ZeroDivisionError: the solver diverged" and advice.endswith("--resume run")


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


@pytest.mark.slow
def test_a_run_outlives_the_reader_of_its_output():
    process = subprocess.Popen(COMMAND, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    process.stdout.close()
    assert process.wait(300) == 0 and Path("run/result.json").exists()


@scripts(*POLICY, "pqn", "acer")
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
        breaking(dqn, 20, "SIGINT")
    assert "Interrupted before saving. The last checkpoint is of step 0" in capsys.readouterr().err
    assert checkpoint()["step"] == 0 and not list(Path("run").glob("*.partial"))


def test_a_folder_moved_mid_run_is_named_as_the_cause_and_the_work_is_kept():
    with pytest.raises(RunError, match=r"moved or deleted\nSaved at step 64"):
        breaking(dqn, 3, "move", num_envs=1, total_timesteps=64)
    Path("mended").touch()
    assert dqn.train(dqn.Args(resume="run", total_timesteps=80))["steps"] == 80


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


def test_a_folder_that_holds_only_a_config_of_the_users_is_not_taken():
    Path("run").mkdir(), Path("run/config.json").write_text("mine")
    with pytest.raises(UserError, match="not empty"):
        train(dqn)


def test_the_resume_command_runs_for_a_folder_that_starts_with_a_dash():
    with pytest.raises(ZeroDivisionError) as error:
        breaking(dqn, 20, folder="-x")
    assert shlex.split(error.value.__notes__[0])[-2:] == ["--resume", "./-x"]


def test_running_out_of_memory_gets_a_plain_message_and_saves(monkeypatch):
    monkeypatch.setattr(dqn, "update", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match="out of memory: lower.*\nSaved at step 36"):
        train(dqn)


@pytest.mark.slow
def test_sizes_past_the_limits_are_refused_under_a_memory_cap():
    Path("sizes.py").write_text(f"""
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (6 * 10**9,) * 2)
sys.path.insert(0, {str(ROOT)!r})
from tools import cli
for command in sys.argv[1:]:
    sys.argv[1:] = command.split()
    try:
        cli.main()
    except SystemExit as stop:
        assert stop.code == 2
""")
    causes = {
        "dqn --hidden-size 1e6": "--hidden-size must be at most 16,384",
        "c51 --n-atoms 1e9": "--n-atoms must be at most",
        "ddpg --batch-size 1e10": "--batch-size must be at most",
        "a2c --eval-episodes 1e10": "--eval-episodes must be at most",
        "iqn --num-envs 1e6": "--num-envs must be at most",
        "ppo --num-steps 1e9": "--num-steps must be at most",
        "fqf --num-quantiles 1e9": "--num-quantiles must be at most",
        "dqn --train-frequency 1e-9": "--train-frequency must be at least",
        "ppo --env-id Pong --num-steps 1e5": "6.0 GB: lower --num-steps",
        "dqn --env-id Pong --num-envs 1 --buffer-size 1e7": "6.0 GB: lower --buffer-size",
    }
    lines = python("sizes.py", *causes).splitlines()
    assert [cause in line for cause, line in zip(causes.values(), lines, strict=True)] == [
        True
    ] * 10
    assert not Path("runs").exists()
