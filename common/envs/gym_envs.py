"""The backend for Gymnasium's envs, which step in turn."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import gymnasium as gym
import numpy as np

from ..errors import UserError
from ..spaces import Spec, describe_actions, make_encoder
from .backend import Facts, Outcome, Recipe


def _own_envs() -> Any:
    from ..extras import own_envs

    return own_envs


def _is_stock(recipe: Recipe) -> bool:
    """One of Gymnasium's own as it is, which keeps to the API and to its spaces."""
    entry = getattr(gym.registry.get(str(recipe.env_id)), "entry_point", "")
    return str(entry).startswith("gymnasium.") and not (recipe.env_kwargs or recipe.wrappers)


def _make(recipe: Recipe, **kwargs: Any) -> Any:
    if _is_stock(recipe):
        with suppress(gym.error.Error, ImportError):  # `make_env` will say what is missing
            return gym.make(gym.registry[str(recipe.env_id)], disable_env_checker=True, **kwargs)
    return _own_envs().make_env(recipe.env_id, recipe.env_kwargs | kwargs, recipe.wrappers)


def layers(env: Any) -> list[Any]:
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


class GymEnvs:
    def __init__(self, recipe: Recipe) -> None:
        self.envs: list[Any] = []
        with ExitStack() as undo:
            undo.callback(self.close)
            first = self._open(recipe)
            self._action_space, actions = first.action_space, describe_actions(first.action_space)
            self._encode = make_encoder(first.observation_space, recipe.reading, actions)
            extras = getattr(first.unwrapped, "spec_extras", {})
            self._spec = spec = Spec(**self._encode.fields, **actions, extras=extras)
            if recipe.render and first.render_mode != "rgb_array" and not spec.pixels:
                raise UserError("the env has no rgb_array render mode, so it can't be shown")
            undo.pop_all()
        self._is_stock = _is_stock(recipe)
        self.facts = Facts(
            spec=spec,
            has_time_limit=any(isinstance(x, gym.wrappers.TimeLimit) for x in layers(first)),
            frame_rate=first.metadata.get("render_fps") or 30,
            action_names=[f"action {spec.first_action + i}" for i in range(spec.num_actions)],
            notes=self._encode.notes + getattr(first.unwrapped, "reading_notes", []),
        )

    def _open(self, recipe: Recipe) -> Any:
        self.envs.append(first := _make(recipe))
        can_render = "rgb_array" in first.metadata.get("render_modes", [])
        if recipe.render and can_render and first.render_mode != "rgb_array":
            self.envs.pop().close()
            self.envs.append(_make(recipe, render_mode="rgb_array"))
        for _ in range(recipe.num_envs - 1):
            try:
                self.envs.append(_make(recipe))
            except Exception as error:
                error.add_note("If the env can be open only once, use --num-envs 1.")
                raise
            if self.envs[-1].unwrapped is self.envs[0].unwrapped:
                raise UserError("--env-id gives the same object each time: make a new env in it")
        return self.envs[0]

    def check(self) -> None:
        if not self._is_stock:
            _own_envs().try_a_step(self.envs[0], self._encode, self._spec)

    def reset(self, seeds: list[int]) -> np.ndarray:
        self._elapsed = [0] * len(self.envs)
        self._obs = np.stack([self._start(index, seed=seed) for index, seed in enumerate(seeds)])
        return self._obs

    def send(self, actions: np.ndarray) -> None:
        space, actions = self._action_space, actions.astype(self._action_space.dtype)
        self._actions: Any = actions if self._spec.discrete else actions.clip(space.low, space.high)
        if isinstance(space, gym.spaces.Discrete):
            self._actions = actions.tolist()

    def recv(self) -> Outcome:
        rows = []
        for index, (env, action) in enumerate(zip(self.envs, self._actions, strict=True)):
            raw, reward, terminated, truncated, info = env.step(action)
            self._elapsed[index] += 1
            done = bool(terminated or truncated)
            obs = next_obs = self._encode(raw, info, self._elapsed[index], final=done)
            if done:
                info = dict(info or {})  # the reset may reuse it
                obs = self._start(index)
            reward = reward if isinstance(reward, float) else np.asarray(reward, float).item()
            rows.append((obs, next_obs, reward, bool(terminated), done, info))
        all_obs, all_next_obs, rewards, ends, dones, infos = zip(*rows, strict=True)
        self._obs, score = np.array(all_obs), np.array(rewards)
        last = np.array(all_next_obs) if any(dones) else self._obs
        return Outcome(self._obs, last, score, score, np.array(ends), np.array(dones), list(infos))

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self.envs[0], *args)

    def doubts(self) -> dict[str, str]:
        return self._encode.doubts() | ({} if self._is_stock else _own_envs().doubts(self.envs[0]))

    def render(self) -> np.ndarray:
        return _own_envs().picture(self.envs[0], self._obs[0])

    def close(self) -> None:
        with ExitStack() as stack:  # one that fails to close keeps no other open
            while self.envs:
                stack.callback(self.envs.pop().close)

    def _start(self, index: int, **seed: int) -> np.ndarray:
        self._elapsed[index] = 0
        return self._encode(*self.envs[index].reset(**seed), 0)
