"""One image of an observation: its array for the agent, and what that array loses."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from ..errors import RunError, UserError


def channels_come_last(shape: tuple[int, ...]) -> bool:
    """An end of 4 or less is too short for a side. Else the sides are the more alike pair."""
    if len(shape) != 3:
        return len(shape) == 4 and shape[3] <= shape[1]
    first, middle, last = shape
    if min(first, last) <= 4:
        return last < first
    return max(first, middle) / min(first, middle) < max(last, middle) / min(last, middle)


class Image:
    """[H, W], [H, W, C], [C, H, W] or a stack of colour images, as uint8 [channels, H, W]."""

    def __init__(self, space: gym.spaces.Box, channels: str, name: str) -> None:
        self._declared, self._name = space.shape, name
        last = channels_come_last(space.shape) if channels == "auto" else channels == "last"
        self._last = last and len(space.shape) > 2
        self.shape = self._planes(space.low).shape
        self._low, self._high = float(space.low.min()), float(space.high.max())
        if space.dtype == np.uint8 and self._high == 255:
            self._low = 0.0
        # Images are rounded to 256 levels, which a wide range or a table of floats won't survive.
        least_side = 16 if space.dtype.kind == "f" else 5
        self.is_plausible = self._high - self._low <= 255 and min(self.shape[1:]) >= least_side
        if channels != "auto" and not math.isfinite(self._high - self._low):
            raise UserError(f"--channel-order {channels} needs finite bounds, not {space}")
        self._least, self._most, self._rounded = math.inf, -math.inf, False

    def __call__(self, obs: Any) -> np.ndarray:
        if (obs := np.asarray(obs)).shape != self._declared:
            if obs.squeeze().shape != tuple(side for side in self._declared if side > 1):
                raise UserError(
                    f"the env gave {self._name} of shape {obs.shape}, but its observation_space "
                    f"declares {self._declared}: make them agree"
                )
            obs = obs.reshape(self._declared)
        if obs.dtype != np.uint8 or (self._low, self._high) != (0, 255):
            least, most = float(obs.min()), float(obs.max())
            if not math.isfinite(most - least):
                raise RunError("the env gave a NaN or an infinity in an observation")
            self._least, self._most = min(self._least, least), max(self._most, most)
            levels = (obs.astype(np.float32) - self._low) * (255 / ((self._high - self._low) or 1))
            obs = levels.round().clip(0, 255)
            self._rounded = self._rounded or bool(abs(levels - obs).max() > 1e-3)
        return np.array(self._planes(obs), np.uint8)

    def doubts(self) -> dict[str, str]:
        level = (self._high - self._low) / 255
        if self._least < self._low - level / 2 or self._most > self._high + level / 2:
            effect = "the rest is clipped"
        elif self._rounded and 0 < self._most - self._least < 16 * level:
            effect = "its 256 levels show little or nothing"
        else:
            return {}
        return {
            self._name: f"{self._name} is declared from {self._low:g} to {self._high:g} but has "
            f"run from {self._least:g} to {self._most:g}, so {effect}: declare the true range"
        }

    def _planes(self, image: np.ndarray) -> np.ndarray:
        return (np.moveaxis(image, -1, -3) if self._last else image).reshape(
            -1, *image.shape[-2 - self._last :][:2]
        )


def find_image(space: gym.spaces.Box, name: str, channels: str, saved: Any) -> Image | None:
    """`space` as an image, if it is one. A `saved` agent's input shape settles what auto meant."""
    for order in (channels, *["first", "last"] * (channels == "auto" and len(saved) == 3)):
        image = Image(space, order, name)
        if (image.is_plausible or order != "auto") and saved in ((), image.shape):
            return image
    return None
