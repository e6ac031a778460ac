"""One vectorised interface over Atari and any Gymnasium env, and evaluation on top of it."""

import os
import re
import sys
import warnings
import zlib
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from .atari import _atari_protocol, _Emulators, _similar_games
from .device import _cores, _to_device
from .errors import RunError, UserError, _first_line, _missing_extra
from .spaces import Spec, _channels_last, _describe, _encode

_MAX_EVAL_STEPS = 10_000  # ends an evaluation episode in an env that has no time limit
_MAX_STALE_STEPS = 600  # ends an evaluation game that has shown no new screen for this long


@dataclass(frozen=True, kw_only=True)
class Step:
    """What one action in each env led to. Observations are on the device, the rest on the host."""

    obs: Tensor  # what to act on next: after `done`, the new episode's first observation
    next_obs: Tensor  # what the action led to: after `done`, the old episode's last one
    reward: np.ndarray  # the learner's reward: clipped on Atari
    terminal: np.ndarray  # stop bootstrapping: a true end or a lost life, never a time limit
    done: np.ndarray  # the episode is over, and the env has been reset
    episode_return: np.ndarray  # the raw score so far: where `done`, the whole episode's
    episode_length: np.ndarray
    info: Any  # a list with each env's dict; on Atari, one dict of arrays


def _make_env(env_id: str, env_kwargs: dict[str, Any]) -> gym.Env[Any, Any]:
    if ":" in env_id and not re.fullmatch(r"\w+(\.\w+)*:[^:]+", env_id):
        raise UserError(f"--env-id takes a module's name, as in my_envs:MyEnv-v0, not {env_id!r}")
    if ":" in env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            return gym.make(env_id, **{"disable_env_checker": True, **env_kwargs})
    except gym.error.DependencyNotInstalled as error:
        for extra in ("box2d", "mujoco"):
            if extra in str(error).lower():
                raise _missing_extra(env_id, extra, f'"gymnasium[{extra}]"') from error
        raise UserError(f"can't make {env_id}: {_first_line(error)}") from error
    except (gym.error.Error, ImportError) as error:
        games = _similar_games(env_id)
        hint = f"did you mean the Atari game {games[0]}?" if games else _first_line(error)
        raise UserError(f"unknown --env-id {env_id!r}: {hint}") from error
    except Exception as error:
        if not env_kwargs:
            raise  # a fault in the env itself, whose author needs the traceback
        raise UserError(f"{env_id} refuses these --env-kwargs: {_first_line(error)}") from error


class _GymEnvs:
    """Gymnasium envs, stepped in turn and reset in the step that ends an episode."""

    def __init__(self, env_id: str, env_kwargs: dict[str, Any], num_envs: int) -> None:
        self.envs = [_make_env(env_id, env_kwargs) for _ in range(num_envs)]
        self._space = self.envs[0].observation_space
        self.spec = _describe(self._space, self.envs[0].action_space)
        self.has_time_limit = bool(self.envs[0].spec and self.envs[0].spec.max_episode_steps)

    def _encode(self, obs: Any) -> np.ndarray:
        try:
            return _encode(obs, self._space, self.spec.pixels)
        except FloatingPointError:
            raise RunError("the env gave a NaN or an infinity in an observation") from None

    def reset(self, seeds: list[int]) -> np.ndarray:
        pairs = zip(self.envs, seeds, strict=True)
        return np.stack([self._encode(env.reset(seed=seed)[0]) for env, seed in pairs])

    def send(self, actions: np.ndarray) -> None:
        self._actions = actions.tolist() if self.spec.discrete else actions.copy()

    def recv(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, Any]:
        rows = []
        for env, action in zip(self.envs, self._actions, strict=True):
            raw, reward, terminated, truncated, info = env.step(action)
            next_obs, done = self._encode(raw), bool(terminated or truncated)
            obs = self._encode(env.reset()[0]) if done else next_obs
            rows.append((obs, next_obs, np.asarray(reward, float).item(), terminated, done, info))
        all_obs, all_next_obs, rewards, ends, dones, infos = zip(*rows, strict=True)
        first = np.array(all_obs)
        last = np.array(all_next_obs) if any(dones) else first
        return first, last, np.array(rewards), np.array(ends, bool), np.array(dones), list(infos)

    def close(self) -> None:
        for env in self.envs:
            env.close()


