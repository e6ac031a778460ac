"""The scalers, against hand arithmetic."""

from common.spaces import RewardScaler, Scaler, Spec

import pytest
import torch
from helpers import close
from torch import tensor


def vectors(size, **fields):
    return Spec(obs_shape=(size,), num_actions=2, **fields)


def test_features_are_standardised_over_all_batches_and_clipped_at_ten():
    scaler = Scaler(vectors(2))
    scaler.update(tensor([[0.0, 8], [2, 12]]))
    scaler.update(tensor([[6.0, 8], [8, 12]]))
    close(scaler.mean, [[4, 10]], "a batch is forgotten")
    close(scaler.variance, [[10, 4]], "the distance between the batches' means is left out")
    close(scaler(tensor([[4.0, 12], [-1e3, 1e3]])), [[0, 1], [-10, 10]], "it is not clipped")


def test_saved_statistics_give_the_same_inputs_and_reading_does_not_move_them():
    scaler, loaded = Scaler(vectors(1)), Scaler(vectors(1))
    scaler.update(tensor([[8.0], [12]]))
    loaded.load_state_dict(scaler.state_dict())
    for _ in range(2):
        close(loaded(tensor([[12.0]])), [[1]], "the statistics are not saved, or have moved")


def test_tiny_units_are_standardised_and_a_constant_stays_at_zero():
    scaler = Scaler(vectors(2))
    for _ in range(9):
        scaler.update(tensor([[-1e-7, 0.3], [1e-7, 0.3], [0, 0.3]] * 7))
    seen = scaler(tensor([[2e-7, 0.3]]))
    close(seen, [[6**0.5, 0]], "ε hides small units, or rounding is magnified", 0.2)
    close(seen[:, 0], [6**0.5], "ε hides small units", 1e-3)


def test_a_feature_is_ignored_while_it_is_zero_and_standardised_once_it_moves():
    scaler = Scaler(vectors(1))
    scaler.update(torch.zeros(2, 1))
    close(scaler(tensor([[0.0], [3]])), [[0], [0]], "it is divided by 0")
    scaler.update(tensor([[-1e-6], [1e-6]]))
    close(scaler(tensor([[1e-6]])), [[2**0.5]], "the statistics have stopped", 1e-3)


def test_first_observations_stand_in_until_the_first_update_and_never_after():
    scaler = Scaler(vectors(1))
    scaler.begin(tensor([[100.0], [300]]))
    close(scaler(tensor([[400.0]])), [[2]], "the first rollout is not scaled")
    scaler.update(tensor([[0.0], [2]]))
    scaler.begin(tensor([[100.0], [300]]))  # as in a resumed run
    close(scaler(tensor([[4.0]])), [[3]], "they stay in the statistics", 1e-3)


def test_without_standardising_vectors_pass_and_pixels_run_from_zero_to_one():
    scaler, obs = Scaler(vectors(2), standardise=False), tensor([[70.0, -3]])
    scaler.update(obs)
    close(scaler(obs), obs, "they are scaled or clipped")
    scaler = Scaler(Spec(obs_shape=(1, 1, 2), num_actions=2), standardise=False)
    close(scaler(tensor([[[[51, 255]]]]).byte()), [[[[0.2, 1]]]], "pixels are not over 255")


def test_images_lose_only_their_mean():
    scaler = Scaler(Spec(obs_shape=(1, 1, 2), num_actions=2))
    scaler.update(tensor([[[[0, 200]]], [[[128, 200]]]]).byte())
    close(scaler(tensor([[[[128, 168]]]]).byte()), [[[[1, -0.5]]]], "it is not (x - mean) / 64")


def test_a_mask_is_no_input_and_a_packed_image_is_scaled_as_an_image():
    scaler = Scaler(vectors(4, images=((1, 1, 1),), mask_size=2))
    scaler.update(tensor([[0.0, 8, 1, 0], [64, 12, 0, 1]]))
    close(scaler(tensor([[160.0, 14, 1, 1]])), [[2, 2]], "the parts are mixed up")


@pytest.mark.parametrize("stack, means", [(1, [10, 1, 255]), (2, [10, 0, 252])])
def test_halving_takes_the_mean_of_each_square_once(stack, means):
    scaler = Scaler(Spec(obs_shape=(stack, 80, 81), num_actions=2, stack=stack), halve=True)
    frames = torch.zeros(1, stack, 80, 81, dtype=torch.uint8)
    frames[..., :2, :6] = tensor([[4, 8, 1, 0, 255, 255], [12, 16, 0, 0, 255, 255]])
    small = scaler.shrink(frames)
    assert small.shape == (1, stack, 40, 40) and small[0, -1, 0, :3].tolist() == means
    close(scaler(small), scaler(frames), "a stored frame is halved again")


def test_a_typical_reward_is_the_mean_size_of_those_that_are_not_zero():
    scaler = RewardScaler()
    scaler.update(torch.zeros(2))
    close(scaler.scale, 1, "it is 0 before the first reward")
    scaler.update(tensor([-1.0, 0]))
    scaler.update(tensor([0.0, 9]))
    close(scaler(tensor([10.0, 0, -1e3])), [2, 0, -200], "zeros count, or it shifts or clips", 1e-3)


@pytest.mark.parametrize("by_returns", [False, True])
def test_rewards_too_small_to_square_have_a_scale(by_returns):
    scaler = RewardScaler(0.9, by_returns=by_returns)
    scaler.update(tensor([1e-30, 3e-30]))
    close(scaler(tensor(4e-30)), 2, "their squares are 0")


def test_clipped_rewards_keep_a_scale_of_exactly_one():
    scaler = RewardScaler(0.99)
    for rewards in (torch.randn(200, 7) / 2).trunc().sign():
        scaler.update(rewards, torch.rand(7) < 0.1)
        assert scaler.scale == 1


def test_by_returns_the_scale_is_the_standard_deviation_of_each_episodes_discounted_return():
    scaler = RewardScaler(gamma=0.5, by_returns=True)
    scaler.update(tensor([[2.0, -2]]), tensor([[False, True]]))  # returns 2 and -2
    close(scaler.scale, 2, "the first returns are wrong")
    scaler.update(tensor([[2.0, 0]]), tensor([[False, False]]))  # 3, and a new episode's 0
    close(scaler.scale, 2, "it is below a typical reward")  # the standard deviation is 1.92
    scaler.update(tensor([[2.0, -2]]), tensor([[False, False]]))  # 3.5 and -2
    close(scaler.scale, (33.25 / 6 - 0.75**2) ** 0.5, "a return runs past its episode, or is lost")
    close(scaler.largest, 3.5, "it is not the largest return's size")
