"""Runs driven from a user's program: stopping, repeating, fine-tuning, loading and exporting."""

import json
import shutil
from pathlib import Path

import plainrl
from algos import a2c, c51, dqn, ppo
from common.command_line import parse_args
from common.errors import UserError
from tools import export
from tools.scripts import import_script

import pytest
from helpers import (
    ALL,
    RELEASE,
    checkpoint,
    close,
    metric,
    mostly_slow,
    needs_box,
    onnx_actions,
    random_obs,
    same_weights,
    scripts,
    train,
)
from release.record import RUNS, inputs_for


def weights(folder):
    return checkpoint(folder)["parts"]["agent"]


@scripts(*mostly_slow(*ALL))
def test_training_scores_stop_a_run_once_there_are_a_hundred(script):
    env = {"env_id": "toy_envs:Counter-v0", "env_kwargs": {"box": needs_box(script)}}
    assert train(script, stop_at_train_return=2.0, total_timesteps=128, **env)["steps"] == 128
    result = script.train(script.Args(resume="run", total_timesteps=999))  # 64 episodes carry over
    assert (result["steps"], result["stop_reason"]) == (200, "stop_at_train_return")
    result = script.train(script.Args(resume="run", total_timesteps=264, stop_at_train_return=2.1))
    assert result["stop_reason"] == "total_timesteps"


@scripts(*mostly_slow(*ALL))
def test_a_hook_sees_each_evaluation_and_can_stop_the_run(script):
    seen = []

    def hook(step, metrics):
        seen.append((step, pytest.approx(metrics["eval/episodic_return"])))
        return step >= 128

    result = train(script, eval_every=64, on_evaluation=hook)
    assert (result["steps"], result["stop_reason"], result["run_dir"]) == (
        128,
        "on_evaluation",
        "run",
    )
    assert [step for step, _ in seen] == [64, 128, 128] and metric("eval/episodic_return") == seen[
        :2
    ]


@scripts(*mostly_slow(*ALL))
def test_a_runs_config_repeats_it_exactly(script, monkeypatch):
    first = train(script, seed=7, gamma=0.9, time_feature=True)
    config = json.loads(Path("run/config.json").read_text())
    preset = script.PRESETS[config["args"]["preset"]]
    monkeypatch.setitem(preset, "learning_rate", 0.1)  # as a later release might
    for args in (script.Args(config="run/config.json"), script.Args(**config["args"])):
        again = script.train(args)
        assert (
            again["run_dir"].startswith("runs/") and again["eval_returns"] == first["eval_returns"]
        )
        assert same_weights(weights(again["run_dir"]), weights("run"))


def test_typed_flags_beat_a_config_even_at_their_defaults():
    train(dqn, seed=7, per=True)
    argv = ["--config=run", "--seed=1", "--no-per", "--run-dir=b"]
    dqn.train(parse_args(dqn.Args, dqn.PRESETS, argv))
    saved = checkpoint("b")["args"]
    assert (saved["seed"], saved["per"], saved["hidden_size"]) == (1, False, 16)
    with pytest.raises(UserError, match="--per-alpha has no effect"):
        dqn.train(dqn.Args(config="b", per_alpha=0.9))
    args = json.loads(Path("run/config.json").read_text())["args"]
    assert dqn.train(dqn.Args(**args | {"run_dir": "c", "seed": 2}))["run_dir"] == "c"


def test_another_preset_replaces_what_a_configs_preset_set():
    train(ppo, env_id="Pendulum-v1", num_steps=16)
    ppo.train(ppo.Args(config="run", preset="paper", run_dir="b"))
    saved = checkpoint("b")["args"]
    assert (saved["learning_rate"], saved["num_minibatches"], saved["num_steps"]) == (3e-4, 32, 16)


def test_a_config_goes_with_resume_and_a_resumed_runs_config_starts_afresh():
    train(dqn, "first", env_id="odd_envs:Plain")
    dqn.train(dqn.Args(config="first", run_dir="run"))
    assert dqn.train(dqn.Args(config="first", resume="run", total_timesteps=300))["steps"] == 300
    args = json.loads(Path("run/config.json").read_text())["args"]
    result = dqn.train(dqn.Args(**args | {"resume": "run", "total_timesteps": 320}))
    assert (result["run_dir"], result["steps"]) == ("run", 320)
    result = dqn.train(dqn.Args(**args | {"env_kwargs": {"box": False}}))
    assert result["run_dir"].startswith("runs/") and result["steps"] == 300


def test_args_written_out_by_hand_are_not_taken_for_a_received_runs():
    flags = {"preset": "control", "exp_name": "a", "threads": 1, "precision": "float32"}
    assert train(ppo, env_id="odd_envs:Plain", network="mlp", eval_every=0, **flags)["steps"] == 256


def test_a_released_config_repeats_with_what_its_run_did():
    shutil.copytree(RELEASE / "a2c-images-agent", "old")
    args = json.loads(Path("old/config.json").read_text())["args"]
    for given in ({"config": "old"}, args):
        with pytest.raises(UserError, match="--trust"):
            a2c.train(a2c.Args(**given))
        folder = a2c.train(a2c.Args(**given, trust=True))["run_dir"]
        assert checkpoint(folder)["args"]["learning_rate"] == args["learning_rate"]


def test_a_received_configs_args_import_and_send_nothing():
    train(dqn, "sent", env_id="odd_envs:Plain")
    args = json.loads(Path("sent/config.json").read_text())["args"]
    assert dqn.train(dqn.Args(**args | {"run_dir": "own"}))
    shutil.rmtree("sent")
    with pytest.raises(UserError, match="--trust"):
        dqn.train(dqn.Args(**args))
    result = dqn.train(dqn.Args(**args | {"trust": True, "track": True}))
    assert not checkpoint(result["run_dir"])["args"]["track"] and not Path("sent").exists()