class Envs:
    """`num_envs` copies of an env. Call `reset`, then `step`, or `send` and later `recv`."""

    def __init__(
        self,
        env_id: str,
        *,
        num_envs: int = 1,
        env_kwargs: dict[str, Any] | None = None,
        terminal_on_life_loss: bool = False,
        device: torch.device | str = "cpu",
        threads: int | None = None,
    ) -> None:
        self.num_envs, self.device = num_envs, torch.device(device)
        self.protocol = _atari_protocol(env_id, env_kwargs or {})  # None unless it is Atari
        self._envs = (
            _Emulators(self.protocol, num_envs, threads or _cores())
            if self.protocol
            else _GymEnvs(env_id, env_kwargs or {}, num_envs)
        )
        self.spec = self._envs.spec
        self._terminal_on_life_loss = terminal_on_life_loss
        self._next_call = "reset"

    def reset(self, *, seed: int | tuple[int, ...]) -> Tensor:
        """Start new episodes. Two different seeds share no env's stream."""
        return self._reset(_env_seeds(seed, self.num_envs))

    def _reset(self, seeds: list[int]) -> Tensor:
        if self._next_call == "recv":
            self._envs.recv()
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        self._next_call = "send"
        return self._tensor(self._envs.reset(seeds))

    def send(self, actions: Tensor) -> None:
        """Hand over one action an env. Atari's emulators run until `recv`, beside the caller."""
        chosen, spec = actions.detach().cpu().numpy(), self.spec
        # The emulator hangs for good on a bad action or a call out of turn.
        if chosen.shape != (self.num_envs, *spec.action_shape):
            raise ValueError(f"expected one action for each env, not shape {chosen.shape}")
        if spec.discrete:
            legal = range(spec.first_action, spec.first_action + spec.num_actions)
            if chosen.dtype.kind != "i" or not all(action in legal for action in chosen.tolist()):
                raise ValueError(f"actions {chosen} are not all in the env's action space")
        elif not np.isfinite(chosen).all():
            raise RunError("the agent chose a NaN or an infinity: try a lower --learning-rate")
        self._take_turn("send", "recv")
        self._envs.send(chosen)

    def recv(self) -> Step:
        self._take_turn("recv", "send")
        obs, next_obs, reward, terminal, done, info = self._envs.recv()
        learner_reward = reward.astype(np.float32)
        if not np.isfinite(learner_reward).all():
            raise RunError("the env gave a NaN or an infinity as a reward")
        if self.protocol:
            learner_reward = learner_reward.clip(-1, 1)
            terminal = terminal | (info["life_lost"] & self._terminal_on_life_loss)
        returns, lengths = self._returns + reward, self._lengths + 1
        self._returns, self._lengths = returns * ~done, lengths * ~done
        tensor = self._tensor(obs)
        return Step(
            obs=tensor,
            next_obs=tensor if next_obs is obs else self._tensor(next_obs),
            reward=learner_reward,
            terminal=terminal,
            done=done,
            episode_return=returns,
            episode_length=lengths,
            info=info,
        )

    def step(self, actions: Tensor) -> Step:
        self.send(actions)
        return self.recv()

    def close(self) -> None:
        if self._next_call == "recv" and self.protocol:
            self._envs.recv()
        self._next_call = "reset"
        self._envs.close()

    def _take_turn(self, call: str, then: str) -> None:
        if self._next_call != call:
            raise RuntimeError(f"call {self._next_call}() before {call}()")
        self._next_call = then

    def _tensor(self, obs: np.ndarray) -> Tensor:
        if self.spec.pixels:
            return _channels_last(_to_device(obs, self.device))
        if obs.dtype != np.uint8 and not np.isfinite(obs).all():
            raise RunError("the env gave a NaN or an infinity in an observation")
        return _to_device(obs, self.device)


def _env_seeds(seed: int | tuple[int, ...], count: int) -> list[int]:
    return (np.random.SeedSequence(seed).generate_state(count) >> 1).tolist()


def _probe(env_id: str, env_kwargs: dict[str, Any]) -> Spec:
    """What kind of env this is, found without the cost of starting an emulator."""
    if _atari_protocol(env_id, env_kwargs):
        return Spec(obs_shape=(4, 84, 84), num_actions=18)
    with closing(_make_env(env_id, env_kwargs)) as env:
        return _describe(env.observation_space, env.action_space)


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
    seeds, scores = _env_seeds(seed, episodes + count), [0.0] * episodes
    for first in range(0, episodes, count):
        obs = envs._reset(seeds[first : first + count])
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
            if not envs._envs.has_time_limit:
                over |= step.episode_length >= _MAX_EVAL_STEPS
            for env in playing.intersection(np.flatnonzero(over).tolist()):
                scores[first + env] = float(step.episode_return[env])
                playing.remove(env)
    return scores
