"""--config: flags from a run's config.json, or from a file of the user's."""

import shutil
from pathlib import Path

from algos import a2c, dqn, ppo
from common.command_line import parse_args
from common.errors import UserError

import pytest
from helpers import RELEASE, checkpoint, same_weights, scripts, train
from run_helpers import LOOPS, config_flags, weights


@scripts(*LOOPS)
def test_a_runs_config_repeats_it_exactly(script, monkeypatch):
    first = train(script, seed=7, gamma=0.9, time_feature=True, total_timesteps=128)
    monkeypatch.setitem(script.PRESETS["control"], "learning_rate", 0.1)  # as a later release might
    again = script.train(script.Args(config="run/config.json"))
    assert again["run_dir"].startswith("runs/") and again["eval_returns"] == first["eval_returns"]
    assert same_weights(weights(again["run_dir"]), weights("run"))


def test_typed_flags_beat_a_config_even_at_their_defaults():
    train(dqn, seed=7, per=True)
    argv = ["--config=run", "--seed=1", "--no-per", "--run-dir=b"]
    dqn.train(parse_args(dqn.Args, dqn.PRESETS, argv))
    saved = checkpoint("b")["args"]
    assert (saved["seed"], saved["per"], saved["hidden_size"]) == (1, False, 16)
    with pytest.raises(UserError, match="--per-alpha has no effect"):
        dqn.train(dqn.Args(config="b", per_alpha=0.9))


def test_another_preset_replaces_what_a_configs_preset_set():
    train(ppo, env_id="Pendulum-v1", num_steps=16, total_timesteps=64)
    ppo.train(ppo.Args(config="run", preset="paper", run_dir="b"))
    saved = checkpoint("b")["args"]
    assert (saved["learning_rate"], saved["num_minibatches"], saved["num_steps"]) == (3e-4, 32, 16)


def test_a_config_goes_with_resume_and_a_resumed_runs_config_starts_afresh():
    train(dqn, "first", env_id="odd_envs:Plain", total_timesteps=8)
    dqn.train(dqn.Args(config="first", run_dir="run"))
    assert dqn.train(dqn.Args(config="first", resume="run", total_timesteps=16))["steps"] == 16
    result = dqn.train(dqn.Args(config="run", env_kwargs={"box": False}))
    assert result["run_dir"].startswith("runs/") and result["steps"] == 16


def test_a_released_config_repeats_with_what_its_run_did():
    shutil.copytree(RELEASE / "a2c-images-agent", "old")
    with pytest.raises(UserError, match="--trust"):
        a2c.train(a2c.Args(config="old"))
    again = a2c.train(a2c.Args(config="old", trust=True))["run_dir"]
    assert config_flags(again)["learning_rate"] == config_flags("old")["learning_rate"]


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
    "text, name",
    [
        ("--exp-name try#2 --gamma 0.5", "try#2"),
        ("# don't forget\n--exp-name 'a #2' # isn't \"final\n--gamma 0.5", "a #2"),
        ("--exp-name C:\\new \\\n--gamma 0.5", "C:\\new"),
        ("--exp-name a\u00a0--gamma\u00a00.5", "a"),
    ],
)
def test_only_a_hash_that_starts_a_word_starts_a_comment(text, name):
    Path("flags.txt").write_text(text, "utf-8")
    train(dqn, config="flags.txt", total_timesteps=4)
    assert (config_flags()["exp_name"], config_flags()["gamma"]) == (name, 0.5)


@pytest.mark.parametrize(
    "name, text, cause",
    [
        ("a.json", '{"gama": 1}', "'gama', which is not a flag"),
        ("a.json", '{"gamma": "0,9"}', "--gamma must be"),
        ("a.json", '{"per_alpha": 1}', "no effect without --per"),
        ("a.json", '{"run_dir": "elsewhere"}', "can't set run_dir"),
        ("a.json", '{"env_id": "os:getcwd", "trust": true}', "--trust"),
        ("a.json", '{"format": 1, "algo": "ppo", "args": {}}', "belongs to ppo"),
        ("a.json", '{"gamma": "0.5"}', "must be a finite number, not '0.5'"),
        ("a.txt", "", "has no flags"),
        ("a.txt", "# --gamma 0.5\n\n", "has no flags"),
        ("a.json", "{}", "has no flags"),
        ("a.json", "", "not valid JSON"),
        ("a.yaml", "gamma: 0.9", "must be JSON, or flags as typed"),
    ],
)
def test_a_file_of_flags_that_is_wrong_is_refused(name, text, cause):
    Path(name).write_text(text)
    with pytest.raises(UserError, match=cause):
        dqn.train(dqn.Args(config=name))
    assert len(list(Path().iterdir())) == 1
