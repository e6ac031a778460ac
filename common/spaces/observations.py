"""From an env's raw observation to an agent's input."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from .spec import Spec


class Reading(NamedTuple):
    """How to read observations."""

    channels: str = "auto"
    time_feature: bool = False
    action_mask: bool = False
    images: str = "alone"  # which ones the agent convolves: "none", "alone" or "packed" too
    obs_shape: tuple[int, ...] = ()  # a saved agent's, which settles what `auto` meant
    extras: tuple[str, ...] = ()  # the entries of `Spec.extras` that the agent reads

    @classmethod
    def of(cls, spec: Spec) -> Self:
        images = "alone" if spec.pixels else "packed" if spec.images else "none"
        shape, masked = spec.obs_shape if spec.pixels else (), spec.mask_size > 0
        return cls(spec.channels, spec.time_feature, masked, images, shape, tuple(spec.extras))


class Encoder:
    """Anything of a fixed size, as flat float32. A Discrete becomes one-hot."""

    def __init__(self, space: gym.Space[Any]) -> None:
        self.space, self.notes, self._is_box = space, list[str](), isinstance(space, gym.spaces.Box)
        self.shape: tuple[int, ...] = (int(gym.spaces.flatdim(space)),)
        self.fields = {"obs_shape": self.shape, "space": describe_space(space)}  # of `Spec`

    def __call__(self, obs: Any, *_: Any, final: bool = False) -> np.ndarray:
        flat = obs if self._is_box else gym.spaces.flatten(self.space, obs)
        return np.array(flat, np.float32).reshape(self.shape)  # a copy: the env may reuse it


def make_encoder(space: gym.Space[Any], reading: Reading, actions: Mapping[str, Any]) -> Any:
    """One that checks, and takes any space. A mask needs the `actions`' fields of `Spec`."""
    from ..extras.composite import CompositeEncoder

    return CompositeEncoder(space, reading, actions)


def describe_space(space: Any) -> list[Any]:
    """The name of a space's class, and its settings as plain values that a checkpoint can hold."""
    if isinstance(space, gym.spaces.Box):
        low, high = (space.low.min(), space.high.max()) if space.low.size else np.zeros(2)
        return ["Box", [low.item(), high.item(), space.shape, np.dtype(space.dtype).name]]
    sizes = (getattr(space, name, 0) for name in ("n", "nvec", "start"))
    return [type(space).__name__, [np.asarray(size).tolist() for size in sizes]]


def channels_last(frames: Tensor) -> Tensor:
    """The same [batch, channels, H, W] images, in the layout that convolutions run fastest on."""
    return torch.stack(frames.unbind(1), dim=-1).permute(0, 3, 1, 2)  # faster than `contiguous`
