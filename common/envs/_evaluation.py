"""Scoring a policy by whole episodes."""

import zlib
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ._vector import Envs, env_seeds

MAX_EVAL_ENVS = 16
_MAX_EVAL_STEPS = 10_000  # ends an episode in an env that has no time limit
_MAX_STALE_STEPS = 600  # ends a game that has shown no new screen for this long


@torch.no_grad()
def evaluate(
    act: Callable[[Tensor], Tensor],
    envs: Envs,
    *,
    episodes: int,
    seed: int | tuple[int, ...],
    epsilon: float = 0.0,
) -> list[float]:
    """Raw scores of whole episodes, with a random action at the rate `epsilon`.

    Each round plays one episode in each env to its end: keeping the first to end would favour
    short ones. An episode that would never end is cut, and counts with the score it has.
    """
    count, spec = envs.num_envs, envs.spec
    random = np.random.default_rng(np.random.SeedSequence(seed).spawn(1)[0])
    seeds, scores = env_seeds(seed, episodes + count), [0.0] * episodes
    for first in range(0, episodes, count):
        obs = envs.reset_each(seeds[first : first + count])
        playing = set(range(min(count, episodes - first)))
        screens: list[set[int]] = [set() for _ in range(count)]
        stale = np.zeros(count, int)
        while playing:
            actions = act(obs).cpu()
            if epsilon > 0:
                others = spec.first_action + random.integers(spec.num_actions, size=count)
                explores = random.random(count) < epsilon
                actions = torch.from_numpy(np.where(explores, others, actions.numpy()))
            step = envs.step(actions)
            obs = step.obs
            if envs.protocol:
                for env, frame in enumerate(obs[:, -1].contiguous().cpu().numpy()):
                    screen = zlib.crc32(frame)
                    stale[env] = stale[env] + 1 if screen in screens[env] else 0
                    screens[env].add(screen)
            over = step.done | (stale >= _MAX_STALE_STEPS)
            if not envs.backend.has_time_limit:
                over |= step.episode_length >= _MAX_EVAL_STEPS
            for env in playing.intersection(np.flatnonzero(over).tolist()):
                scores[first + env] = float(step.episode_return[env])
                playing.remove(env)
    return scores
