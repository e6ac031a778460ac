"""From an env's raw observation to an agent's input."""

import functools
import math
import operator
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from ._parts import Image, Vector
from ._spec import Spec


class Reading(NamedTuple):
    """How to read observations."""

    channels: str = "auto"
    time_feature: bool = False
    action_mask: bool = False
    packs_images: bool = False  # whether the agent can find images inside a vector
    obs_shape: tuple[int, ...] = ()  # a saved agent's, which settles what `auto` meant
    team: bool = False  # whether the agents are one env together, with a flat observation

    @classmethod
    def of(cls, spec: Spec) -> Self:
        masked, packed = spec.mask_size > 0, bool(spec.images)
        team = bool(spec.team)
        return cls(spec.channels, spec.time_feature, masked, packed, spec.obs_shape, team)


def _leaves(space: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for key, entry in space.items() if isinstance(space, Mapping) else enumerate(space):
            yield from _leaves(entry, (*path, key))
    else:
        yield path, space


def _name_of(path: tuple[Any, ...]) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path) if path else "an observation"


def _as_image(space: Any, channels: str, name: str) -> Image | None:
    if isinstance(space, gym.spaces.Box) and 2 <= len(space.shape) <= 4 and channels != "flat":
        image = Image(space, channels, name)
        return image if image.is_plausible or channels != "auto" else None
    return None


def _check_size(space: Any, name: str) -> None:
    with suppress(NotImplementedError):  # a space of the env's own
        if space.is_np_flattenable:
            return
    raise UserError(
        f"{name} is a {type(space).__name__}, which has no fixed size: drop it with a wrapper, "
        "such as --wrappers \"FilterObservation(['image'])\""
    )


class Encoder:
    def __init__(self, space: gym.Space[Any], reading: Reading, num_actions: int = 0) -> None:
        self._reading, self._mask_size = reading, num_actions * reading.action_mask
        leaves, extra = dict(_leaves(space)), reading.time_feature + self._mask_size
        for path, leaf in leaves.items():
            _check_size(leaf, _name_of(path))
        channels = reading.channels
        if channels == "auto" and reading.obs_shape and () in leaves and not reading.packs_images:
            for channels in ("auto", "first", "last", "flat"):
                with suppress(UserError):
                    if (
                        _as_image(space, channels, "") or Vector(space, "")
                    ).shape == reading.obs_shape:
                        break
            else:
                channels = "auto"
        found = {path: _as_image(leaf, channels, _name_of(path)) for path, leaf in leaves.items()}
        images = {path: image for path, image in found.items() if image}
        if reading.channels != "auto" and not any(len(x.shape or ()) > 1 for x in leaves.values()):
            raise UserError(
                "--channel-order has no effect on observations without images: leave it out"
            )

        self.notes: list[str] = []  # how it reads them, for the start of a run
        self._flattened: list[str] = []
        self._parts: dict[tuple[Any, ...], Image | Vector] = {**images}
        self._pixels = () in images and not extra and not reading.team
        if images and not self._pixels and reading.packs_images:
            others = (path for path in leaves if path not in images)
            self._parts |= {path: Vector(leaves[path], _name_of(path)) for path in others}
        elif () in images and extra:
            raise UserError("this script can't add --time-feature to images: use a2c or ppo")
        elif not self._pixels:
            self._flattened, images = list(map(_name_of, images)), {}
            self._parts = {(): Vector(space, _name_of(()))}
        for path, leaf in leaves.items():
            if path in images:
                planes, height, width = images[path].shape
                how = f"{planes} planes of {height}x{width}"
            elif len(leaf.shape or ()) > 2:
                how = "a flat vector"
            else:
                continue
            self.notes.append(
                f"Reading {_name_of(path)} {leaf.shape} as {how}; --channel-order sets this"
            )
        size = sum(math.prod(part.shape) for part in self._parts.values()) + extra
        self.fields: dict[str, Any] = {  # of `Spec`
            "obs_shape": images[()].shape if self._pixels else (size,),
            "images": () if self._pixels else tuple(image.shape for image in images.values()),
            "time_feature": reading.time_feature,
            "mask_size": self._mask_size,
            "channels": reading.channels,
        }
        self._whole = None if extra else self._parts.get(())

    def __call__(self, obs: Any, info: Any, elapsed: int, *, final: bool = False) -> np.ndarray:
        """`elapsed` is the episode's steps so far. Nothing acts on a `final` observation."""
        if self._whole:
            return self._whole(obs)
        pieces: list[Any] = []
        for path, part in self._parts.items():
            try:
                pieces.append(part(functools.reduce(operator.getitem, path, obs)).reshape(-1))
            except LookupError:
                raise UserError(f"the env gave no {_name_of(path)}, which it declares") from None
        if self._reading.time_feature:
            pieces.append([0.001 * elapsed])
        if self._mask_size:
            pieces.append(np.ones(self._mask_size) if final else self._mask(info))
        return np.concatenate(pieces, dtype=np.float32)

    def doubts(self) -> dict[str, str]:
        """What the observations so far have lost on their way in, by a key for each part."""
        found = {f"values of {path}": part.doubt() for path, part in self._parts.items()}
        for name in self._flattened:
            found[name] = (
                f"the image {name} is flattened: a2c and its children convolve it by default"
            )
        return {key: text for key, text in found.items() if text}

    def _mask(self, info: Any) -> np.ndarray:
        if not isinstance(info, Mapping) or "action_mask" not in info:
            raise UserError('--action-mask needs info["action_mask"] from every reset and step')
        mask = info["action_mask"]  # Gymnasium gives a MultiDiscrete's as one array a branch
        mask = np.hstack(mask) if isinstance(mask, tuple | list) else np.ravel(mask)
        if len(mask) != self._mask_size:
            raise UserError(f'info["action_mask"] has {len(mask)} entries, not {self._mask_size}')
        return mask != 0


def prepare_obs(
    obs: Any,
    space: gym.Space[Any],
    *,
    spec: Spec | None = None,
    info: Mapping[str, Any] | None = None,
    elapsed: int | None = None,
) -> Tensor:
    """Turn one raw observation from `space` into an agent's input: a batch of one, on the CPU.

    With `spec=agent.spec` it reads as that agent's run did. A run with --action-mask needs the
    step's `info` too, and one with --time-feature the steps `elapsed` in the episode.
    """
    if spec and spec.time_feature and elapsed is None:
        raise UserError("this agent has --time-feature: give prepare_obs the steps `elapsed`")
    encode = (
        Encoder(space, Reading.of(spec), spec.num_actions) if spec else Encoder(space, Reading())
    )
    return torch.from_numpy(encode(obs, info, elapsed or 0)[None])


def channels_last(frames: Tensor) -> Tensor:
    """The same [batch, channels, H, W] images, in the layout that convolutions run fastest on.

    Stacking bytes is several times faster than `Tensor.contiguous(memory_format=...)`.
    """
    return torch.stack(frames.unbind(1), dim=-1).permute(0, 3, 1, 2)
