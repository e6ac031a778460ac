"""Mistakes, signals and crashes: each ends clearly, and loses nothing."""

import errno
import json
import shlex
import signal
import sys
from pathlib import Path

from algos import dqn, ppo
from common.errors import RunError, UserError
from tools import cli

import pytest
import torch
from helpers import (
    ALL,
    ROOT,
    brief,
    checkpoint,
    finish,
    is_learning,
    mostly_slow,
    needs_box,
    python,
    scripts,
    start,
    train,
    wait_for,
    words,
)

ENDLESS = [ROOT / "algos/dqn.py", "--run-dir=a run", *words(brief("dqn")), "--total-timesteps=1e9"]


def refusal(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["plainrl", *shlex.split(command)])
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        cli.main()
    message = capsys.readouterr().err
    assert stop.value.code == 2 and len(message.splitlines()) <= 2, message
    return message


@pytest.mark.parametrize(
    "command, cause",
    [
        ("dqn --env-id Pogn", "game Pong"),
        ("dqn --env-id Pong-v4", "ALE/Pong-v5"),
        ("dqn --env-id LunarLander-v2", "LunarLander-v3"),
        ("dqn --env-id nowhere:Env-v0", "nowhere"),
        ("dqn --env-id ./my_envs.py:Env-v0", "module's name"),
        ("dqn --start-e 0.5 --exploration-steps 9", "within the warm-up"),
        ("ddpg --preset paper --exploration-noise 0.9", "within the warm-up"),
        ("dqn --compile --device cpu", "C++ compiler"),
        ("dqn --env-id Pendulum-v1", "use a2c, acktr, ddpg"),
        ("ddpg --env-id CartPole-v1", "c51, dqn"),
        (
            """ddpg --env-id toy_envs:Random-v0 --env-kwargs '{"actions": "unbounded"}'""",
            "a2c, acktr, gail or ppo",
        ),
        ("dqn --env-kwargs gravity=3", "JSON"),
        ("""dqn --env-kwargs '{"gravity": 3}'""", "gravity"),
        ("""dqn --env-id Pong --env-kwargs '{"noop_max": -1}'""", "noop_max"),
        ("dqn --gamma 1.5", "--gamma"),
        ("dqn --learning-rate nan", "--learning-rate"),
        ("dqn --n-step 0", "--n-step"),
        ("dqn --seed -1", "--seed"),
        ("dqn --total-timesteps 1.5", "whole number"),
        ("dqn --buffer-size 10", "--buffer-size"),
        ("dqn --env-id Pong --num-envs 1 --buffer-size 1e9", "GB"),
        ("dqn --device cuda:99", "choose from cpu"),
        ("dqn --preset fast", "control, pixels"),
        ("dqn --preset paper", "no settings for vectors"),
        ("dqn --network nature", "--network"),
        ("dqn --per-alpha 0.7", "without --per"),
        ("dqn --noisy --end-e 0.1", "with --noisy"),
        ("dqn --terminal-on-life-loss", "outside Atari"),
        ("dqn --stop-at-return 5 --eval-every 0", "--stop-at-return"),
        ("dqn --resume nowhere", "not a run's folder"),
        ("mdqn --double", "--double"),
        ("iqn --munchausen --double", "no maximum"),
        ("fqf --munchausen --double", "no maximum"),
        ("c51 --v-min 3 --v-max 3", "--v-min"),
        ("ppo --num-envs 1 --num-steps 5 --num-minibatches 4", "--num-minibatches"),
        ("dqn --gamma much", "--gamma must be a finite number"),
        ("dqn --optimizer sgd", "adam or rmsprop"),
        ("dqn --learningrate 1", "did you mean --learning-rate?"),
        ("plot . --x days", "steps or time"),
        ("sweep --algos dqn --seeds 1 two", "--seeds must be a whole number"),
        ("fork dqn mine.txt", ".py"),
        ("fork dqn random.py", "would hide the module"),
        ("fork dqn torch.py", "would hide the module"),
        ("nonesuch", "unknown command"),
        ("play nowhere --bogus 3", "unknown argument --bogus"),
        ("play nowhere --env-kwargs n=9", "--env-kwargs must be a JSON object"),
        ("play nowhere", "there is no nowhere"),
        ("play nowhere --video a.avi", ".mp4"),
        ("plot nowhere", "no run"),
        ("plot . --out a.bmp", ".png"),
        ("sweep --algos nonesuch", "no script"),
        ("sweep --algos dqn --vary gamma", "FLAG=VALUE"),
        ("sweep --algos dqn -- --seed 3", "--seeds"),
        ("export nonesuch", "no script"),
        ("bench --cases nonesuch", "choose from"),
    ],
)
def test_a_mistake_gets_its_cause_and_leaves_no_folder(command, cause, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert cause in refusal(command, monkeypatch, capsys)
    assert not list(Path().iterdir())


def test_a_missing_extra_names_what_to_install():
    Path("Box2D.py").write_text("raise ImportError")
    output = python(ROOT / "algos/dqn.py", "--env-id=LunarLander-v3", status=2, PYTHONPATH=".")
    assert output.count("\n") == 1 and 'pip install "gymnasium[box2d]"' in output


def test_a_run_is_never_overwritten_or_changed_by_a_resume(monkeypatch, capsys):
    train(dqn)
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    for command, cause in [
        ("dqn --run-dir run", "not empty"),
        ("dqn --resume run --gamma 0.5", "can't change"),
        ("dqn --resume run --total-timesteps 8", "at step 256"),
        ("ppo --resume run", "belongs to dqn"),
    ]:
        assert cause in refusal(command, monkeypatch, capsys)
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_damaged_and_foreign_checkpoints_are_refused():
    train(dqn)
    whole = Path("run/checkpoint.pt").read_bytes()
    weights = checkpoint()["parts"]["agent"]["torso.layers.0.weight"].numpy().tobytes()
    Path("cut.pt").write_bytes(whole[:-100])
    Path("flipped.pt").write_bytes(whole.replace(weights, weights[::-1]))
    torch.save({"weights": torch.ones(1)}, "foreign.pt")
    torch.save(checkpoint() | {"format": 2}, "newer.pt")
    torch.save(checkpoint() | {"step": Trap()}, "code.pt")
    causes = {"foreign.pt": "not written by plainrl", "newer.pt": "upgrade"}
    for name in ("cut.pt", "flipped.pt", "code.pt", *causes):
        with pytest.raises(UserError, match=causes.get(name, "damaged")):
            dqn.load(name)
    assert not Path("sprung").exists()
    with pytest.raises(UserError, match="belongs to dqn"):
        ppo.load("run")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_prints_a_resume_command_that_works(number):
    process = start(sys.executable, *ENDLESS)
    wait_for(lambda: is_learning("a run"), process)
    with pytest.raises(UserError, match="another process is training"):
        dqn.train(dqn.Args(resume="a run"))
    process.send_signal(number)
    output = finish(process, 128 + number)
    command, step = shlex.split(output.split("To go on: ")[1]), checkpoint("a run")["step"]
    assert "Traceback" not in output and step >= 1000
    assert command == ["python", str(ENDLESS[0]), "--resume", "a run"]
    assert dqn.train(dqn.Args(resume="a run", total_timesteps=step + 64))["steps"] == step + 64


def test_a_signal_that_arrives_while_the_processes_confer_is_not_lost(monkeypatch):
    signals = [signal.SIGTERM]

    def confer(*values):
        while signals:
            signal.raise_signal(signals.pop())
        return list(values)

    monkeypatch.setattr("common.run._stop.largest_over_processes", confer)
    with pytest.raises(SystemExit, match="143"):
        train(dqn)
    assert checkpoint()["step"] == 4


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


@scripts(*mostly_slow(*ALL))
@pytest.mark.parametrize("poison", ["observation", "reward"])
def test_a_nan_from_the_env_stops_the_run_and_says_so(script, poison):
    kwargs = {"poison": poison, "at": 20, "box": needs_box(script)}
    with pytest.raises(Exception, match=f"the env gave a NaN.*{poison}"):
        train(script, env_id="toy_envs:Counter-v0", env_kwargs=kwargs, checkpoint_minutes=1e-9)
    assert 0 < checkpoint()["step"] <= 80
    assert all(weight.isfinite().all() for weight in script.load("run").parameters())


@scripts(*mostly_slow(*ALL))
def test_a_nan_in_the_loss_never_replaces_a_good_checkpoint(script, monkeypatch):
    train(script)
    before = Path("run/checkpoint.pt").read_bytes()
    name = "compute_loss" if hasattr(script, "compute_loss") else "critic_loss"
    original = getattr(script, name)

    def poisoned(*args):
        loss, *rest = original(*args)
        return loss * torch.nan, *rest

    monkeypatch.setattr(script, name, poisoned)
    defaults = tuple(poisoned if x is original else x for x in script.update.__defaults__ or ())
    monkeypatch.setattr(script.update, "__defaults__", defaults)
    with pytest.raises(Exception, match="(?i)nan.*--learning-rate"):
        script.train(script.Args(resume="run", total_timesteps=512))
    assert Path("run/checkpoint.pt").read_bytes() == before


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
