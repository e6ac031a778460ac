"""Atari's names and protocol, and the facts about the emulator that they rely on."""

from contextlib import closing

from algos import fqf
from common.envs import Envs
from common.envs.atari import find_protocol

import pytest
import torch
from helpers import metric, same_weights, train
from run_helpers import weights


@pytest.mark.parametrize(
    "name, game, sticky",
    [
        *[(name, "pong", 0) for name in ("Pong", "pong", "PongNoFrameskip-v4")],
        *[(name, "ms_pacman", 0) for name in ("ms_pacman", "MsPacman", "Ms. Pac-Man")],
        ("Space Invaders", "space_invaders", 0),
        ("ALE/Pong-v5", "pong", 0.25),
    ],
)
def test_names_resolve_to_a_game_and_protocol(name, game, sticky):
    protocol = find_protocol(name, {})
    assert (protocol["game"], protocol["repeat_action_probability"]) == (game, sticky)
    assert (protocol["frameskip"], protocol["noop_max"]) == (4, 30)


def test_atari_scores_are_raw_whole_games_while_the_learner_sees_clipped_lives():
    with closing(Envs("SpaceInvaders", terminal_on_life_loss=True)) as envs:
        obs, steps = envs.reset(seed=0), []
        assert not obs[0, :3].any() and obs[0, 3].any()
        while not (steps and steps[-1].done):
            steps.append(envs.step(torch.randint(6, (1,))))
    rewards = [step.reward[0] for step in steps]
    assert sum(step.terminal[0] for step in steps) == 3  # its lives
    assert set(rewards) == {0, 1}
    assert steps[-1].episode_return >= 5 * sum(rewards)  # no invader is worth less
    assert steps[-1].episode_length == len(steps)
    assert not steps[-1].obs[0, :3].any() and steps[-1].next_obs[0, 0].any()


def test_calls_that_would_hang_the_emulator_raise():
    with closing(Envs("Pong")) as envs:
        envs.reset(seed=0)
        with pytest.raises(RuntimeError, match="send"):
            envs.recv()
        with pytest.raises(ValueError, match="action space"):
            envs.send(torch.tensor([6]))
        envs.send(torch.tensor([0]))
        assert not envs.reset(seed=0)[0, :3].any()


@pytest.mark.slow
def test_an_atari_run_repeats_with_the_emulators_on_threads():
    # Long enough for a point to be lost: until then no gradient depends on the frames.
    flags = {"env_id": "ALE/Pong-v5", "env_kwargs": {"max_num_frames_per_episode": 400}}
    flags |= {"threads": 2, "num_envs": 2, "eval_episodes": 1, "total_timesteps": 192}
    for name in "ab":
        train(fqf, name, per=True, n_step=3, **flags)
    first, second = (weights(name) for name in "ab")
    assert same_weights(first, second) and first["head.action_stream.1.weight"].any()
    assert metric("charts/frames", "a")[-1] == (192, 768)
