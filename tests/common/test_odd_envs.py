"""Envs as users write them: each learns, or the run says what is wrong with it."""

import shutil
from pathlib import Path

from algos import ddpg, dqn, ppo
from common.errors import UserError
from common.spaces import Spec, prepare_obs
from tools import play
from tools.export import export
from tools.scripts import import_script

import gymnasium as gym
import numpy as np
import odd_envs
import pytest
import torch
from helpers import (
    ALL,
    CONTINUOUS,
    POLICY,
    ROOT,
    VALUE,
    brief,
    checkpoint,
    close,
    make_agent,
    metric,
    mostly_slow,
    needs_box,
    python,
    same_weights,
    scripts,
    train,
    words,
)


def train_on(script, name, folder="run", env_kwargs=None, **flags):
    kwargs = ({"box": True} if needs_box(script) else {}) | (env_kwargs or {})
    return train(script, folder, env_id=f"odd_envs:{name}", env_kwargs=kwargs, **flags)


def shows(low, high, shape, *values, **more):
    return {"low": low, "high": high, "shape": shape, "values": list(values), **more}


def warnings_in(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if "warning:" in line]


@scripts("dqn", "ddpg", "ppo")
@pytest.mark.parametrize(
    "kwargs, expected",
    [
        (shows(0, 255, [16, 16], 0, 0.4), "declared from 0 to 255 but has run from 0 to 0.4"),
        (shows(0, 255, [16, 16], 0, -1.5), "declared from 0 to 255 but has run from -1.5 to 0"),
        (shows(0, 255, [9, 9], 0, -1.5, dtype="uint8"), "has run from -1.5 to 0"),
        (shows(0, 1, [16, 16], 50, 200), "declared from 0 to 1 but has run from 50 to 200"),
        (shows(0, 2**31, [2], 2**30, 2**30 + 1, dtype="int64"), "float32 can't tell apart"),
        (shows(0, 2e9, [2], 1.7e9, 1.7e9 + 0.5, dtype="float64"), "float32 can't tell apart"),
        (shows(0, 1, [16, 16], 0.1, 0.9), None),
        (shows(0, 255, [9, 9], 0, 1, dtype="uint8"), None),
        (shows(0, 2e9, [2], 1e8 + 0.5, 1e9, dtype="float64"), None),
    ],
)
def test_what_observations_lose_is_said_once(script, kwargs, expected, capsys):
    train_on(script, "Shows", env_kwargs=kwargs, total_timesteps=64)
    assert [expected in line for line in warnings_in(capsys)] == ([True] if expected else [])


@scripts(*mostly_slow(*ALL))
def test_an_ordinary_run_has_no_warning(script, capsys):
    train(script, eval_every=128)
    assert not warnings_in(capsys)


@scripts(*VALUE, *CONTINUOUS)
def test_the_torso_sees_a_feature_in_tiny_units_and_still_sees_it_grow(script):
    spec = Spec(obs_shape=(3,), num_actions=2)
    torso = script.Torso(spec, make_agent(dqn, spec)[1])
    torso.layers = torch.nn.Identity()
    torso.watch(torch.tensor([[-1e-6, -1, 5], [1e-6, 1, 5]]))
    close(torso(torch.tensor([[3e-6, 3, 5]])), [[1, 2.985, 0]], "ε hides small units", 1e-3)
    close(torso(torch.tensor([[0.5, 0, 5.1]])), [[15, 0, 1]], "a quiet feature explodes", 1e-3)


@scripts(*POLICY)
def test_moments_standardise_tiny_units_and_leave_constants_at_zero(script):
    moments = script.Moments((2,))
    for _ in range(9):
        moments.update(torch.tensor([[-1e-7, 0.3], [1e-7, 0.3], [0, 0.3]] * 7))
    seen = moments.standardise(torch.tensor([[2e-7, 0.3]]))
    close(seen, [[3**0.5, 0]], "ε hides small units, or rounding is magnified", 1e-2)


