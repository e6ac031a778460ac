"""Scoring a policy by whole episodes."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..randomness import own_randomness
from .vector import Envs, Step, env_seeds

MAX_EVAL_STEPS = 10_000  # by default, ends an episode in an env that has no time limit
_MAX_STALE_STEPS = 600  # ends a game that has shown no new screen for this long


class Episode(NamedTuple):
    score: float
    length: int
    info: dict[str, Any]  # the last step's
    cut: str  # if the env didn't end it: "steps", or on Atari "stale"


def evaluate(
    act: Callable[[Tensor], Tensor],
    envs: Envs,
    *,
    episodes: int,
    seed: int | tuple[int, ...],
    epsilon: float = 0.0,
) -> list[float]:
    """Raw scores of whole episodes, with a random action at the rate `epsilon`."""
    return [
        x.score for x in play_episodes(act, envs, episodes=episodes, seed=seed, epsilon=epsilon)
    ]


@torch.no_grad()
def play_episodes(
    act: Callable[[Tensor], Tensor],
    envs: Envs,
    *,
    episodes: int,
    seed: int | tuple[int, ...],
    epsilon: float = 0.0,
    max_steps: int | None = None,
    film: Callable[[np.ndarray], None] | None = None,  # gets each picture of the first episode
    watch: Callable[[Tensor, Tensor, Step], None] | None = None,  # and each obs, action and step
) -> list[Episode]:
    """Each round plays one episode in each env to its end: keeping the first to end would favour
    short ones. An episode that would never end is cut, and counts with the score it has.
    """
    count, spec = envs.num_envs, envs.spec
    random = np.random.default_rng(np.random.SeedSequence(seed).spawn(1)[0])
    seeds, played = env_seeds(seed, episodes + count), dict[int, Episode]()
    limit = max_steps or (np.inf if envs.backend.facts.has_time_limit else MAX_EVAL_STEPS)

    def choose(obs: Tensor) -> Tensor:
        if film and 0 not in played:
            film(envs.backend.render())
        actions = act(obs).cpu()
        if epsilon == 0:
            return actions
        others = spec.first_action + random.integers(spec.num_actions, size=count)
        return torch.from_numpy(np.where(random.random(count) < epsilon, others, actions.numpy()))

    def advance(obs: Tensor) -> Step:
        step = envs.step(actions := choose(obs))
        if watch:
            watch(obs, actions, step)
        return step

    with own_randomness(envs.device, seeds[0]):  # for envs that draw from the global generators
        for first in range(0, episodes, count):
            obs = envs.reset_each(seeds[first : first + count])
            wanted = min(count, episodes - first)
            for env, episode in _play_round(advance, envs, obs, wanted, limit):
                played[first + env] = episode
    return [played[index] for index in range(episodes)]


def _play_round(
    advance: Callable[[Tensor], Step], envs: Envs, obs: Tensor, wanted: int, limit: float
) -> Iterator[tuple[int, Episode]]:
    playing, stale = set(range(wanted)), np.zeros(envs.num_envs, int)
    screens: list[set[int]] = [set() for _ in stale]
    while playing:
        step = advance(obs)
        obs = step.obs
        if envs.protocol:
            for env, frame in enumerate(obs[:, -1].contiguous().cpu().numpy()):
                screen = zlib.crc32(frame)
                stale[env] = stale[env] + 1 if screen in screens[env] else 0
                screens[env].add(screen)
        over = step.done | (stale >= _MAX_STALE_STEPS) | (step.episode_length >= limit)
        for env in playing.intersection(np.flatnonzero(over).tolist()):
            playing.remove(env)
            score, length = float(step.episode_return[env]), int(step.episode_length[env])
            cut = "" if step.done[env] else "steps" if length >= limit else "stale"
            yield (
                env,
                Episode(score, length, {} if envs.protocol else dict(step.info[env] or {}), cut),
            )
