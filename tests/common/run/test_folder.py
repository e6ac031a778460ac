"""A run's folder: what it holds, and that it is one run's alone."""

import json
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from algos import dqn
from common.errors import RunError, UserError
from common.flags import flag_values
from common.run import Run
from tools import play, plot

import numpy as np
import pytest
import torch
from helpers import RELEASE, brief, checkpoint, metric, same_weights, scripts, train
from run_helpers import LOOPS, breaking, refusal
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


@scripts(*LOOPS)
def test_a_runs_folder_holds_what_the_docs_say(script):
    result = train(script, eval_every=64, total_timesteps=320)
    assert result == json.loads(Path("run/result.json").read_text())
    assert (result["steps"], result["stop_reason"]) == (320, "total_timesteps")
    assert result["eval_return"] == pytest.approx(sum(result["eval_returns"]) / 2)
    config = json.loads(Path("run/config.json").read_text())
    assert (config["format"], config["algo"]) == (2, script.Args.algo)
    assert config["args"].keys() == flag_values(script.Args()).keys()
    steps, scores = zip(*metric("eval/episodic_return"), strict=True)
    assert steps == tuple(range(64, 321, 64))
    assert torch.load("run/best.pt")["eval_return"] == pytest.approx(max(scores))
    board = EventAccumulator("run").Reload()
    for name in ("charts/episodic_return", "charts/episodic_length", "charts/SPS", "losses/loss"):
        for event, row in zip(board.Scalars(name), metric(name), strict=True):
            assert (event.step, event.value) == pytest.approx(row)
    assert same_weights(script.load("run").state_dict(), checkpoint()["parts"]["agent"])
    assert same_weights(
        script.load("run/best.pt").state_dict(), torch.load("run/best.pt")["parts"]["agent"]
    )


def test_runs_never_share_a_folder_and_names_stay_inside_it(monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda *_: "the-same-second")
    for _ in range(2):
        dqn.train(dqn.Args(exp_name="../a b/$(c)", **brief("dqn")))
    assert [path.name for path in Path().iterdir()] == ["runs"]
    assert len(list(Path("runs").glob("CartPole-v1__a-b-c__1__*/result.json"))) == 2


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


def test_a_folder_that_holds_only_a_config_of_the_users_is_not_taken():
    Path("run").mkdir(), Path("run/config.json").write_text("mine")
    with pytest.raises(UserError, match="not empty"):
        train(dqn)


def test_a_folder_moved_mid_run_is_named_as_the_cause_and_the_work_is_kept():
    with pytest.raises(RunError, match=r"moved or deleted\nSaved at step 64"):
        breaking(dqn, 3, "move", num_envs=1, total_timesteps=64)
    Path("mended").touch()
    assert dqn.train(dqn.Args(resume="run", total_timesteps=80))["steps"] == 80


@pytest.mark.parametrize("moment", ["read_checkpoint", "replacing the logs", "training"])
def test_of_two_resumes_at_once_one_is_refused(moment, monkeypatch):
    """The second starts just as the first reads its checkpoint, replaces its logs, or steps."""
    train(dqn, total_timesteps=8)
    places = {"read_checkpoint": (torch, "load"), "replacing the logs": (os, "replace")}
    owner, name = places.get(moment, (Run, "record"))
    original, refused = getattr(owner, name), []

    def with_a_rival(*args, **options):
        monkeypatch.setattr(owner, name, original)
        result = original(*args, **options)
        with pytest.raises(UserError, match="another process is training"):
            dqn.train(dqn.Args(resume="run", total_timesteps=99))
        refused.append(moment)
        return result

    monkeypatch.setattr(owner, name, with_a_rival)
    assert dqn.train(dqn.Args(resume="run", total_timesteps=16))["steps"] == 16 and refused


@pytest.mark.parametrize(
    "name",
    ["metrics.csv", "config.json.partial", "checkpoint.pt.partial", "best.pt", "result.json"],
)
@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_link_in_a_received_folder_is_never_written_through(name, link):
    shutil.copytree(RELEASE / "dqn-vectors", "run")
    shutil.copy("run/metrics.csv", "precious.csv")
    Path("run", name).unlink(missing_ok=True)
    link(Path("run", name), Path("precious.csv").resolve())
    dqn.train(dqn.Args(resume="run", total_timesteps=132, eval_max_steps=2))
    assert Path("precious.csv").read_bytes() == (RELEASE / "dqn-vectors/metrics.csv").read_bytes()


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_linked_lock_is_never_written_through(link):
    shutil.copytree(RELEASE / "dqn-vectors", "run")
    Path("precious").write_text("mine")
    link(Path("run/.lock"), Path("precious").resolve())
    with suppress(UserError):
        dqn.train(dqn.Args(resume="run"))
    assert Path("precious").read_text() == "mine"


def test_control_characters_in_a_name_reach_no_terminal_or_picture(capsys):
    train(dqn, exp_name="a\x1b[2J\x00\nb", total_timesteps=400, seed=np.int64(3))
    play.main(["run"])
    plot.main(["run", "--out=a.svg", "--table=a.md"])
    ElementTree.parse("a.svg")
    assert "\x1b[2J" not in "".join(capsys.readouterr()) + Path("a.md").read_text()
