"""The backend for Gymnasium's envs, which step in turn."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

from ..errors import RunError, UserError
from ..extras.teams import Team
from ..spaces import Encoder, Spec, describe_actions
from .backend import Facts, Outcome, Recipe
from .making import OLD_API, explaining_clashes, make_env


def _layers(env: Any) -> Iterator[Any]:
    yield env
    if isinstance(env, gym.Wrapper):
        yield from _layers(env.env)


def _one_value(value: Any, name: str) -> Any:
    """A plain number, from that or from an array that holds one."""
    if (array := np.asarray(value)).size != 1 or array.dtype.kind not in "biuf":
        raise UserError(f"the env's step must give one number as `{name}`, not {value!r}")
    return array.item()


class GymEnvs:
    def __init__(self, recipe: Recipe, count: int, render: bool) -> None:
        self.envs: list[gym.Env[Any, Any]] = []
        with ExitStack() as undo:
            undo.callback(self.close)
            self._open(recipe, count, render)
            first = self.envs[0]
            self._actions_space: Any = first.action_space
            actions = describe_actions(first.action_space)
            if recipe.reading.action_mask and not actions.get("discrete", True):
                raise UserError("--action-mask has no effect on Box actions: leave it out")
            self._encode = Encoder(first.observation_space, recipe.reading, actions["num_actions"])
            team = first.unwrapped.sizes if isinstance(first.unwrapped, Team) else ()
            self._spec = spec = Spec(**self._encode.fields, **actions, team=team)
            if render and first.render_mode != "rgb_array" and not spec.pixels:
                raise UserError("the env has no rgb_array render mode, so it can't be shown")
            undo.pop_all()
        self.facts = Facts(
            spec=spec,
            has_time_limit=any(isinstance(x, gym.wrappers.TimeLimit) for x in _layers(first)),
            frame_rate=first.metadata.get("render_fps") or 30,
            action_names=[f"action {spec.first_action + i}" for i in range(spec.num_actions)],
            notes=self._encode.notes + [f"Scores are the mean of {len(team)} agents'"] * bool(team),
        )

    def _open(self, recipe: Recipe, count: int, render: bool) -> None:
        env_id, kwargs, wrappers, _ = recipe
        self.envs.append(first := make_env(env_id, kwargs, wrappers))
        can_render = "rgb_array" in first.metadata.get("render_modes", [])
        if render and can_render and first.render_mode != "rgb_array":
            self.envs.pop().close()
            self.envs.append(make_env(env_id, kwargs | {"render_mode": "rgb_array"}, wrappers))
        for _ in range(count - 1):
            try:
                self.envs.append(make_env(env_id, kwargs, wrappers))
            except Exception as error:
                error.add_note("If the env can be open only once, use --num-envs 1.")
                raise
            if self.envs[-1].unwrapped is self.envs[0].unwrapped:
                raise UserError("--env-id gives the same object each time: make a new env in it")

    def check(self) -> None:
        """Take one step, to find an env that breaks Gymnasium's API or its own spaces."""
        env, spec, space = self.envs[0], self._spec, self._actions_space
        if spec.discrete:
            action = np.reshape(spec.action_low or spec.first_action, space.shape).astype(int)
        else:
            action = np.zeros(space.shape)
        with explaining_clashes():
            try:
                obs, info = self._expect(2, env.reset(seed=0))
                obs = self._encode(obs, info, 0)
                if spec.mask_size:
                    action += self._first_allowed(obs).reshape(space.shape)
                elif isinstance(space, gym.spaces.Discrete):  # an env may insist on its mask
                    action += np.argmax(np.ravel(info.get("action_mask", 0))[: space.n])
                self._expect(5, outcome := env.step(self._for_env(action[None])[0]))
            except (TypeError, ValueError):  # a wrapper has tripped first, or the env has a fault
                env = env.unwrapped
                if not {"seed", "kwargs"} & inspect.signature(env.reset).parameters.keys():
                    raise UserError(OLD_API) from None
                self._expect(2, env.reset(seed=0))
                self._expect(5, env.step(self._for_env(action[None])[0]))
                raise
        self._encode(outcome[0], outcome[4], 1, final=True)
        for value, name in zip(outcome[1:4], ("reward", "terminated", "truncated"), strict=True):
            _one_value(value, name)

    def reset(self, seeds: list[int]) -> np.ndarray:
        self._elapsed = [0] * len(self.envs)
        self._obs = np.stack([self._start(index, seed) for index, seed in enumerate(seeds)])
        return self._obs

    def send(self, actions: np.ndarray) -> None:
        self._actions = self._for_env(actions)

    def recv(self) -> Outcome:
        rows = []
        for index, (env, action) in enumerate(zip(self.envs, self._actions, strict=True)):
            raw, reward, terminated, truncated, info = env.step(action)
            self._elapsed[index] += 1
            done = bool(terminated or truncated)
            obs = next_obs = self._encode(raw, info, self._elapsed[index], final=done)
            if done:
                info = dict(info or {})  # the reset may reuse it
                if len(self.envs) == 1:
                    self._before_reset = self._random_bits().state
                obs = self._start(index, None)
            elif self._spec.mask_size:
                self._first_allowed(obs)
            reward = reward if isinstance(reward, float) else np.asarray(reward, float).item()
            rows.append((obs, next_obs, reward, bool(terminated), done, info))
        all_obs, all_next_obs, rewards, ends, dones, infos = zip(*rows, strict=True)
        self._obs, score = np.array(all_obs), np.array(rewards)
        last = np.array(all_next_obs) if any(dones) else self._obs
        return Outcome(self._obs, last, score, score, np.array(ends), np.array(dones), list(infos))

    def bookmark(self) -> Any:
        return self._before_reset

    def restart(self, bookmark: Any) -> np.ndarray:
        self._random_bits().state = bookmark
        return self._start(0, None)[None]

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self.envs[0], *args)

    def doubts(self) -> dict[str, str]:
        doubts = self._encode.doubts()
        for layer in _layers(self.envs[0]):
            if isinstance(layer, gym.wrappers.NormalizeReward | gym.wrappers.NormalizeObservation):
                doubts[type(layer).__name__] = (
                    f"{type(layer).__name__}'s statistics start afresh in each env and are not "
                    "saved, which spoils scores and saved agents: leave the scaling to the script"
                )
        return doubts

    def render(self) -> np.ndarray:
        if self.envs[0].render_mode != "rgb_array":
            return self._obs[0, -1]
        try:
            return np.asarray(self.envs[0].render())
        except Exception as error:
            raise UserError(
                f"the env can't render here ({type(error).__name__}), so it can't be shown. "
                "Without a display, MuJoCo needs MUJOCO_GL=egl or osmesa"
            ) from error

    def close(self) -> None:
        with ExitStack() as stack:  # one that fails to close keeps no other open
            while self.envs:
                stack.callback(self.envs.pop().close)

    def _random_bits(self) -> Any:
        """The first env's, unless it has put another kind of generator in Gymnasium's place."""
        return getattr(self.envs[0].np_random, "bit_generator", SimpleNamespace(state=None))

    def _start(self, index: int, seed: int | None) -> np.ndarray:
        env, self._elapsed[index] = self.envs[index], 0
        raw, info = env.reset() if seed is None else env.reset(seed=seed)
        obs = self._encode(raw, info, 0)
        if self._spec.mask_size:
            self._first_allowed(obs)
        return obs

    def _for_env(self, actions: np.ndarray) -> Any:
        space = self._actions_space
        if isinstance(space, gym.spaces.Discrete):
            return actions.tolist()
        actions = actions.astype(space.dtype)
        return actions if self._spec.discrete else actions.clip(space.low, space.high)

    def _first_allowed(self, obs: np.ndarray) -> np.ndarray:
        """In each branch of the mask, which must allow something."""
        masks = np.split(
            obs[-self._spec.mask_size :], np.cumsum(self._spec.branches[:-1], dtype=int)
        )
        if not all(mask.any() for mask in masks):
            raise RunError('info["action_mask"] allows no action, in an episode that is not over')
        return np.array([mask.argmax() for mask in masks])

    @staticmethod
    def _expect(count: int, values: Any) -> Any:
        if not (isinstance(values, tuple | list) and len(values) == count):
            raise UserError(OLD_API)
        if not isinstance(values[-1], dict | None):
            raise UserError(OLD_API)
        return (*values[:-1], values[-1] or {})
