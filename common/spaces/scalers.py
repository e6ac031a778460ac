"""Wrappers that an agent holds, so that their statistics are saved and exported with it."""

import math

import torch
from torch import Tensor, nn

from ..distributed import mean_over_processes
from .spec import Spec


class _Moments(nn.Module):
    """The mean and variance of all batches so far, over all processes. Batches are equally big."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.batches, self.mean = nn.Buffer(torch.zeros(())), nn.Buffer(torch.zeros(1, *shape))
        if len(shape) < 2:  # an image has only its mean
            self.variance = nn.Buffer(torch.ones(1, *shape))

    def _add(self, batch: Tensor) -> None:
        mean, share = mean_over_processes(batch.mean(0)), 1 / self.batches.add_(1)
        if batch.ndim <= 2:
            variance = mean_over_processes((batch - mean).square().mean(0))
            self.variance.lerp_(variance + (1 - share) * (mean - self.mean).square(), share)
        self.mean.lerp_(mean, share)

    def _inverse_std(self) -> Tensor:
        """Finite for a constant feature, or one in which only the rounding varies."""
        varies = self.variance > 1e-10 * self.mean.square()
        return (self.variance + self.variance.clamp(max=1e-8).where(varies, 1e-8)).rsqrt()


class Scaler(_Moments):
    """Observations to a network's inputs, of `shape`, by the statistics that `update` has seen.

    A vector's features are standardised, and clipped at 10. Images lose only their mean, since
    most pixels never change. Without `standardise`, vectors stay as they are and pixels run from
    0 to 1. With `halve`, images of 80 pixels or more become the mean of each 2×2.

    Statistics from a `warm_up` alone may miss most of a feature's range. Such a feature is not
    clipped, and is magnified at most tenfold unless it is in very small units.
    """

    def __init__(
        self, spec: Spec, *, standardise: bool = True, halve: bool = False, warm_up: bool = False
    ) -> None:
        size, *sides = spec.obs_shape
        halves = halve and spec.pixels and min(sides) >= 80
        shape = (size, *(side // 2 for side in sides)) if halves else spec.obs_shape
        super().__init__(shape)
        self.shape = (size - spec.mask_size, *shape[1:])  # a mask is no input
        self.spec, self.standardise, self.halves, self.warm_up = spec, standardise, halves, warm_up
        self.pixel_gain = 1 / 64 if standardise else 1 / 255
        self._packed = sum(map(math.prod, spec.images))  # pixels at a vector's start
        if halves:  # pixels are rounded down to a multiple of this, which is free on Atari
            self.level = nn.Buffer(torch.tensor(4.0 if spec.stack > 1 else 1.0))
        if not spec.pixels:
            self.gain, self.clipped_gain = (nn.Buffer(torch.zeros(1, size)) for _ in range(2))
            self._set_gains()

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
        if self.standardise:
            self._add(self.shrink(obs).float())
            if not self.spec.pixels:
                self._set_gains()

    def forward(self, obs: Tensor) -> Tensor:
        if self.spec.pixels:
            return (self.mean * -self.pixel_gain).add(self.shrink(obs), alpha=self.pixel_gain)
        deviations = obs - self.mean
        inputs = (deviations * self.clipped_gain).clamp(-10, 10).addcmul(deviations, self.gain)
        return inputs[:, : self.shape[0]] if self.spec.mask_size else inputs

    def _set_gains(self) -> None:
        if not self.standardise:
            self.gain.fill_(1)
        elif self.warm_up:
            self.gain.copy_((self.variance + 0.01).rsqrt())
            in_small_units = (self.variance > 0) & (self.variance < 1e-4)
            self.clipped_gain.copy_(self.variance.rsqrt().where(in_small_units, 0) / 3)
        else:
            self.clipped_gain.copy_(self._inverse_std())
        if self._packed:
            self.gain[:, : self._packed], self.clipped_gain[:, : self._packed] = self.pixel_gain, 0


class RewardScaler(_Moments):
    """Divides rewards by the standard deviation of the discounted return, and clips them at 10."""

    def __init__(self, gamma: float) -> None:
        super().__init__(())
        self.gamma, self.clipped_gain = gamma, nn.Buffer(torch.ones(1))
        self._returns: Tensor | float = 0.0  # of each env's episode so far

    def update(self, rewards: Tensor, done: Tensor) -> None:
        """Take in the envs' next steps, [steps, envs]."""
        sums = []
        for reward, goes_on in zip(rewards, ~done, strict=True):
            sums.append(self.gamma * self._returns + reward)
            self._returns = sums[-1] * goes_on
        self._add(torch.cat(sums))
        self.clipped_gain.copy_(self._inverse_std())

    def forward(self, rewards: Tensor) -> Tensor:
        return (rewards * self.clipped_gain).clamp(-10, 10)
