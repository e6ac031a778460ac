"""The backend for any single env but a stock one as it is, which checks and explains it."""

import dataclasses
import inspect
import threading
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from ..envs.gym_envs import GymEnvs
from ..envs.vector import Outcome, Recipe
from ..errors import UserError
from ..spaces import Reading, Spec, make_encoder
from ..traits import flag_name
from .factories import OLD_API, explaining_clashes, make_env, refuse_normalisers
from .teams import Team

_SECONDS_TO_CLOSE = 3.0


class OwnEnvs(GymEnvs):
    """Envs that are checked and explained, since nothing about them is known."""

    def __init__(self, recipe: Recipe) -> None:
        self._interrupted = False
        super().__init__(recipe)
        first, facts = self.envs[0], self.facts
        if recipe.render and first.render_mode != "rgb_array" and not facts.spec.pixels:
            self.close()
            raise UserError("the env has no rgb_array render mode, so it can't be shown")
        if isinstance(team := first.unwrapped, Team):
            spec = dataclasses.replace(facts.spec, extras={"team": team.sizes})
            note = f"Scores are the mean of {len(team.sizes)} agents'"
            facts = facts._replace(spec=spec, notes=[*facts.notes, note])
        self.facts = facts._replace(may_hang=True)

    def open(self, recipe: Recipe) -> None:
        env_id, kwargs, wrappers = recipe.env_id, recipe.env_kwargs, recipe.wrappers
        self.envs.append(first := make_env(env_id, kwargs, wrappers))
        can_render = "rgb_array" in first.metadata.get("render_modes", [])
        if recipe.render and can_render and first.render_mode != "rgb_array":
            self.envs.pop().close()
            self.envs.append(make_env(env_id, kwargs | {"render_mode": "rgb_array"}, wrappers))
        for _ in range(recipe.num_envs - 1):
            try:
                self.envs.append(make_env(env_id, kwargs, wrappers))
            except Exception as error:
                error.add_note("If the env can be open only once, use --num-envs 1.")
                raise
            if self.envs[-1].unwrapped is self.envs[0].unwrapped:
                raise UserError("--env-id gives the same object each time: make a new env in it")
        if recipe.reading.action_mask and self.envs[0].has_wrapper_attr("action_masks"):
            self.envs = [MaskInInfo(env) for env in self.envs]

    def make_encoder(self, space: Any, reading: Reading, actions: dict[str, Any]) -> Any:
        return make_encoder(space, reading, actions)

    def check(self) -> None:
        refuse_normalisers(self.envs[0])
        _try_a_step(self.envs[0], self.encode, self.facts.spec)

    def reset(self, seeds: list[int]) -> np.ndarray:
        return self._noting_interrupts(super().reset, seeds)

    def recv(self) -> Outcome:
        return self._noting_interrupts(super().recv)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self.envs[0], *args)

    def close(self) -> None:
        if self._interrupted:  # a simulator that hung in a step may well hang here too
            (closer := threading.Thread(target=super().close, daemon=True)).start()
            closer.join(_SECONDS_TO_CLOSE)
        else:
            super().close()

    def _noting_interrupts(self, method: Callable[..., Any], *args: Any) -> Any:
        try:
            return method(*args)
        except (KeyboardInterrupt, SystemExit):
            self._interrupted = True
            raise

    def doubts(self) -> dict[str, str]:
        return self.encode.doubts()

    def render(self) -> np.ndarray:
        return _picture(self.envs[0], self.obs[0])


class MaskInInfo(gym.Wrapper[Any, Any, Any, Any]):
    """Where the info has no "action_mask", it gets the env's `action_masks()`."""

    def reset(self, **options: Any) -> Any:
        obs, info = self.env.reset(**options)
        return obs, self._with_mask(info)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, info if terminated else self._with_mask(info)

    def _with_mask(self, info: Any) -> Any:
        if "action_mask" in (info := info or {}):
            return info
        return {**info, "action_mask": self.env.get_wrapper_attr("action_masks")()}


