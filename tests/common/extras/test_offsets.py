from common.spaces import RewardScaler

import numpy as np
import pytest
from helpers import close
from torch import tensor

NEAR_100 = np.float32([99, 101])


def play(scaler, *steps):
    for done in steps:
        scaler.update(NEAR_100, np.array(done, bool))
    return scaler


@pytest.mark.parametrize("centre, base", [("rewards", 0), ("values", 1000)])
def test_a_constant_is_no_part_of_the_scale(centre, base):
    scaler = play(RewardScaler(0.9, centre=centre), [0, 0], [0, 0])
    close([scaler.offset, scaler.scale, scaler.largest], [100, 1, 1.9], "it is not taken out")
    close(scaler.restore(tensor(2.0)), base + 2, "values lack its discounted sum")


@pytest.mark.parametrize("rewards", [[1, 1], [0, 0], [3, 5], [-1, 2]])
def test_first_rewards_that_are_equal_or_well_spread_have_no_offset(rewards):
    scaler = RewardScaler(0.9, centre="rewards")
    scaler.update(np.float32(rewards))
    assert play(scaler, [0, 0]).offset == 0


def test_episodes_of_one_length_keep_the_offset():
    assert play(RewardScaler(centre="rewards"), *[[0, 0], [1, 1]] * 3).offset == 100


@pytest.mark.parametrize(
    "centre, steps",
    [
        ("rewards", [[0, 0], [0, 1]]),
        ("rewards", [[0, 0], [1, 1], [1, 1]]),
        ("rewards", [[1, 1], [0, 0], [1, 1]]),
        ("values", [[0, 0], [1, 1]]),
    ],
)
def test_an_early_end_drops_it_for_good(centre, steps):
    scaler = play(RewardScaler(0.9, centre=centre), *steps)
    close(scaler.scale, 100, "the statistics are still those without the constant")
    resumed = RewardScaler(0.9, centre=centre)
    resumed.load_state_dict(scaler.state_dict())
    for each in (scaler, resumed):
        assert play(each, [0, 0]).offset == each.base == 0


def test_undiscounted_values_have_no_base():
    assert play(RewardScaler(1.0, centre="values"), [0, 0]).base == 0


def test_a_resumed_run_keeps_its_offset_and_still_watches_for_an_early_end():
    scaler = RewardScaler(centre="rewards")
    scaler.load_state_dict(play(RewardScaler(centre="rewards"), [0, 0]).state_dict())
    scaler.update(NEAR_100 + 3, np.zeros(2, bool))
    assert scaler.offset == 100 and play(scaler, [1, 0]).offset == 0
