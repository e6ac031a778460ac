"""What an agent wraps its network in: the scalers, and mixed precision."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .envs import Spec


class Moments(nn.Module):
    """The mean and variance of all batches so far, which are equally big."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape, self.batches = shape, nn.Buffer(torch.zeros(()))
        self.mean, self.variance = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))

    def include(self, batch: Tensor) -> None:
        share, shift = 1 / self.batches.add_(1), batch.mean(0) - self.mean
        self.variance.lerp_(batch.var(0, correction=0) + (1 - share) * shift.square(), share)
        self.mean.add_(share * shift)

    def std(self) -> Tensor:
        varies = self.variance > 1e-10 * self.mean.square()  # by more than rounding errors
        return (self.variance + self.variance.clamp(max=1e-8).where(varies, 1e-8)).sqrt()


class Scaler(Moments):
    """Observations to a network's inputs, of `shape`, by the statistics that `update` has seen."""

    def __init__(
        self, spec: Spec, *, standardise: bool = True, halve: bool = False, warm_up: bool = False
    ) -> None:
        self.halves = halve and spec.pixels
        super().__init__((spec.stack, 42, 42) if self.halves else spec.obs_shape)
        self.spec, self.standardise, self.warm_up = spec, standardise, warm_up

    def shrink(self, frames: Tensor) -> Tensor:
        """With `halve`, 84×84 frames become the mean of each 2×2. A replay may store them so."""
        if not self.halves or frames.shape[-1] == self.shape[-1]:
            return frames
        quarters = frames >> 2  # so that four of them fit in a byte
        rows = quarters[:, :, 0::2] + quarters[:, :, 1::2]
        return rows[..., 0::2] + rows[..., 1::2]

    def update(self, obs: Tensor) -> None:
        if self.spec.pixels:
            obs = self.shrink(obs).float()
        self.include(obs)

    def forward(self, obs: Tensor) -> Tensor:
        if self.spec.pixels:  # most pixels never change, so they lose only their mean
            frames = self.shrink(obs)
            return (frames - self.mean) / 64 if self.standardise else frames / 255
        if self.standardise and self.warm_up:  # which may have missed most of a feature's range
            small_units = (self.variance > 0) & (self.variance < 1e-4)
            magnified = (obs - self.mean) * self.variance.rsqrt().where(small_units, 0) / 3
            return (obs - self.mean) / (self.variance + 0.01).sqrt() + magnified.clamp(-10, 10)
        return ((obs - self.mean) / self.std()).clamp(-10, 10) if self.standardise else obs


class RewardScaler(Moments):
    """Divides rewards by the standard deviation of the discounted return, and clips them at 10."""

    def __init__(self, gamma: float) -> None:
        super().__init__(())
        self.gamma = gamma
        self.returns: Tensor | float = 0.0  # of each env's episode so far

    def update(self, rewards: Tensor, done: Tensor) -> None:
        """Take in the envs' next steps, [steps, envs]."""
        returns = []
        for reward, ended in zip(rewards, done, strict=True):
            returns.append(self.gamma * self.returns + reward)
            self.returns = returns[-1] * ~ended
        self.include(torch.cat(returns))

    def forward(self, rewards: Tensor) -> Tensor:
        return (rewards / self.std()).clamp(-10, 10)


def autocast(like: Tensor, *, enabled: bool) -> torch.autocast:
    return torch.autocast(like.device.type, torch.bfloat16, enabled)


class MixedPrecision(nn.Sequential):
    """Layers that train in bfloat16 if that is the `precision`. Their output is float32."""

    def __init__(self, precision: str, *layers: nn.Module) -> None:
        super().__init__(*layers)
        self.in_bfloat16 = precision == "bfloat16"

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, torch.bfloat16, self.in_bfloat16 and self.training):
            return super().forward(inputs).float()