def fit_to_envs(setup: Any, given: set[str], plays: bool) -> bool:
    """Take the flags that a simulator decides. Returns whether evaluation must share its env."""
    args, facts = setup.args, setup.envs.facts
    for name, value in facts.fixed_flags.items():
        if (name in given or setup.saved) and getattr(args, name) != value:
            raise UserError(f"this env sets {flag_name(name)} to {value}: leave it out")
    vars(args).update(facts.fixed_flags)
    one_env = plays and args.num_envs == 1 and not facts.protocol
    # One who asks for a single env may have a simulator that allows no second, to evaluate on.
    evaluates = "eval_every" in given or args.stop_at_return is not None or args.on_evaluation
    if one_env and "num_envs" in given and not (evaluates or facts.fixed_flags or setup.saved):
        args.eval_every = 0
    return bool(one_env or facts.single_instance)


def open_second_env(setup: Any) -> None:
    """Open the env for a lone env's periodic evaluations now, so that it can't fail hours in."""
    args, first = setup.args, setup.envs
    is_periodic = args.eval_every < args.total_timesteps or args.stop_at_return is not None
    if first.facts.fixed_flags or not is_periodic:
        return
    try:
        second = setup.eval_envs[1] = setup.make_envs(1, setup.cores, render=args.capture_video)
        if isinstance(first.backend, OwnEnvs) and second.call(_identity) == first.call(_identity):
            raise UserError("--env-id gives the same object each time")
    except Exception as error:
        cause = str(error.__cause__ or error).strip().rpartition("\n")[2] or type(error).__name__
        raise UserError(
            f"evaluating during training needs a second env, which can't be opened ({cause}): "
            "use --eval-every 0 and no --stop-at-return, to evaluate only at the end"
        ) from error


def _identity(env: Any) -> int:
    return id(env.unwrapped)


def _try_a_step(env: Any, encode: Any, spec: Spec) -> None:
    """Refuse an env that breaks Gymnasium's API or its own spaces."""
    with explaining_clashes():
        try:
            obs, info = _expect(2, env.reset(seed=0))
            encode(obs, info, 0)
            outcome = _expect(5, env.step(_first_action(env.action_space, spec, info)))
        except (TypeError, ValueError):  # a wrapper has tripped first, or the env has a fault
            if not {"seed", "kwargs"} & inspect.signature(env.unwrapped.reset).parameters.keys():
                raise UserError(OLD_API) from None
            info = _expect(2, env.unwrapped.reset(seed=0))[1]
            _expect(5, env.unwrapped.step(_first_action(env.action_space, spec, info)))
            raise
    encode(outcome[0], outcome[4], 1, final=True)
    for value, name in zip(outcome[1:4], ("reward", "terminated", "truncated"), strict=True):
        if (array := np.asarray(value)).size != 1 or array.dtype.kind not in "biuf":
            raise UserError(f"the env's step must give one number as `{name}`, not {value!r}")


def _first_action(space: Any, spec: Spec, info: dict[str, Any]) -> Any:
    """The first that any mask allows, since an env may insist on it. For a Box, near zero."""
    if not spec.discrete:
        return np.zeros(space.shape, space.dtype).clip(space.low, space.high)
    mask = info.get("action_mask", ()) if spec.mask_size or not spec.branches else ()
    mask = np.hstack([*mask, []]) if isinstance(mask, tuple | list) else np.ravel(mask)
    parts = np.split(mask[: spec.num_actions], np.cumsum(spec.branches[:-1], dtype=int))
    action = np.add(spec.action_low or spec.first_action, [np.append(x, 0).argmax() for x in parts])
    return action.reshape(space.shape).astype(space.dtype) if spec.branches else int(action[0])


def _expect(count: int, values: Any) -> Any:
    whole = isinstance(values, tuple | list) and len(values) == count
    if not (whole and isinstance(values[-1], dict | None)):
        raise UserError(OLD_API)
    return (*values[:-1], values[-1] or {})


def _picture(env: Any, obs: np.ndarray) -> np.ndarray:
    """What the env renders, or else the last plane of its image."""
    if env.render_mode != "rgb_array":
        return obs[-1]
    try:
        return np.asarray(env.render())
    except Exception as error:
        raise UserError(
            f"the env can't render here ({type(error).__name__}), so it can't be shown. "
            "Without a display, MuJoCo needs MUJOCO_GL=egl or osmesa"
        ) from error
