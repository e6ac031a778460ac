"""A run as a whole: flags, intervals, files, repeatability, stopping and resuming."""

import dataclasses
import json
import re
import shutil
import socket
import sys
import time
import types
from pathlib import Path
from typing import get_args
from unittest.mock import Mock

from algos import c51, dqn, fqf
from common.command_line import parse_args
from common.envs import Episode
from common.flags import apply_preset, preset_table
from common.run import Run, _evaluator, _folder, _meter
from tools.scripts import import_script

import pytest
import torch
from helpers import (
    ALL,
    CONTINUOUS,
    LESSONS,
    PIXELS,
    POLICY,
    ROOT,
    VALUE,
    brief,
    checkpoint,
    close,
    flags_of,
    metric,
    mostly_slow,
    needs_box,
    python,
    same_weights,
    scripts,
    train,
    words,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_counts_take_any_spelling_and_flags_beat_the_preset():
    argv = ["--total-timesteps", "1e6", "--buffer-size=1_000", "--no-terminal-on-life-loss"]
    args = apply_preset(parse_args(dqn.Args, dqn.PRESETS, argv), dqn.PRESETS, PIXELS)
    assert (args.total_timesteps, args.buffer_size) == (10**6, 1000)
    assert (args.terminal_on_life_loss, args.preset, args.network) == (False, "pixels", "tiny")


@scripts(*ALL)
def test_help_explains_each_flag_and_shows_the_presets(script, capsys):
    with pytest.raises(SystemExit):
        parse_args(script.Args, script.PRESETS, ["--help"])
    text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    values = ", ".join(f"{name}: {preset['gamma']}" for name, preset in script.PRESETS.items())
    assert f"γ, the discount ({values})" in text
    for name in {field.name for field in dataclasses.fields(script.Args)} - {
        "origin",
        "on_evaluation",
    }:
        flag = name.replace("_", "-")  # each has words, before its default
        assert re.search(rf" --{flag}(, --no-{flag}| \S+) [^(]", text), flag
    groups = re.findall(r"(\w+) options\W*--([\w-]+)", text)
    first = next(name for name in script.Args.__annotations__).replace("_", "-")
    assert groups[0] == ("algorithm", first) and groups[-1] == ("hardware", "device")


@scripts(*ALL)
def test_every_preset_sets_every_flag_and_leaves_the_extensions_off(script):
    fields = dataclasses.fields(script.Args)
    needed = {f.name for f in fields if f.default is None and type(None) not in get_args(f.type)}
    for preset in script.PRESETS.values():
        # A flag with a default of its own could not be set back to it from Python.
        assert needed - {"terminal_on_life_loss", "precision"} <= preset.keys() <= needed
        args = script.Args(**preset)
        assert not any(getattr(args, name, 0) for name in ("double", "dueling", "noisy", "per"))
        assert needs_box(script) or getattr(args, "n_step", 1) == 1


def test_a_row_of_presets_with_a_cell_missing_is_named():
    assert preset_table(preset=("a", "b"), gamma=(1, 2)) == {"a": {"gamma": 1}, "b": {"gamma": 2}}
    with pytest.raises(ValueError, match="gamma needs 2 values"):
        preset_table(preset=("a", "b"), gamma=(1,))


@pytest.mark.slow
@pytest.mark.parametrize(
    "algo, preset, env_id",
    [(algo, preset, "Pong") for algo in VALUE for preset in ("paper", "large")]
    + [(algo, "paper", "Pong") for algo in (*POLICY, *LESSONS, "pqn", "acer")]
    + [("pqn", "large", "Pong")]
    + [(algo, "paper", "CartPole-v1") for algo in LESSONS]
    + [(algo, "paper", "Pendulum-v1") for algo in ("ppo", *CONTINUOUS)],
)
def test_paper_and_large_presets_start_and_update(algo, preset, env_id, monkeypatch):
    monkeypatch.setattr("common.run._setup.has_bfloat16", lambda device: True)
    script = import_script(algo)
    flags = flags_of(script, num_steps=64, learning_starts=4, buffer_size=99)
    flags |= {"total_timesteps": 64 if preset == "large" else 8, "num_envs": 1, "eval_episodes": 1}
    flags |= flags_of(script, batch_size=8) if preset == "large" else {}
    if algo == "acktr":  # whose eigenvectors for this network would take a minute
        monkeypatch.setattr(script, "eigen", lambda x: (x.diagonal().clone(), torch.eye(len(x))))
    kwargs = {"max_num_frames_per_episode": 200} if env_id == "Pong" else {}
    script.train(
        script.Args(env_id=env_id, env_kwargs=kwargs, preset=preset, run_dir="run", **flags)
    )
    assert metric("losses/loss")
    assert checkpoint()["args"]["precision"] == ("bfloat16" if preset == "large" else "float32")


@scripts(*VALUE)
@pytest.mark.parametrize("envs, every, updates", [(3, 4, 30), (8, 4, 28), (8, 0.5, 224)])
def test_intervals_mean_the_same_for_any_env_count(script, envs, every, updates, monkeypatch):
    # The first step of each env can't update: the replay is empty.
    calls = []
    monkeypatch.setattr(script, "update", lambda *_: calls.append("update") or (None, {}))
    monkeypatch.setattr(script, "move_target", lambda *_: calls.append("sync"))
    train(
        script,
        total_timesteps=120,
        num_envs=envs,
        train_frequency=every,
        learning_starts=0,
        target_network_frequency=10,
    )
    assert (calls.count("update"), calls.count("sync")) == (updates, 12)


@scripts(*mostly_slow(*ALL))
def test_a_seed_fixes_the_run_and_evaluation_does_not_disturb_it(script):
    flags = flags_of(script, per=True, n_step=3, noisy=True)
    results = [
        train(script, name, seed=seed, eval_every=every, stop_at_return=goal, **flags)
        for name, seed, every, goal in [("a", 1, 0, None), ("b", 1, 64, 1e9), ("c", 2, 0, None)]
    ]
    a, b, c = (checkpoint(name)["parts"]["agent"] for name in "abc")
    assert same_weights(a, b) and not same_weights(a, c)
    assert results[0]["eval_returns"] == results[1]["eval_returns"]


def test_an_atari_run_repeats_with_the_emulators_on_threads():
    # Long enough for a point to be lost: until then no gradient depends on the frames.
    flags = {"env_id": "ALE/Pong-v5", "env_kwargs": {"max_num_frames_per_episode": 400}}
    flags |= {"threads": 2, "num_envs": 2, "eval_episodes": 1, "total_timesteps": 192}
    for name in "ab":
        train(fqf, name, per=True, n_step=3, **flags)
    first, second = (checkpoint(name)["parts"]["agent"] for name in "ab")
    assert same_weights(first, second) and first["head.advantage.output.weight"].any()
    assert metric("charts/frames", "a")[-1] == (192, 768)


@scripts(*mostly_slow(*ALL))
def test_a_runs_folder_holds_what_the_docs_say(script):
    result = train(script, eval_every=64, total_timesteps=832)
    assert result == json.loads(Path("run/result.json").read_text())
    assert (result["steps"], result["stop_reason"]) == (832, "total_timesteps")
    assert result["eval_return"] == pytest.approx(sum(result["eval_returns"]) / 2)
    config = json.loads(Path("run/config.json").read_text())
    assert (config["format"], config["algo"]) == (1, script.Args.algo)
    assert config["args"].keys() == {field.name for field in dataclasses.fields(script.Args)}
    steps, scores = zip(*metric("eval/episodic_return"), strict=True)
    assert steps == tuple(range(64, 833, 64))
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


def test_a_score_stops_the_run_only_if_it_is_reached():
    result = train(dqn, stop_at_return=5.0, eval_every=64)
    assert result["stop_reason"] == "stop_at_return" and result["steps"] <= 64
    assert metric("eval/episodic_return") == [(result["steps"], result["eval_return"])]
    assert train(dqn, "short", stop_at_return=501.0)["stop_reason"] == "total_timesteps"


@pytest.mark.parametrize(
    "goal, scores, sizes, logged",
    [
        # A trial falls short; the next passes, but not its evaluation; then both pass.
        (5.0, [4, 5, 3, 6, 7, 2], [1, 1, 3, 1, 3, 3], [(16, 3), (24, 2)]),
        # No trial passes, and the evaluation at step 80 needs none.
        (5.0, [0] * 9 + [5, 2], [1] * 9 + [3, 3], [(80, 2)]),
        (None, [5, 2], [3, 3], [(80, 5), (96, 2)]),
    ],
)
def test_one_episode_decides_on_an_early_evaluation(monkeypatch, goal, scores, sizes, logged):
    calls = []

    def scripted(act, envs, *, episodes, seed, **_):
        calls.append((episodes, seed))
        return [Episode(scores[len(calls) - 1], 1, {}, "")] * episodes

    monkeypatch.setattr(_evaluator, "play_episodes", scripted)
    flags = {"num_envs": 4, "total_timesteps": 96, "eval_every": 80, "eval_episodes": 3}
    result = train(dqn, stop_at_return=goal, **flags)
    assert [episodes for episodes, _ in calls] == sizes
    assert len({seed for _, seed in calls}) == len(calls)
    assert metric("eval/episodic_return") == logged and result["eval_return"] == 2


def test_the_logged_speed_leaves_out_evaluations_and_saves(monkeypatch):
    clock = [0.0]  # a step takes one second, and a pause a thousand

    def taking(seconds, function):
        def slowed(*args, **options):
            clock[0] += seconds
            return function(*args, **options)

        return slowed

    monkeypatch.setattr(_meter, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(Run, "record", taking(4, Run.record))
    monkeypatch.setattr(_evaluator, "play_episodes", taking(1000, _evaluator.play_episodes))
    monkeypatch.setattr(_folder.Folder, "_write", taking(1000, _folder.Folder._write))
    train(dqn, num_envs=4, eval_every=64, stop_at_return=1e9)
    assert {round(speed, 3) for _, speed in metric("charts/SPS")} == {1}


def test_a_time_limit_stops_the_run():
    result = train(dqn, total_timesteps=10**9, max_minutes=0.005)
    assert result["stop_reason"] == "max_minutes" and checkpoint()["step"] == result["steps"]
    dqn.train(dqn.Args(resume="run", total_timesteps=result["steps"] + 8))
    assert checkpoint()["args"]["max_minutes"] is None  # the limit was that command's


@scripts(*mostly_slow(*ALL))
def test_a_resume_restores_every_part_and_can_extend_the_run(script):
    train(script)
    before = checkpoint()
    script.train(script.Args(resume="run"))  # nothing is left to do, so it saves what it loaded
    after = checkpoint()
    for saved in (before, after):
        for part in saved["parts"].values():
            part.pop("param_groups", None)
        for name in ("outcomes", "heads"):  # the open episodes are cut
            saved["processes"][0]["own"].get("replay", {}).pop(name, None)
    torch.testing.assert_close(after["parts"], before["parts"], rtol=0, atol=0)
    torch.testing.assert_close(*(x["processes"][0]["own"] for x in (after, before)), rtol=0, atol=0)
    if script.Args.algo != "vsarsa":  # which has drawn its first actions by then
        assert torch.equal(*(x["processes"][0]["random"]["cpu"] for x in (after, before)))

    assert script.train(script.Args(resume="run", total_timesteps=512))["steps"] == 512
    assert not same_weights(checkpoint()["parts"]["agent"], before["parts"]["agent"])


@scripts(*VALUE)
def test_a_resume_goes_on_with_the_schedules(script):
    train(
        script,
        total_timesteps=50,
        num_envs=2,
        exploration_steps=100,
        end_e=0.1,
        learning_rate=1.3e-3,
        lr_schedule="linear",
    )
    script.train(script.Args(resume="run", total_timesteps=52))
    close(metric("charts/epsilon")[-1][1], 0.55, "ε starts again")
    rate = checkpoint()["parts"]["optimizer"]["param_groups"][0]["lr"]
    close(rate, 1.3e-3 * 2 / 52, "the rate doesn't follow the new length", 1e-9)


def test_a_resume_keeps_its_own_preset(monkeypatch):
    train(dqn)
    monkeypatch.setitem(dqn.PRESETS["control"], "gamma", 0.1)
    dqn.train(dqn.Args(resume="run", total_timesteps=300))
    assert checkpoint()["args"]["gamma"] == 0.99


def test_rows_logged_after_the_checkpoint_are_not_doubled():
    train(dqn, eval_every=64)
    shutil.copy("run/checkpoint.pt", "old.pt")
    for _ in range(2):
        shutil.copy("old.pt", "run/checkpoint.pt")
        with open("run/metrics.csv", "a") as file:
            file.write("51")  # a line cut short
        dqn.train(dqn.Args(resume="run", total_timesteps=512))
    steps = list(range(64, 513, 64))
    assert [step for step, _ in metric("eval/episodic_return")] == steps
    assert [
        e.step for e in EventAccumulator("run").Reload().Scalars("eval/episodic_return")
    ] == steps


def test_fqf_warns_once_when_its_fractions_collapse(capsys, monkeypatch):
    original = fqf.make_fractions
    monkeypatch.setattr(
        fqf, "make_fractions", lambda x: original(x + 20 * torch.eye(x.shape[1])[0])
    )
    train(fqf, total_timesteps=2100, train_frequency=64)
    assert capsys.readouterr().err.count("fractions have collapsed") == 1


@pytest.mark.parametrize("v_max, warnings", [(0.5, 1), (50.0, 0)])
def test_c51_warns_when_returns_pile_up_at_an_edge(v_max, warnings, capsys):
    train(c51, total_timesteps=2100, train_frequency=64, v_min=-v_max, v_max=v_max)
    assert capsys.readouterr().err.count("piling up") == warnings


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
    assert not list(Path("run/wandb").glob("offline-run-*/files/*"))  # packages, code and machine


def test_progress_shows_after_the_first_thousand_steps(capsys):
    train(dqn, total_timesteps=2000, learning_starts=1990, buffer_size=2000)
    assert "1.00k/2.00k" in capsys.readouterr().err
