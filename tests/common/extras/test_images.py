"""Which arrays are images, and where their channels are."""

from pathlib import Path

from algos import dqn
from common.spaces import Spec, prepare_obs
from tools import play

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import checkpoint
from run_helpers import shows, train_on


def test_a_table_with_a_wide_range_is_not_rounded_to_an_image():
    table = np.arange(25).reshape(5, 5)
    assert prepare_obs(table, gym.spaces.Box(0, 65536, (5, 5), int)).tolist() == [list(range(25))]


def test_channels_are_moved_not_reshaped():
    image = np.zeros((8, 9, 3), np.uint8)
    image[1, 2, 0] = 255
    planes = prepare_obs(image, gym.spaces.Box(0, 255, image.shape, np.uint8))
    assert planes.nonzero().tolist() == [[0, 0, 1, 2]]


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
    saved["args"]["origin"] = saved.pop("origin")
    torch.save(saved | {"format": 1}, "run/checkpoint.pt")
    config = Path("run/config.json")
    config.write_text(config.read_text().replace('"channel_order": "last",', ""))
    assert dqn.train(dqn.Args(resume="run", total_timesteps=8))["eval_return"] == 5
    assert checkpoint()["spec"]["obs_shape"] == (8, 13, 8) and play.play(play.Options(Path("run")))
