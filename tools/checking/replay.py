"""A replay of Atari frames, too big for 32-bit indices, and what is drawn from it."""

from typing import Any

from common.envs import Step
from common.replay import Batch, Replay
from common.spaces import Spec
from tools.checking import CALLS, Results, copied, prepared

import numpy as np
import torch

_ENVS = 512


def filled_replay(size: int, device: torch.device) -> Replay:
    """Of `size` bytes, with different frames in every slot, and wrapped once."""
    spec, rounds = (
        Spec(obs_shape=(4, 84, 84), num_actions=6, stack=4),
        max(12, size // 84**2 // _ENVS),
    )
    replay = Replay(
        spec, capacity=rounds * _ENVS, num_envs=_ENVS, gamma=0.9, n_step=3, alpha=1, device=device
    )
    random = np.random.default_rng(0)
    frames = torch.from_numpy(random.integers(256, size=(_ENVS, 1, 84, 84), dtype=np.uint8))
    frames, unused = frames.to(device), dict[str, Any]()
    unused |= {"episode_return": None, "episode_length": None, "info": None}
    for count in range(rounds + 2):
        obs = frames.roll(count, 0).add_(count % 256).expand(-1, 4, -1, -1)
        done, reward = random.random(_ENVS) < 0.02, random.random(_ENVS, np.float32)
        step = Step(obs=obs, next_obs=obs, reward=reward, terminal=done, done=done, **unused)
        replay.add(obs, torch.from_numpy(random.integers(6, size=_ENVS)).to(device), step)
    return replay


def replay_samples(replay: Replay, device: torch.device, compiled: bool) -> Results:
    def sample(beta: float) -> Batch:
        batch = replay.sample(128, beta=beta)
        # Whole numbers sum exactly in any order, so that every device draws the same slots.
        replay.update_priorities(batch.indices, 64.0 * (1 + batch.actions))
        return batch

    draw = prepared(sample, device, [], compiled)
    return {"samples": [copied(part) for call in range(CALLS) for part in draw(call / CALLS)]}
