"""When a run evaluates, and what follows from the score."""

from algos import dqn
from common.envs import Episode
from common.run import evaluator

import pytest
from helpers import metric, scripts, train
from run_helpers import LOOPS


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

    monkeypatch.setattr(evaluator, "play_episodes", scripted)
    flags = {"num_envs": 4, "total_timesteps": 96, "eval_every": 80, "eval_episodes": 3}
    result = train(dqn, stop_at_return=goal, **flags)
    assert [episodes for episodes, _ in calls] == sizes
    assert len({seed for _, seed in calls}) == len(calls)
    assert metric("eval/episodic_return") == logged and result["eval_return"] == 2


@scripts(*LOOPS)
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
