"""A replay of Atari frames, too big for 32-bit indices, and what is sampled from it."""

import itertools

from common.envs import Step
from common.extras.compiling import CompiledUpdate
from common.replay import Batch, Replay
from common.spaces import Spec
from tools.checking import CALLS, Results, copied, prepared

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

_ENVS = 512


def step_to(obs: torch.Tensor, reward: np.ndarray, done: np.ndarray) -> Step:
    return Step(obs=obs, next_obs=obs, reward=reward, terminal=done, done=done)


def filled_replay(size: int, device: torch.device) -> Replay:
    """Of `size` bytes, with different frames in every slot, and wrapped once."""
    spec = Spec(obs_shape=(4, 84, 84), num_actions=6, stack=4)
    rounds = max(12, size // 84**2 // _ENVS)
    replay = Replay(
        spec, capacity=rounds * _ENVS, num_envs=_ENVS, gamma=0.9, n_step=3, alpha=1, device=device
    )
    random = np.random.default_rng(0)
    frames = torch.from_numpy(random.integers(256, size=(_ENVS, 1, 84, 84), dtype=np.uint8))
    frames = frames.to(device)
    for count in range(rounds + 2):
        obs = frames.roll(count, 0).add_(count % 256).expand(-1, 4, -1, -1)
        done, reward = random.random(_ENVS) < 0.02, random.random(_ENVS, np.float32)
        step = step_to(obs, reward, done)
        replay.add(obs, torch.from_numpy(random.integers(6, size=_ENVS)).to(device), step)
    return replay


def repeated_samples(device: torch.device, compiled: bool) -> int:
    """How many pairs of calls give the same batch, or the same noise, with the real generator."""
    spec, envs = Spec(obs_shape=(1,), num_actions=2), 128
    replay = Replay(spec, capacity=8 * envs, num_envs=envs, gamma=0.9, device=device)
    obs, actions = torch.zeros(envs, 1, device=device), torch.zeros(envs, device=device).long()
    for _ in range(4):
        replay.add(obs, actions, step_to(obs, np.zeros(envs, np.float32), np.zeros(envs, bool)))

    def sample() -> tuple[torch.Tensor, torch.Tensor]:
        return replay.sample(64).indices, torch.randn(64, device=device)

    call = CompiledUpdate(sample, device, []) if compiled else sample
    samples = [[copied(part) for part in call()] for _ in range(CALLS + 2)]
    return sum(any(map(torch.equal, *pair)) for pair in itertools.combinations(samples, 2))


def replay_samples(replay: Replay, device: torch.device, compiled: bool) -> Results:
    def sample(beta: float) -> Batch:
        batch = replay.sample(128, beta=beta)
        # Whole numbers sum exactly in any order, so that every device draws the same slots.
        replay.update_priorities(batch.indices, 64.0 * (1 + batch.actions))
        return batch

    draw = prepared(sample, device, [], compiled)
    return {"samples": [copied(x) for i in range(CALLS) for x in tree_leaves(draw(i / CALLS))]}
