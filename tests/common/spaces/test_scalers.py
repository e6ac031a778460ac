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
    close(seen, [[3**0.5, 0]], "ε hides small units, or rounding is magnified", 1e-2)


def test_after_a_warm_up_a_feature_in_tiny_units_is_seen_and_is_still_seen_to_grow():
    scaler = Scaler(vectors(3), warm_up=True)
    scaler.update(tensor([[-1e-6, -1, 5], [1e-6, 1, 5]]))
    close(scaler(tensor([[3e-6, 3, 5]])), [[1, 2.985, 0]], "ε hides small units", 1e-3)
    close(scaler(tensor([[0.5, 0, 5.1]])), [[15, 0, 1]], "a quiet feature explodes", 1e-3)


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


def test_rewards_are_divided_by_the_standard_deviation_of_each_episodes_discounted_return():
    scaler = RewardScaler(gamma=0.5)
    scaler.update(tensor([[2.0, 4]]), tensor([[False, True]]))  # returns 2 and 4
    scaler.update(tensor([[7.0, 6]]), tensor([[False, False]]))  # 8, and a new episode's 6
    close(scaler.variance, [5], "a return runs past its episode, or is lost between calls")
    close(scaler(tensor([5.0, 0, -1e3])), [5**0.5, 0, -10], "rewards are shifted, or not clipped")