@scripts(*CONTINUOUS, *POLICY)
def test_actions_stay_inside_a_float64_box(script):
    kwargs = {"bound": 0.3, "dtype": "float64"}
    train(script, env_id="odd_envs:Bounded", env_kwargs=kwargs)  # the env asserts it
    edges = script.load("run").to_env(torch.tensor([[-1.0, 1]]))[0].numpy()
    assert odd_envs.Bounded(**kwargs).action_space.contains(edges) and edges[1] > 0.2999


def test_bounds_of_the_largest_float_count_as_none():
    kwargs = {"bound": float(np.finfo("float32").max), "dtype": "float32"}
    with pytest.raises(UserError, match="unbounded Box actions: use a2c, acktr, gail or ppo"):
        train(ddpg, env_id="odd_envs:Bounded", env_kwargs=kwargs)
    train(ppo, env_id="odd_envs:Bounded", env_kwargs=kwargs)
    close(ppo.load("run").to_env(torch.tensor([[-7.0, 7]])), [[-7, 7]], "they are stretched")


@scripts(*mostly_slow(*ALL))
def test_a_simulator_that_opens_once_trains_evaluates_resumes_and_plays(script):
    odd_envs.Once.made = 0
    result = train_on(script, "Once", num_envs=1, eval_every=48, total_timesteps=128)
    assert (odd_envs.Once.made, odd_envs.Once.open) == (1, 0)
    assert [step for step, _ in metric("eval/episodic_return")] == [50, 100, 128]
    own_copy = None if script.__name__.startswith("algos.") else script.__file__
    assert play.play(play.Options(Path("run"), script=own_copy)) == result["eval_returns"]

    train_on(script, "Once", "undisturbed", num_envs=1, eval_every=0, total_timesteps=128)
    assert same_weights(*(checkpoint(name)["parts"]["agent"] for name in ("run", "undisturbed")))
    assert metric("charts/episodic_return") == metric("charts/episodic_return", "undisturbed")
    assert script.train(script.Args(resume="run", total_timesteps=160))["steps"] == 160


def test_an_env_may_keep_numpys_older_generator():
    assert train_on(dqn, "Older", num_envs=1, eval_every=64)["eval_return"] == 5


def test_a_second_instance_that_fails_points_to_one_env_and_leaves_none_open():
    with pytest.raises(AssertionError, match="--num-envs 1"):
        train_on(dqn, "Once")
    assert not odd_envs.Once.open


@scripts("dqn", "ppo")
@pytest.mark.parametrize(
    "name, kwargs, cause",
    [
        ("same_object", {}, "the same object each time"),
        *[(name, {}, "old Gym API.*shimmy") for name in ("FourValues", "NoSeed", "OnlyObs")],
        *[
            (f"Registered{name}-v0", {}, "old Gym API")
            for name in ("FourValues", "NoSeed", "OnlyObs")
        ],
        ("Shows", shows(0, 1, [3], 1, shown=[4]), r"shape \(4,\).*declares \(3,\)"),
        ("Shows", shows(0, 1, [16, 20], 1, shown=[20, 16]), r"\(20, 16\).*declares \(16, 20\)"),
        ("Worded", {}, r"observation\['mission'\] is a Mission.*--wrappers"),
    ],
)
def test_an_env_that_cannot_work_gets_one_line_and_no_folder(script, name, kwargs, cause):
    with pytest.raises(Exception, match=cause) as refusal:
        train_on(script, name, env_kwargs=kwargs)
    assert refusal.typename == "UserError" and "\n" not in str(refusal.value)
    assert not list(Path().iterdir())


def test_the_wrapper_suggested_for_a_text_entry_works():
    assert train_on(dqn, "Worded", wrappers=["FilterObservation(['image'])"])["eval_return"] == 5


@scripts(*ALL)
def test_ends_and_rewards_may_be_arrays_of_one(script):
    assert train_on(script, "ArrayEnds", total_timesteps=64)["eval_return"] == 5


