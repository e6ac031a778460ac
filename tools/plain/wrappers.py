"""What an agent wraps its network in: the scalers, and mixed precision."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .envs import Spec


class Scaler(nn.Module):
    """Observations to a network's inputs, of `shape`, by the statistics that `update` has seen."""

    def __init__(self, spec: Spec, *, standardise: bool = True, halve: bool = False) -> None:
        super().__init__()
        self.spec, self.standardise, self.halves = spec, standardise, halve and spec.pixels
        self.shape = shape = (spec.stack, 42, 42) if self.halves else spec.obs_shape
        self.batches = nn.Buffer(torch.zeros(()))
        self.mean, self.variance = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))

    def shrink(self, frames: Tensor) -> Tensor:  # with `halve`, to the mean of each 2×2 pixels
        if not self.halves or frames.shape[-1] == self.shape[-1]:
            return frames
        rows = frames[:, :, 0::2] // 4 + frames[:, :, 1::2] // 4  # quarters, to fit in a byte
        return rows[..., 0::2] + rows[..., 1::2]

    def update(self, obs: Tensor) -> None:
        if self.spec.pixels:
            obs = self.shrink(obs).float()
        share, shift = self.standardise / self.batches.add_(1), obs.mean(0) - self.mean
        self.variance.lerp_(obs.var(0, correction=0) + (1 - share) * shift.square(), share)
        self.mean.add_(share * shift)

    def begin(self, obs: Tensor) -> None:
        """Scale a vector by these observations until the first `update`."""
        if not self.spec.pixels:
            self.update(obs)
            self.batches.zero_()

    def forward(self, obs: Tensor) -> Tensor:
        if self.spec.pixels:  # most pixels never change, so they lose only their mean
            return (self.shrink(obs) - self.mean) / (64 if self.standardise else 255)
        inputs = (obs - self.mean) / (self.variance + 1e-12 * self.mean**2).sqrt()  # for rounding
        return inputs.nan_to_num(0, 0, 0).clamp(-10, 10) if self.standardise else obs

    def mask(self, values: Tensor, obs: Tensor) -> Tensor:
        return values  # no env here forbids an action


class RewardScaler(nn.Module):
    """Divides by `scale`, a typical reward: the mean size of those that are not 0. No centring."""

    def __init__(self, gamma: float = 0.0, *, by_returns: bool = False, centre: str = "") -> None:
        super().__init__()
        self.scale, self.sums = nn.Buffer(torch.ones(())), np.zeros(2)
        self.offset = self.base = torch.zeros(())
        self.largest, self.count = nn.Buffer(torch.zeros(())), np.inf
        self.returns, self.by_returns = Returns(gamma), by_returns

    def update(self, rewards: Any, done: Any = False) -> None:
        self.sums += float(abs(rewards).sum()), float((rewards != 0).sum())
        self.scale.fill_(self.sums[0] / self.sums[1] if self.sums[1] else 1.0)
        self.returns.update(rewards, done)
        self.count = self.sums[1] / rewards.shape[-1]  # an env's rewards so far that were not 0
        self.largest.fill_(self.returns.largest)
        if self.by_returns and self.sums[1]:
            self.scale.clamp_(min=self.returns.std)

    def forward(self, rewards: Tensor) -> Tensor:
        return rewards / self.scale

    def restore(self, outputs: Tensor) -> Tensor:
        return outputs * self.scale


class Returns:
    """The size of the discounted returns so far: their standard deviation, and the largest."""

    def __init__(self, gamma: float) -> None:
        self.gamma, self.running, self.sums, self.largest = gamma, np.zeros(1), np.zeros(3), 0.0

    def update(self, rewards: Any, done: Any) -> None:  # a step, [envs], or several, [steps, envs]
        rewards, done = np.atleast_2d(*(torch.as_tensor(x).cpu().numpy() for x in (rewards, done)))
        for reward, ended in zip(rewards, done, strict=True):
            returns = self.gamma * self.running + reward
            self.running, self.largest = returns * ~ended, max(self.largest, *np.abs(returns))
            self.sums += len(returns), returns.sum(), (returns**2).sum()
        self.std = max(self.sums[2] / self.sums[0] - (self.sums[1] / self.sums[0]) ** 2, 0) ** 0.5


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
