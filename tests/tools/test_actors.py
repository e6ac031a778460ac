"""tools/actors.py, without Ray. test_cluster.py runs it on Ray."""

import json
import pickle
from pathlib import Path
from types import SimpleNamespace

from algos import dqn
from common.envs import Envs, env_seeds
from common.errors import UserError
from common.randomness import TRAINING
from common.replay import Replay
from common.spaces import Scaler
from tools import actors, fork, play, plot
from tools.scripts import import_script

import numpy as np
import pytest
import torch
from helpers import (
    VALUE,
    checkpoint,
    close,
    metric,
    same_weights,
    scripts,
    train,
)
from stand_in_actors import train_with_actors

SHORT_PONG = {"env_id": "Pong", "env_kwargs": {"max_num_frames_per_episode": 120}}
IDLE = {"learning_starts": 10**4, "eval_episodes": 1, "eval_max_steps": 1}  # it only plays


def weights(folder="run"):
    return checkpoint(folder)["parts"]["agent"]


def test_three_actors_get_ape_xs_epsilons_and_one_gets_the_first():
    epsilons = [actors.final_epsilon(index, 3) for index in range(3)]
    close(epsilons, [0.4, 0.01619, 0.00066], "the exponent is divided by N - 1, not N")
    assert actors.final_epsilon(0, 1) == 0.4


def test_each_actor_explores_at_its_own_rate():
    flags = {"env_id": "toy_envs:Counter-v0", "env_kwargs": {"length": 1}, "learning_rate": 0.0}
    flags |= {"num_envs": 30, "num_actors": 3, "total_timesteps": 9600, "train_frequency": 1e6}
    _, team = train_with_actors(dqn, **flags, exploration_steps=1, learning_starts=30)
    for index, epsilon in enumerate([0.4, 0.01619, 0.00066]):
        taken = np.array([move.actions for each in team.played[2:] for move in each[index]])
        others = 1 - np.bincount(taken.ravel()).max() / taken.size
        assert others == pytest.approx(epsilon * 2 / 3, abs=0.003 + 0.1 * epsilon)


def test_four_rounds_act_with_the_weights_0_0_1_and_2():
    agent, versions = torch.nn.BatchNorm1d(1), []
    move = actors.Move._make(np.zeros(1) for _ in actors.Move._fields)
    team = SimpleNamespace(
        request=lambda weights, step: versions.append((weights["num_batches_tracked"], step)),
        gather=lambda: [[move]],
    )
    for _ in zip(range(3), actors.rounds(team, agent, 100, 10), strict=False):
        agent.num_batches_tracked += 1  # learning
    assert versions == [(0, 100), (0, 110), (1, 120), (2, 130)]


@pytest.mark.parametrize(
    "flags",
    [
        SHORT_PONG,
        {"env_id": "CartPole-v1"},
        {"env_id": "toy_envs:Random-v0", "env_kwargs": {"kind": "image", "shape": [20, 20, 3]}},
    ],
    ids=["frames", "vectors", "colour"],
)
def test_the_replay_gets_what_it_would_from_the_same_envs_in_one_process(flags, monkeypatch):
    watched = []
    monkeypatch.setattr(Scaler, "update", lambda _, obs: watched.append(obs.clone()))
    _, team = train_with_actors(dqn, **flags, num_actors=3, n_step=3, **IDLE)
    args, shrink = team.run.args, team.actors[0].agent.scaler.shrink
    envs = Envs(args.env_id, num_envs=4, env_kwargs=args.env_kwargs, terminal_on_life_loss=True)
    expected, found = (Replay.from_flags(envs, args, shrink=shrink) for _ in range(2))
    obs, episodes = envs.reset_each(env_seeds((1, TRAINING, 0, 0), 4)), 0
    moves = [actors.join(each) for played in team.played for each in zip(*played, strict=True)]
    for move, seen in zip(moves, watched, strict=True):
        assert torch.equal(seen, shrink(obs))
        step = envs.step(actions := torch.from_numpy(move.actions))
        expected.add(obs, actions, step)
        obs, episodes = step.obs, episodes + step.done.sum()
    envs.close()
    found.load_state_dict(checkpoint()["processes"][0]["own"]["replay"])
    expected.end_episodes(np.ones(4, bool))  # as loading does
    assert same_weights(found.tables(), expected.tables())
    assert len(metric("charts/episodic_return")) == episodes > 3


def test_a_frame_crosses_the_wire_once_and_at_the_size_that_the_replay_keeps():
    _, team = train_with_actors(dqn, **SHORT_PONG, **IDLE, num_actors=1, num_envs=4, num_steps=64)
    [[moves]] = team.played
    starts = sum(move.starts.sum() for move in moves)
    assert sum(x.frames.nbytes + x.first_frames.nbytes for x in moves) == (256 + starts) * 42 * 42
    assert len(pickle.dumps(moves)) < (256 + starts) * 42 * 42 * 1.1