@pytest.mark.parametrize(
    "name, text",
    [
        ("flags.json", '\ufeff{"total-timesteps": 6.4e1, "--gamma": 0.5, "per": true, "seed": 3}'),
        (
            "flags.txt",
            "\ufeff# mine\r\n--total-timesteps 64 \\\r\n--gamma=0.5  # low\r\n--per --seed 3",
        ),
    ],
)
def test_a_small_file_of_flags(name, text):
    Path(name).write_bytes(text.encode())
    dqn.train(dqn.Args(config=name, seed=4, run_dir="run"))
    saved = checkpoint()["args"]
    assert [saved[flag] for flag in ("total_timesteps", "gamma", "per", "seed")] == [
        64,
        0.5,
        True,
        4,
    ]


@pytest.mark.parametrize(
    "name, text, cause",
    [
        ("a.json", '{"gama": 1}', "'gama', which is not a flag"),
        ("a.json", '{"gamma": "0,9"}', "--gamma must be"),
        ("a.json", '{"per_alpha": 1}', "no effect without --per"),
        ("a.json", '{"run_dir": "elsewhere"}', "can't set run_dir"),
        ("a.json", '{"env_id": "os:getcwd", "trust": true}', "--trust"),
        ("a.json", '{"format": 1, "algo": "ppo", "args": {}}', "belongs to ppo"),
        ("a.yaml", "gamma: 0.9", "must be JSON, or flags as typed"),
    ],
)
def test_a_file_of_flags_that_is_wrong_is_refused(name, text, cause):
    Path(name).write_text(text)
    with pytest.raises(UserError, match=cause):
        dqn.train(dqn.Args(config=name))
    assert len(list(Path().iterdir())) == 1


@scripts(*mostly_slow(*ALL))
def test_init_from_starts_with_the_other_runs_weights_and_statistics(script):
    train(script, "first")
    frozen = {name: 0.0 for name in script.Args.__dataclass_fields__ if "learning_rate" in name}
    steps = 4 if hasattr(script, "Moments") else 128  # a rollout moves the statistics a little
    train(script, init_from="first", seed=2, total_timesteps=steps, **frozen)
    first, parts = weights("first"), checkpoint()["parts"]
    for network in (parts["agent"], parts.get("target", parts["agent"])):
        for name in network:
            if not name.endswith(("watched", "batches")) and "moments" not in name:
                close(network[name], first[name], f"{name} is not inherited, or has moved")
    if "obs_moments.batches" in first:
        added = 0 if script.Args.algo == "her" else 1  # her's statistics wait for an update
        assert parts["agent"]["obs_moments.batches"] == first["obs_moments.batches"] + added > 1
    shutil.rmtree("first")
    assert script.train(script.Args(resume="run", total_timesteps=192))["steps"] == 192


def test_a_fine_tuned_agent_starts_at_the_score_that_it_had():
    env = {"env_id": "own_envs:Match", "eval_episodes": 16}
    assert train(dqn, "easy", total_timesteps=1600, learning_rate=1e-2, **env)["eval_return"] == 1
    env |= {"env_kwargs": {"prize": 5}, "total_timesteps": 40, "seed": 2}
    assert train(dqn, init_from="easy", **env)["eval_return"] == 5
    assert train(dqn, "cold", **env)["eval_return"] < 4


@pytest.mark.parametrize(
    "flags, cause",
    [
        ({"hidden_size": 32}, r"torso.layers.0.weight is \(16, 4\) there and \(32, 4\) here"),
        ({"env_id": "Acrobot-v1"}, r"obs_shape \(4,\), and this env \(6,\)"),
        ({"dueling": True}, r"head.value.hidden.weight is missing there and \(16, 16\) here"),
    ],
)
def test_init_from_names_the_shapes_that_do_not_fit(flags, cause):
    train(dqn, "first", total_timesteps=4)
    with pytest.raises(UserError, match=cause):
        train(dqn, init_from="first/best.pt", **flags)
    assert not Path("run").exists()


def test_init_from_keeps_this_runs_grid():
    train(c51, "first", total_timesteps=4)
    train(c51, init_from="first", total_timesteps=4, v_max=7.0)
    assert c51.load("run").atoms[-1] == 7


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_any_run_loads_and_exports_for_any_batch_size(name):
    path = RELEASE / name / "best.pt"
    agent, obs = plainrl.load(path), inputs_for(path)
    expected = import_script(name.split("-")[0]).load(path).act(obs)
    close(agent.act(obs), expected, "plainrl.load picks another script", 0)
    for rows in (slice(1), slice(None)):
        close(onnx_actions(path, obs[rows]), expected[rows], "the export differs from act", 1e-4)


@pytest.mark.slow
@scripts(*ALL)
@pytest.mark.parametrize("kind", ["vectors", "images"])
def test_a_new_run_exports_for_any_batch_size(script, kind):
    kwargs = {"actions": "box" if needs_box(script) else "discrete"}
    kwargs |= {"kind": "image", "shape": [3, 84, 90]} if kind == "images" else {}
    train(script, env_id="toy_envs:Random-v0", env_kwargs=kwargs)
    agent = script.load("run")
    obs = random_obs(agent.spec, 9)
    for rows in (obs[:1], obs):
        close(onnx_actions("run", rows), agent.act(rows), "the export differs from act", 1e-4)


def test_a_run_is_not_exported_as_python():
    with pytest.raises(UserError, match="--onnx"):
        export.main([str(RELEASE / "dqn-vectors")])
