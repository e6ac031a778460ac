"""Envs and evaluation, and the facts about the emulator that they rely on."""

from contextlib import closing

from common.envs import Envs, atari_protocol, evaluate
from common.errors import UserError
from common.spaces import prepare_obs

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import POLICY, SEEING, VALUE, metric, mostly_slow, needs_box, scripts, train


def first_action(obs):
    return torch.zeros(len(obs), dtype=torch.long)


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
    protocol = atari_protocol(name, {})
    assert (protocol["game"], protocol["repeat_action_probability"]) == (game, sticky)
    assert (protocol["frameskip"], protocol["noop_max"]) == (4, 30)


@pytest.mark.parametrize("terminal", [False, True])
def test_a_step_holds_both_the_final_and_the_reset_observation(terminal):
    envs = Envs("toy_envs:Counter-v0", env_kwargs={"terminal": terminal})
    obs = envs.reset(seed=0)
    steps = [envs.step(first_action(obs)) for _ in range(3)]
    seen = [(s.next_obs.item(), s.obs.item(), s.terminal[0], s.done[0]) for s in steps]
    assert seen == [(1, 1, False, False), (2, 0, terminal, True), (1, 1, False, False)]
    assert steps[1].info == [{"count": 2}] and steps[1].episode_return == 2


@pytest.mark.parametrize("env_id", ["CartPole-v1", "ALE/Breakout-v5"])
def test_seeds_share_no_stream_and_repeat_at_any_thread_count(env_id):
    def streams(seed, threads):
        with closing(Envs(env_id, num_envs=2, threads=threads)) as envs:
            envs.reset(seed=seed)
            moves = [torch.full((2,), time % envs.spec.num_actions) for time in range(40)]
            played = torch.stack([envs.step(actions).obs for actions in moves], 1)
        return [stream.numpy().tobytes() for stream in played]

    first = streams(0, 1)
    assert len({*first, *streams(1, 1)}) == 4
    assert first == streams(0, 2)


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


@pytest.mark.parametrize(
    "kwargs, shape",
    [
        ({"kind": "discrete"}, (4,)),
        ({"kind": "tuple"}, (5,)),
        ({"kind": "dict"}, (6,)),
        ({"kind": "image", "shape": [40, 50, 3]}, (3, 40, 50)),
        ({"kind": "image", "shape": [3, 40, 50]}, (3, 40, 50)),
        ({"kind": "image", "shape": [7, 7, 3]}, (3, 7, 7)),
        ({"kind": "image", "shape": [2, 20, 24, 3]}, (6, 20, 24)),
        ({"kind": "float image", "shape": [20, 24]}, (1, 20, 24)),
    ],
)
def test_prepare_obs_gives_what_training_saw(kwargs, shape):
    obs = Envs("toy_envs:Random-v0", env_kwargs=kwargs).reset_each([7])
    env = gym.make("toy_envs:Random-v0", **kwargs)
    assert obs.shape == (1, *shape)
    assert torch.equal(prepare_obs(env.reset(seed=7)[0], env.observation_space), obs)


def test_an_env_that_shares_a_games_name_is_gymnasiums():
    assert Envs("Blackjack-v1").spec.obs_shape == (32 + 11 + 2,)


def test_a_table_with_a_wide_range_is_not_rounded_to_an_image():
    table = np.arange(25).reshape(5, 5)
    assert prepare_obs(table, gym.spaces.Box(0, 65536, (5, 5), int)).tolist() == [list(range(25))]


def test_channels_are_moved_not_reshaped():
    image = np.zeros((8, 9, 3), np.uint8)
    image[1, 2, 0] = 255
    planes = prepare_obs(image, gym.spaces.Box(0, 255, image.shape, np.uint8))
    assert planes.nonzero().tolist() == [[0, 0, 1, 2]]


@scripts(*mostly_slow(*SEEING))
@pytest.mark.parametrize("shape", [None, [7, 9, 3], [3, 40, 50]])
def test_every_script_trains_on_dicts_and_images(script, shape):
    kwargs = {"kind": "image", "shape": shape} if shape else {"kind": "dict"}
    kwargs["actions"] = "box" if needs_box(script) or script.Args.algo == "a2c" else "discrete"
    train(script, env_id="toy_envs:Random-v0", env_kwargs=kwargs, total_timesteps=64)
    env = gym.make("toy_envs:Random-v0", **kwargs)
    action = script.load("run").act(prepare_obs(env.reset()[0], env.observation_space))
    assert env.action_space.contains(action[0].numpy()) and metric("losses/loss")


@scripts(*VALUE, *POLICY)
def test_a_discrete_spaces_start_is_respected(script):
    # The env asserts that each action is in its space.
    assert train(script, env_id="toy_envs:Counter-v0", env_kwargs={"start": -7})["eval_return"] == 2


def test_actions_that_no_script_serves_are_refused():
    with pytest.raises(UserError, match="no script serves Tuple"):
        Envs("toy_envs:Random-v0", env_kwargs={"actions": "tuple"})
