"""Evaluation plays whole episodes, and always ends."""

from contextlib import closing
from pathlib import Path

from algos import dqn
from common.envs import Envs, evaluate
from tools import play

import pytest
import torch
from run_helpers import train_on, warnings_in


def first_action(obs):
    return torch.zeros(len(obs), dtype=torch.long)


def test_evaluation_does_not_favour_short_episodes():
    envs = Envs("toy_envs:Counter-v0", num_envs=2)
    for env, length in zip(envs.backend.envs, (1, 10), strict=True):
        env.unwrapped.length = length
    assert evaluate(first_action, envs, episodes=2, seed=0) == [1, 10]
    assert evaluate(first_action, envs, episodes=3, seed=0) == [1, 10, 1]


def test_evaluation_ends_where_the_env_would_not():
    endless = Envs("toy_envs:Counter-v0", env_kwargs={"length": -1})
    assert evaluate(first_action, endless, episodes=1, seed=0) == [10_000]
    calls = []
    with closing(Envs("Breakout")) as envs:
        scores = evaluate(lambda x: calls.append(1) or first_action(x), envs, episodes=1, seed=0)
    assert scores[0] < 5 and len(calls) < 1500


def test_an_evaluation_that_is_cut_says_so_and_the_flag_moves_the_cut(capsys, monkeypatch):
    monkeypatch.setattr("common.envs.evaluation.MAX_EVAL_STEPS", 100)
    monkeypatch.setattr("odd_envs.Long.length", 150)
    assert train_on(dqn, "Long", eval_episodes=1)["eval_return"] == 100
    [warning] = warnings_in(capsys)
    assert "cut at 100 steps" in warning and "--eval-max-steps" in warning
    assert dqn.train(dqn.Args(resume="run", eval_max_steps=200))["eval_return"] == 150
    assert not warnings_in(capsys)


@pytest.mark.parametrize("flags", [{}, {"eval_every": 64}, {"num_envs": 1, "eval_every": 64}])
def test_play_repeats_the_evaluation_of_an_env_that_draws_from_the_global_generators(flags):
    result = train_on(dqn, "Global", eval_episodes=3, **flags)
    assert play.play(play.Options(Path("run"))) == result["eval_returns"]
    assert len(set(result["eval_returns"])) == 3
