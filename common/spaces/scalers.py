"""Running statistics that make an env's units irrelevant. An agent holds them, and so saves them.

Each counts its equally big `batches`, over all processes. With infinitely many, it is frozen.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..distributed import mean_over_processes
from .spec import Spec


class Scaler(nn.Module):
    """Observations to a network's inputs, of `shape`, by the statistics that `update` has seen.

    A vector's features are standardised, and clipped at 10. Images lose only their mean, since
    most pixels never change. Without `standardise`, vectors stay as they are and pixels run from
    0 to 1. With `halve`, images of 80 pixels or more become the mean of each 2×2.
    """

    def __init__(self, spec: Spec, *, standardise: bool = True, halve: bool = False) -> None:
        super().__init__()
        size, *sides = spec.obs_shape
        halves = halve and spec.pixels and min(sides) >= 80
        shape = (size, *(side // 2 for side in sides)) if halves else spec.obs_shape
        self.shape = (size - spec.mask_size, *shape[1:])  # a mask is no input
        self.spec, self.standardise, self.halves = spec, standardise, halves
        self.pixel_gain = 1 / 64 if standardise else 1 / 255
        self.batches, self.mean = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(1, *shape))
        if halves:  # pixels are rounded down to a multiple of this, which is free on Atari
            self.level = nn.Buffer(torch.tensor(4.0 if spec.stack > 1 else 1.0))
        if not spec.pixels:
            self.variance = nn.Buffer(torch.ones(1, size))
            self.gain = nn.Buffer(torch.full((1, size), float(not standardise)))
            self.clipped_gain = nn.Buffer(1 - self.gain)
            self._packed = packed = sum(map(math.prod, spec.images))  # pixels at a vector's start
            self.gain[:, :packed], self.clipped_gain[:, :packed] = self.pixel_gain, 0

    def shrink(self, frames: Tensor) -> Tensor:
        """Images at the size that the network sees. A replay may store them so."""
        if not self.halves or frames.shape[-1] == self.shape[-1]:
            return frames
        quick = self.spec.stack > 1 and frames.dtype == torch.uint8  # four times as fast
        quarters = frames >> 2 if quick else (frames / self.level).floor() * (self.level / 4)
        rows = quarters[:, :, :-1:2] + quarters[:, :, 1::2]
        means = rows[..., :-1:2] + rows[..., 1::2]
        return means if quick else means.ceil().to(frames.dtype)  # up, so a dim pixel still shows

    def update(self, obs: Tensor) -> None:
        if not self.standardise:
            return
        batch, share = self.shrink(obs).float(), self.batches.add_(1).reciprocal()
        mean = mean_over_processes(batch.mean(0))
        if not self.spec.pixels:
            variance = mean_over_processes((batch - mean).square_().mean(0))
            self.variance.lerp_(variance + (1 - share) * (mean - self.mean).square_(), share)
            # The second term keeps rounding small. A feature that has always been 0 is ignored.
            gain = self.variance.addcmul(mean, mean, value=1e-12).rsqrt_().nan_to_num_(posinf=0)
            self.clipped_gain[:, self._packed :].lerp_(gain[:, self._packed :], share.ceil())
        self.mean.lerp_(mean, share)

    def begin(self, obs: Tensor) -> None:
        """Scale a vector by these observations until the first `update`, if that is yet to come."""
        if not (self.spec.pixels or self.batches):
            self.update(obs)
            self.batches.zero_()

    def forward(self, obs: Tensor) -> Tensor:
        if self.spec.pixels:
            return (self.mean * -self.pixel_gain).add(self.shrink(obs), alpha=self.pixel_gain)
        deviations = obs - self.mean
        inputs = (deviations * self.clipped_gain).clamp(-10, 10).addcmul(deviations, self.gain)
        return inputs[:, : self.shape[0]] if self.spec.mask_size else inputs

    def mask(self, values: Tensor, obs: Tensor) -> Tensor:
        """`values`, [batch, actions], made very low where a mask at the end of `obs` forbids."""
        size = self.spec.mask_size
        return values.masked_fill(obs[:, -size:] == 0, -1e18) if size else values


class RewardScaler(nn.Module):
    """Divides by `scale`, a typical reward: the mean size of those that are not 0.

    On Atari that is 1. With `by_returns` it is at least the discounted return's standard deviation.
    With `centre`, a constant that swamps the first rewards is the `offset`, and no part of `scale`.
    A script takes it from its "rewards", or has `restore` add its sum, `base`, to its "values".
    """

    def __init__(self, gamma: float = 0.0, *, by_returns: bool = False, centre: str = "") -> None:
        super().__init__()
        self.gamma, self.by_returns, self.centre = gamma, by_returns, centre
        self.scale, self.offset, self.base = (nn.Buffer(torch.tensor(x)) for x in (1.0, 0.0, 0.0))
        self.largest = nn.Buffer(torch.zeros(()))  # the size of the largest discounted return
        self.batches, self.means = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(4))
        self._watch: Any = None
        self.count: Any = math.inf  # after an `update`, an env's rewards so far that were not 0
        self.returns, self.record = np.zeros(1, np.float32), 0.0  # by env; this process's largest

    def update(self, rewards: Tensor | np.ndarray, done: Any = False) -> None:
        """Take in one step, [envs], or several, [steps, envs]. Returns restart after `done`."""
        rewards, done = np.atleast_2d(*(torch.as_tensor(x).cpu().numpy() for x in (rewards, done)))
        returns = (rewards := self._centred(rewards, done) if self.centre else rewards).copy()
        for row, goes_on in zip(returns, np.broadcast_to(~done, returns.shape), strict=True):
            row += self.gamma * self.returns
            self.returns = row * goes_on
        means = np.mean([returns, returns**2, abs(rewards), rewards != 0], axis=(1, 2))
        new = mean_over_processes(self.means.new_tensor(means))
        mean, square, size, share_not_zero = self.means.lerp_(new, 1 / self.batches.add_(1))
        std = (square - mean * mean).relu().sqrt() if self.by_returns else 0
        self.scale.copy_((size / share_not_zero).clamp(min=std).where(size > 0, self.scale))
        self.record = max(self.record, abs(returns).max())
        self.count = share_not_zero * self.batches * len(rewards)
        self.largest.copy_(mean_over_processes(self.largest.clamp(min=self.record)))

    def _centred(self, rewards: np.ndarray, done: np.ndarray) -> np.ndarray:
        if not self._watch:
            swamped = not self.batches and 0 < 4 * rewards.std(dtype=float) < abs(rewards.mean())
            if not (self.offset or mean_over_processes(self.offset.new_tensor(swamped * 1.0))):
                self.centre = ""
                return rewards
            from ..extras.offsets import Offset

            self._watch = Offset(self, rewards)
        return self._watch.subtract(rewards, done)

    def forward(self, rewards: Tensor) -> Tensor:
        return rewards / self.scale

    def restore(self, outputs: Tensor) -> Tensor:
        return self.base.addcmul(outputs, self.scale)  # values, in the env's units
