"""A lone env, and sizes that do not fit in memory."""

from pathlib import Path

from algos import dqn
from common.errors import UserError

import numpy as np
import odd_envs
import pytest
import torch
from helpers import ROOT, metric, python, same_weights, scripts, train
from run_helpers import LOOPS, config_flags, play_again, train_on, weights


@scripts(*LOOPS)
def test_a_simulator_that_opens_once_trains_evaluates_resumes_and_plays(script):
    odd_envs.Once.made = 0
    result = train_on(script, "Once", num_envs=1, total_timesteps=64, stop_at_return=None)
    assert (odd_envs.Once.made, odd_envs.Once.open) == (1, 0)
    assert [step for step, _ in metric("eval/episodic_return")] == [64]
    assert play_again(script) == result["eval_returns"] and not config_flags()["eval_every"]
    assert script.train(script.Args(resume="run", total_timesteps=80))["steps"] == 80


@scripts(*LOOPS)
def test_evaluation_changes_nothing_in_a_lone_env_that_keeps_state_across_episodes(script):
    for name, flags, instances in [("run", {}, 1), ("watched", {"eval_every": 24}, 2)]:
        odd_envs.Wears.made = 0
        train_on(script, "Wears", name, num_envs=1, total_timesteps=64, **flags)
        assert odd_envs.Wears.made == instances
    assert [step for step, _ in metric("eval/episodic_return", "watched")] == [24, 48, 64]
    assert metric("charts/episodic_return") == metric("charts/episodic_return", "watched")
    assert same_weights(weights("run"), weights("watched"))


@pytest.mark.parametrize(
    "name, flags",
    [
        ("Once", {"eval_every": 200}),
        ("Once", {"eval_every": 200, "env_kwargs": {"box": False}}),
        ("Once", {"stop_at_return": 9.0}),
        ("Once", {"on_evaluation": print, "total_timesteps": 10**6}),
        ("same_object", {"eval_every": 200}),
    ],
)
def test_periodic_evaluation_on_an_env_that_opens_once_is_refused_at_the_start(name, flags):
    with pytest.raises(UserError, match="second env.*--eval-every 0") as error:
        train_on(dqn, name, num_envs=1, **flags)
    assert "\n" not in str(error.value) and "kwargs" not in str(error.value)
    assert not odd_envs.Once.open and not list(Path().iterdir())


def test_an_env_may_keep_numpys_older_generator():
    assert train_on(dqn, "Older", num_envs=1, eval_every=64)["eval_return"] == 5


def test_a_second_instance_that_fails_points_to_one_env_and_leaves_none_open():
    with pytest.raises(AssertionError, match="--num-envs 1"):
        train_on(dqn, "Once")
    assert not odd_envs.Once.open


@pytest.mark.parametrize("part", ["agent", "replay", "envs", "envs with kwargs", "workers"])
def test_running_out_of_memory_before_the_start_gets_one_line_and_no_folder(part, monkeypatch):
    flags = {"env_id": "odd_envs:Greedy", "env_workers": int(part == "workers")}
    if part == "agent":
        flags = {}
        monkeypatch.setattr(dqn, "make_torso", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    elif part == "replay":
        flags = {}
        monkeypatch.setattr(dqn.Replay, "from_flags", lambda *_, **__: np.ones(2**60, np.uint8))
    elif part == "envs with kwargs":
        flags["env_kwargs"] = {"size": 2**61}
    with pytest.raises(UserError, match="^out of memory[^\n]*$"):
        train(dqn, **flags)
    assert not list(Path().iterdir())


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