@pytest.mark.parametrize(
    "shape, channels, planes",
    [
        ([13, 8, 8], "auto", (13, 8, 8)),
        ([8, 8, 111], "auto", (111, 8, 8)),
        ([9, 9, 40], "auto", (40, 9, 9)),
        ([6, 7, 13], "auto", (13, 6, 7)),
        ([6, 7, 13], "first", (6, 7, 13)),
    ],
)
def test_a_boards_planes_are_found_and_printed(shape, channels, planes, capsys):
    kwargs = shows(0, 1, shape, 0, 1, dtype="int8")
    train_on(dqn, "Shows", env_kwargs=kwargs, channel_order=channels, total_timesteps=4)
    assert checkpoint()["spec"]["obs_shape"] == planes
    assert "as {} planes of {}x{}; --channel-order".format(*planes) in capsys.readouterr().err


def test_a_saved_agent_keeps_its_reading():
    board = np.zeros((13, 8, 8), np.int8)
    board[12, 1, 2] = 1
    space = gym.spaces.Box(0, 1, board.shape, np.int8)
    as_released = Spec(obs_shape=(8, 13, 8), num_actions=2)
    assert prepare_obs(board, space, spec=as_released).nonzero().tolist() == [[0, 2, 12, 1]]

    kwargs = shows(0, 1, [13, 8, 8], 0, 1, dtype="int8")
    train_on(dqn, "Shows", env_kwargs=kwargs, channel_order="last", total_timesteps=4)
    saved = checkpoint()
    del (
        saved["spec"]["channels"],
        saved["args"]["channel_order"],
    )  # which leaves what that release saved
    torch.save(saved, "run/checkpoint.pt")
    config = Path("run/config.json")
    config.write_text(config.read_text().replace('"channel_order": "last",', ""))
    assert dqn.train(dqn.Args(resume="run", total_timesteps=8))["eval_return"] == 5
    assert checkpoint()["spec"]["obs_shape"] == (8, 13, 8) and play.play(play.Options(Path("run")))


@pytest.mark.slow
def test_an_evaluation_that_is_cut_says_so_and_the_flag_moves_the_cut(capsys):
    assert train_on(dqn, "Long", eval_episodes=1)["eval_return"] == 10_000
    [warning] = warnings_in(capsys)
    assert "cut at 10,000 steps" in warning and "--eval-max-steps" in warning
    assert dqn.train(dqn.Args(resume="run", eval_max_steps=20_000))["eval_return"] == 15_000
    assert not warnings_in(capsys)


@pytest.mark.parametrize("flags", [{}, {"eval_every": 64}, {"num_envs": 1, "eval_every": 64}])
def test_play_repeats_the_evaluation_of_an_env_that_draws_from_the_global_generators(flags):
    result = train_on(dqn, "Global", eval_episodes=3, **flags)
    assert play.play(play.Options(Path("run"))) == result["eval_returns"]
    assert len(set(result["eval_returns"])) == 3


@pytest.mark.parametrize("use", ["from common import GAIN", "import common; common.GAIN"])
def test_an_envs_own_common_is_explained(use):
    Path("common.py").write_text("GAIN = 2")
    Path("has_common.py").write_text(f"{use}\nfrom odd_envs import Plain")
    with pytest.raises(UserError, match="own `common` clashes.*fork"):
        train(dqn, env_id="has_common:Plain")


@pytest.mark.slow
def test_an_envs_own_common_works_with_a_fork():
    Path("common.py").write_text("GAIN = 2")
    Path("has_common.py").write_text("from common import GAIN\nfrom odd_envs import Plain")
    python(ROOT / "tools/fork.py", "dqn", "mine.py")
    assert "evaluation 5.0" in python("mine.py", "--env-id=has_common:Plain", *words(brief(dqn)))


@pytest.mark.parametrize("algo", ["fqf", "ppo"])
def test_a_copy_may_postpone_its_annotations(algo):
    shutil.copy(ROOT / f"algos/{algo}.py", path := Path("postponed.py"))
    path.write_text(
        path.read_text().replace('\n"""\n', '\n"""\nfrom __future__ import annotations\n', 1)
    )
    Path("exported.py").write_text(export("postponed.py"))
    for name in ("postponed", "exported"):
        script = import_script(f"{name}.py")
        with pytest.raises(Exception, match="--gamma must be"):
            train(script, name, gamma=2)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sys.argv", ["", f"--run-dir={name}", *words(brief(algo))])
            script.main(script.train, script.Args, script.PRESETS)
        assert checkpoint(name)["step"] == 256
