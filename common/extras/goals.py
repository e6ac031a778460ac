"""Gymnasium-Robotics' goal interface: where an observation has its goals, and what they pay."""

from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from ..errors import UserError

_GOAL_KEYS = ("achieved_goal", "desired_goal")


def find_goals(env: gym.Env[Any, Any]) -> tuple[slice, ...]:
    """The achieved and the desired goal's places in a flat observation, if it is a goal env."""
    space, places, start = env.observation_space, {}, 0
    if isinstance(space, gym.spaces.Dict) and env.has_wrapper_attr("compute_reward"):
        for key, entry in space.items():
            if isinstance(entry, gym.spaces.Box | gym.spaces.MultiBinary):
                places[key] = slice(start, start + gym.spaces.flatdim(entry))
            start += gym.spaces.flatdim(entry)
    return tuple(places[key] for key in _GOAL_KEYS) if places.keys() >= {*_GOAL_KEYS} else ()


def judge_goals(env: Any, achieved: np.ndarray, desired: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each row's pair of flat goals, the reward and whether it would end the episode."""
    spaces = [env.observation_space[key] for key in _GOAL_KEYS]
    achieved, desired = (
        flat.reshape(-1, *space.shape).astype(space.dtype)
        for flat, space in zip((achieved, desired), spaces, strict=True)
    )
    rewards, ends = _by_row(env, "compute_reward", achieved, desired), np.zeros(len(desired))
    if env.has_wrapper_attr("compute_terminated"):
        with suppress(NotImplementedError):
            ends = _by_row(env, "compute_terminated", achieved, desired)
    return rewards.astype(np.float32), ends.astype(bool)


def _by_row(env: Any, name: str, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
    """One call for the batch. The interface also allows a method that takes one pair at a time."""
    method, count = env.get_wrapper_attr(name), len(desired)
    with suppress(ValueError, TypeError, LookupError):
        if np.shape(values := method(achieved, desired, np.full(count, {}))) == (count,):
            return np.asarray(values)
    try:
        return np.reshape([method(*pair, {}) for pair in zip(achieved, desired, strict=True)], -1)
    except KeyError as error:
        raise UserError(
            f"the env's {name} reads info[{error}], which a replayed step doesn't have: "
            "put what it needs into achieved_goal"
        ) from error