def test_no_return_or_stack_runs_on_from_a_dead_actors_steps():
    flags = {"env_id": "toy_envs:Counter-v0", "env_kwargs": {"length": 1000}, "gamma": 0.5}
    _, team = train_with_actors(dqn, **flags, n_step=3, lost=(1, 64))  # after 16 steps an env
    replay = Replay.from_flags(team.run.envs, team.run.args, num_envs=4)
    replay.load_state_dict(checkpoint()["processes"][0]["own"]["replay"])
    batch = replay.sample(20_000)
    first, length = batch.obs[:, 0], (batch.next_obs - batch.obs)[:, 0]
    restarted = batch.indices % 4 >= 2
    assert set(length[~restarted].tolist()) == {3} and first[restarted].max() < 48
    assert set(zip(first[length < 3].tolist(), length[length < 3].tolist(), strict=True)) == {
        (14, 2),
        (15, 1),
    }
    close(batch.discounts, 0.5**length, "a lost episode bootstraps, as at a time limit")
    close(batch.rewards, 2 - 2 * 0.5**length, "a return stops where its actor died")

    _, team = train_with_actors(dqn, "pong", **SHORT_PONG, **IDLE, total_timesteps=64, lost=(1, 32))
    replay = Replay.from_flags(
        team.run.envs, team.run.args, num_envs=4, shrink=team.actors[0].agent.scaler.shrink
    )
    replay.load_state_dict(checkpoint("pong")["processes"][0]["own"]["replay"])
    ages = replay.tables()["ages"].view(-1, 4)[7:11]
    assert ages.T.tolist() == [[7, 8, 9, 10]] * 2 + [[7, 8, 0, 1]] * 2


@scripts("dqn")
def test_a_run_repeats_exactly_with_as_many_updates_as_the_script_makes(script):
    flags = {"per": True, "n_step": 3, "noisy": True, "total_timesteps": 128}
    for folder, seed in (("run", 1), ("again", 1), ("other", 2)):
        train_with_actors(script, folder, **flags, seed=seed)
    assert same_weights(weights(), weights("again"))
    assert not same_weights(weights(), weights("other"))
    train(script, "alone", **flags)
    updates = [checkpoint(x)["parts"]["optimizer"]["state"][0]["step"] for x in ("run", "alone")]
    assert updates == [(128 - 32) // 8] * 2


@scripts(*VALUE)
def test_each_value_script_has_the_parts_that_actors_borrow(script):
    train_with_actors(script, total_timesteps=48, eval_episodes=1)
    assert metric("losses/loss")


def test_a_run_plays_plots_and_resumes_with_other_actors_or_none():
    flags = {"env_id": "toy_envs:Counter-v0", "log_info": ["count"]}
    train_with_actors(dqn, **flags)
    assert {value for _, value in metric("charts/count")} == {2}
    config = json.loads(Path("run/config.json").read_text())
    assert (config["script"], config["args"]["num_actors"]) == ("dqn", 2)
    play.main(["run", "--no-window"])
    train(dqn, "alone", **flags)
    plot.main(["run", "alone", "--table=table.md"])
    assert Path("table.md").read_text().count("| toy_envs:Counter-v0 |") == 2

    result, team = train_with_actors(dqn, resume="run", num_actors=4, total_timesteps=512)
    assert result["steps"] == 512 and len(team.actors) == 4 and len(team.played) == 8
    assert dqn.train(dqn.Args(resume="run", total_timesteps=600))["steps"] == 600
    assert checkpoint()["processes"][0]["own"]["replay"]["adds"] == 150


def test_a_fork_is_trained_by_its_own_update():
    text = fork.fork("fqf", "mine.py")
    Path("mine.py").write_text(text.replace('"losses/loss"', '"losses/mine"'), encoding="utf-8")
    train_with_actors(import_script("mine.py"), total_timesteps=48)
    assert metric("losses/mine") and not metric("losses/loss")
    assert json.loads(Path("run/config.json").read_text())["script"] == "mine"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("ppo", "actors can't train ppo"),
        ("sac", "actors can't train sac"),
        ("--num-actors 2", "there is no script"),
        ("dqn --num-actors 0", "--num-actors must be"),
        ("dqn --num-actors 17", "17 actors can't share 16"),
        ("dqn --env-workers 2", "take the place of --env-workers"),
        ("dqn --env-id unity:editor", "can't share a Unity scene"),
        ("dqn --address auto", "HOST:PORT"),
        ("dqn --address ray://head:10001", "HOST:PORT"),
    ],
)
def test_a_mistake_is_refused_before_ray_starts_and_leaves_no_folder(
    words, message, capsys, monkeypatch
):
    monkeypatch.setattr("sys.argv", ["actors.py"])
    monkeypatch.setattr("tools.cluster.driver.multiprocessing", None)  # so that no Ray can start
    with pytest.raises((UserError, SystemExit)) as refusal:
        actors.main(words.split())
    assert message in f"{refusal.value}{capsys.readouterr().err}" and not list(Path().iterdir())
