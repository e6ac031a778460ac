"""What an env's observations and actions look like to an agent."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from .errors import UserError


@dataclass(frozen=True, kw_only=True)
class Spec:
    """All that is needed to build an agent. It is saved with the weights."""

    obs_shape: tuple[int, ...]  # (features,) as float32, or (channels, height, width) as uint8
    num_actions: int  # the choices of a Discrete space, or the numbers in a Box action
    discrete: bool = True
    first_action: int = 0  # a Discrete space's start
    action_shape: tuple[int, ...] = ()  # a Box space's shape and flattened bounds
    action_low: tuple[float, ...] = ()
    action_high: tuple[float, ...] = ()
    stack: int = 1  # above 1, the channels are the latest frames, oldest first

    @property
    def pixels(self) -> bool:
        return len(self.obs_shape) == 3


def prepare_obs(obs: Any, space: gym.Space[Any]) -> Tensor:
    """Turn one raw observation from `space` into an agent's input: a batch of one, on the CPU."""
    return torch.from_numpy(encode_obs(obs, space, _is_image(space))[None])


def _channels_come_last(shape: tuple[int, ...]) -> bool:
    if len(shape) == 4:
        return shape[3] <= shape[1]
    return len(shape) == 3 and (shape[2] < shape[0] or shape[0] == shape[1] != shape[2] < 32)


def _to_planes(image: np.ndarray) -> np.ndarray:
    """[H, W], [H, W, C], [C, H, W] or a stack of colour images, as [channels, H, W]."""
    if _channels_come_last(image.shape):
        image = np.moveaxis(image, -1, -3)
    return image.reshape(-1, *image.shape[-2:])


def _is_image(space: gym.Space[Any]) -> bool:
    if not isinstance(space, gym.spaces.Box) or not 2 <= len(space.shape) <= 4:
        return False
    side = min(_to_planes(space.low).shape[1:])
    # Images are rounded to 256 levels, which a wide range or a table of floats would not survive.
    narrow = float(space.high.max()) - float(space.low.min()) <= 255
    return narrow and side >= (16 if space.dtype.kind == "f" else 5)


def encode_obs(obs: Any, space: Any, image: bool) -> np.ndarray:
    """Always a copy, since an env may reuse its observation's memory."""
    if image:
        if space.dtype != np.uint8 or space.high.max() != 255:
            low, high = float(space.low.min()), float(space.high.max())
            levels = (np.asarray(obs, np.float32) - low) * (255 / ((high - low) or 1))
            if not np.isfinite(levels).all():
                raise FloatingPointError
            obs = levels.round().clip(0, 255)
        return np.array(_to_planes(np.asarray(obs)), np.uint8)
    if not isinstance(space, gym.spaces.Box):
        obs = gym.spaces.flatten(space, obs)
    return np.array(obs, np.float32).reshape(-1)


def describe_spaces(observations: gym.Space[Any], actions: gym.Space[Any]) -> Spec:
    if isinstance(observations, gym.spaces.Box) and _is_image(observations):
        shape = _to_planes(observations.low).shape
    elif observations.is_np_flattenable:
        shape = (int(gym.spaces.flatdim(observations)),)
    else:
        raise UserError(f"observations of no fixed size ({observations}) need a wrapper first")
    if isinstance(actions, gym.spaces.Discrete):
        return Spec(obs_shape=shape, num_actions=int(actions.n), first_action=int(actions.start))
    if isinstance(actions, gym.spaces.Box) and actions.dtype.kind == "f":
        return Spec(
            obs_shape=shape,
            num_actions=actions.low.size,
            discrete=False,
            action_shape=actions.shape,
            action_low=tuple(actions.low.ravel().tolist()),
            action_high=tuple(actions.high.ravel().tolist()),
        )
    raise UserError(f"no script serves {actions} actions: wrap them as Discrete or a float Box")


def channels_last(frames: Tensor) -> Tensor:
    """The same [batch, channels, H, W] images, in the layout that convolutions run fastest on.

    Stacking bytes is several times faster than `Tensor.contiguous(memory_format=...)`.
    """
    return torch.stack(frames.unbind(1), dim=-1).permute(0, 3, 1, 2)
