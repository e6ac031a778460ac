"""What Unity's messages about an agent mean, in Gymnasium's terms."""

import io
from math import prod
from typing import Any

import gymnasium as gym
import numpy as np

from ...errors import UserError

_PNG_START = b"\x89PNG\r\n\x1a\n"


def brain_actions(brain: Any) -> gym.Space[Any]:
    continuous, branches = brain.moves.continuous, list(brain.moves.branches)
    if not (continuous or branches):
        sizes = list(brain.old_sizes)
        continuous, branches = (sizes[0], []) if brain.old_is_continuous else (0, sizes)
    if bool(continuous) == bool(branches):
        raise UserError(
            f"the behaviour {brain.name} has {continuous} continuous actions and {len(branches)} "
            "discrete branches: give it one kind alone"
        )
    if continuous:
        return gym.spaces.Box(-1, 1, (continuous,))
    return gym.spaces.MultiDiscrete(branches) if branches[1:] else gym.spaces.Discrete(branches[0])


def sensor_shapes(agent: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(sensor.shape) for sensor in agent.sensors)


def sensors_space(shapes: tuple[tuple[int, ...], ...]) -> gym.Space[Any]:
    """The space of `read_sensors`. Those with three axes are images, and all others are flat."""
    spaces = [
        gym.spaces.Box(0, 1, x) if len(x) == 3 else gym.spaces.Box(-np.inf, np.inf, (np.prod(x),))
        for x in shapes
    ]
    return spaces[0] if len(spaces) == 1 else gym.spaces.Tuple(spaces)


def read_sensors(agent: Any) -> Any:
    arrays = [_read_sensor(sensor) for sensor in agent.sensors]
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def allowed_actions(agent: Any, space: gym.Space[Any]) -> np.ndarray:
    """The mask over all branches, in which true means allowed. Unity's means the opposite."""
    count = gym.spaces.flatdim(space)
    return ~np.array(agent.forbidden) if len(agent.forbidden) == count else np.ones(count, bool)


def blank_agent(agent: Any) -> Any:
    """A message with zeros in each of this agent's sensors, and no action forbidden."""
    shapes = sensor_shapes(agent)
    return type(agent)(sensors=[{"shape": x, "floats": {"values": [0] * prod(x)}} for x in shapes])


def needs_graphics(sensor: Any) -> bool:
    """Whether a sensor of a player without graphics is one that should have been rendered.

    The protocol doesn't say: a grid may be a PNG, and a camera floats. ML-Agents' default names
    tell them apart, and an image with another name is a camera if it is all one value.
    """
    name = sensor.name.lower()
    if len(sensor.shape) != 3:
        return False
    if "camera" in name or "rendertexture" in name:
        return True
    return "grid" not in name and bool(np.ptp(_read_sensor(sensor)) == 0)


def _read_sensor(sensor: Any) -> np.ndarray:
    array = _read_pngs(sensor) if sensor.compression else np.array(sensor.floats.values)
    return array.astype(np.float32).reshape(sensor.shape if sensor.shape[2:] else -1)


def _read_pngs(sensor: Any) -> np.ndarray:
    """From PNGs that follow each other, with three channels each."""
    from PIL import Image

    files = (io.BytesIO(_PNG_START + data) for data in sensor.pngs.split(_PNG_START)[1:])
    planes = np.concatenate([np.array(Image.open(file).convert("RGB")) for file in files], 2) / 255
    channels_first = tuple(sensor.shape[1:]) == planes.shape[:2]  # older players have them last
    count = sensor.shape[0 if channels_first else 2]
    mapping = np.array(sensor.mapping or ([0, 0, 0] if count == 1 else range(planes.shape[2])))
    channels = [planes[..., mapping == index].mean(2) for index in range(count)]
    return np.stack(channels, 0 if channels_first else 2)
