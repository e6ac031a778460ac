"""Rewards that are mostly a constant, which would hide their differences from a network."""

import numpy as np

from ..distributed import mean_over_processes
from ..spaces import RewardScaler


class Offset:
    """Keeps a scaler's `offset` at the first rewards' mean, until an episode ends early.

    While all episodes are equally long, a constant adds the same to every policy's return. Once
    they differ, it is the reward for going on, and must stay.
    """

    def __init__(self, scaler: RewardScaler, rewards: np.ndarray) -> None:
        self._scaler, self._age, self._length = scaler, 0, 0  # steps into an episode, and in one
        mean = mean_over_processes(scaler.offset.new_tensor(float(rewards.mean())))
        self._constant = float(scaler.offset or mean)  # a resumed run has its own

    def subtract(self, rewards: np.ndarray, done: np.ndarray) -> np.ndarray:
        """The rewards, [steps, envs], less the offset."""
        scaler = self._scaler
        if mean_over_processes(scaler.offset.new_tensor(float(self._ends_early(done)))):
            self._constant, scaler.centre = 0.0, ""
            scaler.returns, scaler.record = 0 * scaler.returns, 0.0  # its statistics start again
            scaler.batches.zero_()
            scaler.largest.zero_()
        scaler.offset.fill_(self._constant)
        scaler.base.fill_(self._constant / (1 - scaler.gamma) if scaler.centre == "values" else 0)
        return rewards - self._constant

    def _ends_early(self, done: np.ndarray) -> bool:
        if self._scaler.centre == "values":  # whose base is the sum of rewards that never end
            return bool(done.any()) or self._scaler.gamma == 1
        for ended in done:
            self._age += 1
            if ended.any():
                if not ended.all() or self._length not in (0, self._age):
                    return True
                self._length, self._age = self._age, 0
        return False
