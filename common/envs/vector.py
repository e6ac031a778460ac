"""`Envs`: any backend's envs as tensors on a device, with each episode's score kept."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from ..device import core_count, to_device
from ..errors import RunError, UserError
from ..spaces import Reading, channels_last
from .backend import Backend, Recipe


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
    # In a team's step, each dict has every agent's `rewards` and `terminals`.


class Envs:
    """`num_envs` copies of an env. Call `reset`, then `step`, or `send` and later `recv`.

    A Unity scene has as many envs as it has agents, whatever `num_envs` asks for.
    """

    def __init__(
        self,
        env_id: str | Callable[..., Any],
        *,
        num_envs: int = 1,
        env_kwargs: dict[str, Any] | None = None,
        terminal_on_life_loss: bool = False,
        device: torch.device | str = "cpu",
        threads: int | None = None,
        wrappers: Sequence[str] = (),
        reading: Reading | None = None,
        workers: int = 0,
        render: bool = False,  # lets `backend.render()` picture the first env
        scene_seed: int | tuple[int, ...] = 0,  # a Unity player's, which `reset` can't change
    ) -> None:
        self.num_envs, self.device = num_envs, torch.device(device)
        recipe = Recipe(env_id, env_kwargs or {}, wrappers, reading or Reading())
        self.protocol = atari_protocol(env_id, recipe.env_kwargs)  # None unless it is Atari
        self.backend: Backend
        if self.protocol:
            from .atari import Emulators

            if wrappers or workers:
                raise UserError("Atari's emulator takes no wrappers or workers: leave them out")
            threads = threads or core_count()
            self.backend = Emulators(
                self.protocol, num_envs, threads, terminal_on_life_loss, render
            )
        elif is_scene(env_id):
            from ..extras.unity.scene import Scene

            if wrappers or workers:
                raise UserError("a Unity scene takes no wrappers or workers: leave them out")
            self.backend = scene = Scene(recipe, env_seeds(scene_seed, 1)[0])
            self.num_envs = len(scene.teams)
        elif workers:
            from ..extras.workers import Workers

            self.backend = Workers(recipe, num_envs, workers, render)
        else:
            from .gym_envs import GymEnvs

            self.backend = GymEnvs(recipe, num_envs, render)
        self.spec = self.backend.facts.spec
        self.waited = 0.0  # seconds spent in `recv`
        self._next_call = "reset"

    def reset(self, *, seed: int | tuple[int, ...]) -> Tensor:
        """Start new episodes. Two different seeds share no env's stream."""
        return self.reset_each(env_seeds(seed, self.num_envs))

    def reset_each(self, seeds: list[int]) -> Tensor:
        """Start new episodes, with exactly these seeds."""
        if self._next_call == "recv":
            self.backend.recv()
        self.returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        self._next_call = "send"
        return self._tensor(self.backend.reset(seeds))

    def send(self, actions: Tensor) -> None:
        """Hand over one action an env. Atari's emulators run until `recv`, beside the caller."""
        chosen, spec = actions.detach().cpu().numpy(), self.spec
        # The emulator hangs for good on a bad action or a call out of turn.
        if chosen.shape != (self.num_envs, *spec.action_shape):
            raise ValueError(f"expected one action for each env, not shape {chosen.shape}")
        if spec.branches:
            places = chosen.reshape(self.num_envs, -1) - spec.action_low
            if not ((places >= 0) & (places < spec.branches)).all():
                raise ValueError(f"actions {chosen} are not all in the env's action space")
        elif spec.discrete:
            legal = range(spec.first_action, spec.first_action + spec.num_actions)
            if chosen.dtype.kind != "i" or not all(action in legal for action in chosen.tolist()):
                raise ValueError(f"actions {chosen} are not all in the env's action space")
        elif not np.isfinite(chosen).all():
            raise RunError("the agent chose a NaN or an infinity: try a lower --learning-rate")
        self._take_turn("send", "recv")
        self.backend.send(chosen)

    def recv(self) -> Step:
        self._take_turn("recv", "send")
        began = time.perf_counter()
        obs, next_obs, reward, score, terminal, done, info = self.backend.recv()
        self.waited += time.perf_counter() - began
        reward = reward.astype(np.float32)
        if not np.isfinite(reward).all():
            raise RunError("the env gave a NaN or an infinity as a reward")
        returns, lengths = self.returns + score, self._lengths + 1
        self.returns, self._lengths = returns * ~done, lengths * ~done
        tensor = self._tensor(obs)
        return Step(
            obs=tensor,
            next_obs=tensor if next_obs is obs else self._tensor(next_obs),
            reward=reward,
            terminal=terminal,
            done=done,
            episode_return=returns,
            episode_length=lengths,
            info=info,
        )

    def step(self, actions: Tensor) -> Step:
        self.send(actions)
        return self.recv()

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(env, *args)` on the first Gymnasium env, in whichever process holds it."""
        backend: Any = self.backend
        self._take_turn("send", "send")
        return backend.call(function, *args)

    @contextmanager
    def lent(self, step: Step) -> Iterator[None]:
        """Free a lone Gymnasium env for other use, after the `step` that has ended its episode.

        The next episode then starts again from the same random state, and `step.obs` shows it.
        """
        backend: Any = self.backend
        bookmark, waited = backend.bookmark(), self.waited
        yield
        self.returns[:], self._lengths[:], self.waited = 0, 0, waited
        step.obs.copy_(self._tensor(backend.restart(bookmark)))

    def close(self) -> None:
        turn, self._next_call = self._next_call, "nothing"
        if turn == "recv" and self.protocol:
            self.backend.recv()
        if turn != "nothing":
            self.backend.close()

    def _take_turn(self, call: str, then: str) -> None:
        if self._next_call != call:
            raise RuntimeError(f"call {self._next_call}() before {call}()")
        self._next_call = then

    def _tensor(self, obs: np.ndarray) -> Tensor:
        if self.spec.pixels:
            frames = to_device(obs, self.device)
            return frames if frames.is_mps else channels_last(frames)  # see `suit_device`
        if obs.dtype != np.uint8 and not np.isfinite(obs).all():
            raise RunError("the env gave a NaN or an infinity in an observation")
        return to_device(obs, self.device)


def env_seeds(seed: int | tuple[int, ...], count: int) -> list[int]:
    return (np.random.SeedSequence(seed).generate_state(count) >> 1).tolist()


def is_scene(env_id: Any) -> bool:
    return isinstance(env_id, str) and env_id.startswith("unity:")


def atari_protocol(env_id: Any, env_kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The game and the emulator's settings, or None if `env_id` is not an Atari game."""
    if not isinstance(env_id, str) or ":" in env_id:
        return None
    if env_id in gym.registry and "ale_py" not in str(gym.registry[env_id].entry_point):
        return None  # such as Blackjack-v1, which only shares a game's name
    from .atari import find_protocol

    return find_protocol(env_id, env_kwargs)
