"""Any env but a stock one as it is: making it from an id, class or factory, and wrapping it."""

import ast
import dataclasses
import importlib
import inspect
import io
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import gymnasium as gym
import numpy as np

from ..envs.gym_envs import GymEnvs, layers
from ..envs.vector import Outcome, Recipe
from ..errors import UserError, first_line
from ..spaces import Reading, Spec, make_encoder
from . import missing_extra
from .teams import Team

OLD_API = (
    "this env has the old Gym API: port it to Gymnasium's, where reset(seed=...) returns "
    "(obs, info) and step five values, or wrap it with shimmy"
)
_SECONDS_TO_CLOSE = 3.0
_ROBOTICS = r"(Fetch|Hand|AdroitHand|PointMaze|AntMaze|FrankaKitchen)\w*-v\d"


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

    def make_encoder(self, space: Any, reading: Reading, actions: dict[str, Any]) -> Any:
        return make_encoder(space, reading, actions)

    def check(self) -> None:
        _refuse_normalisers(self.envs[0])
        _try_a_step(self.envs[0], self.encode, self.facts.spec)

    def reset(self, seeds: list[int]) -> np.ndarray:
        return self._noting_interrupts(super().reset, seeds)

    def recv(self) -> Outcome:
        return self._noting_interrupts(super().recv)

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


def open_second_env(setup: Any) -> None:
    """Open the env for a lone env's periodic evaluations now, so that it can't fail hours in."""
    args, first = setup.args, setup.envs
    is_periodic = args.eval_every < args.total_timesteps or args.stop_at_return is not None
    if first.facts.fixed_flags or not is_periodic:
        return
    try:
        second = setup.eval_envs[1] = setup.make_envs(1, setup.cores, render=args.capture_video)
        if not args.env_workers and second.call(_identity) == first.call(_identity):
            raise UserError("--env-id gives the same object each time")
    except Exception as error:
        cause = str(error.__cause__ or error).strip().rpartition("\n")[2] or type(error).__name__
        raise UserError(
            f"evaluating during training needs a second env, which can't be opened ({cause}): "
            "use --eval-every 0 and no --stop-at-return, to evaluate only at the end"
        ) from error


def _identity(env: Any) -> int:
    return id(env.unwrapped)


@contextmanager
def explaining_clashes() -> Iterator[None]:
    """An env that imports a `common` of its own gets this package, which was imported first."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        module = getattr(error, "obj", None), error.__cause__ or error
        name = getattr(module[0], "__name__", None) or getattr(module[1], "name", None)
        if str(name).split(".")[0] == "common" == __name__.split(".")[0]:
            raise UserError(
                "the env's own `common` clashes with plainrl's: rename it, or use a fork of the "
                "script or the installed plainrl command, which leave that name free"
            ) from error
        raise


def _import_module(name: str, flag: str) -> Any:
    if not re.fullmatch(r"\w+(\.\w+)*", name) or name.endswith(".py"):
        raise UserError(f"{flag} takes a module's name, as in my_envs:MyEnv, not {name!r}")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        with explaining_clashes():
            return importlib.import_module(name)
    except ImportError as error:
        if error.name in ("mpe2", "pettingzoo"):
            raise missing_extra(name, "teams", "pettingzoo mpe2") from error
        raise UserError(f"{flag}: can't import {name}: {first_line(error)}") from error


def _find_factory(env_id: str) -> Callable[..., Any] | None:
    """The class or function that `module:name` names.

    An id that the module registers under the same name comes first, unless `name` ends in ().
    """
    module, _, name = env_id.partition(":")
    if not name:
        return None
    found = _import_module(module, "--env-id")
    for spec in gym.registry.values():
        if spec.name == name and not str(spec.entry_point).startswith(("gymnasium.", "ale_py")):
            return None
    for part in name.removesuffix("()").split("."):
        found = getattr(found, part, None)
    if not callable(found) and (module == "__main__" or "<" in name):
        raise UserError(f"{env_id} was given from Python: give it again, or give its --env-id")
    return found if callable(found) else None


def _make_registered(env_id: str, env_kwargs: dict[str, Any]) -> gym.Env[Any, Any]:
    if env_id not in gym.registry and re.match(_ROBOTICS, env_id):
        try:
            with redirect_stderr(io.StringIO()):  # which has a notice about other envs
                importlib.import_module("gymnasium_robotics")
        except ImportError as error:
            raise missing_extra(env_id, "robotics", 'gymnasium-robotics "mujoco<3.12"') from error
    try:
        with warnings.catch_warnings(), explaining_clashes():
            warnings.simplefilter("ignore", DeprecationWarning)
            return gym.make(env_id, **{"disable_env_checker": True, **env_kwargs})
    except (gym.error.Error, ImportError, TypeError) as error:
        raise explained(error, env_id) from error


def explained(error: Exception, env_id: str) -> Exception:
    """What stopped `gym.make`, as a user's mistake if it is one."""
    if isinstance(error, TypeError):
        return UserError(OLD_API) if "gymnasium.Env" in str(error) else error
    if isinstance(error, gym.error.DependencyNotInstalled):
        for extra in ("box2d", "mujoco"):
            if extra in str(error).lower():
                return missing_extra(env_id, extra, f'"gymnasium[{extra}]"')
        return UserError(f"can't make {env_id}: {first_line(error)}")
    from ..envs.atari import similar_games

    games = similar_games(env_id)
    hint = f"did you mean the Atari game {games[0]}?" if games else first_line(error)
    return UserError(f"unknown --env-id {env_id!r}: {hint}")


def _call_factory(factory: Callable[..., Any], env_kwargs: dict[str, Any]) -> gym.Env[Any, Any]:
    kwargs = dict(env_kwargs)
    limit = kwargs.pop("max_episode_steps", None)  # as gym.make takes it
    with explaining_clashes():
        env = factory(**kwargs)
    if not isinstance(env, gym.Env) and hasattr(env, "possible_agents"):
        env = Team(env)
    if not isinstance(env, gym.Env):
        old = type(env).__module__.startswith("gym.") or hasattr(env, "seed")
        raise UserError(OLD_API if old else f"--env-id must give a gymnasium.Env, not {type(env)}")
    return gym.wrappers.TimeLimit(env, limit) if limit else env


def _wrap(env: gym.Env[Any, Any], text: str) -> gym.Env[Any, Any]:
    """`text` is `module:Name(arguments)`. Without a module, it is one of Gymnasium's."""
    path, bracket, rest = text.strip().partition("(")
    module, _, name = path.strip().replace(":", ".").rpartition(".")
    wrapper = getattr(_import_module(module or "gymnasium.wrappers", "--wrappers"), name, None)
    if not callable(wrapper):
        raise UserError(f"--wrappers: {module or 'gymnasium.wrappers'} has no {name}")
    try:
        call: Any = ast.parse(f"wrapper({rest if bracket else ')'}", mode="eval").body
        args = [ast.literal_eval(node) for node in call.args]
        kwargs = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
    except (SyntaxError, ValueError, AttributeError):
        raise UserError(
            f'--wrappers takes plain values, as in "TimeLimit(max_episode_steps=50)", not {text!r}'
        ) from None
    try:
        return wrapper(env, *args, **kwargs)
    except (TypeError, ValueError, AssertionError) as error:
        raise UserError(f"--wrappers: can't apply {text}: {first_line(error)}") from error


def make_env(
    env_id: str | Callable[..., Any], env_kwargs: dict[str, Any], wrappers: Sequence[str]
) -> gym.Env[Any, Any]:
    factory = _find_factory(env_id) if isinstance(env_id, str) else env_id
    try:
        if factory:
            env = _call_factory(factory, env_kwargs)
        else:
            env = _make_registered(str(env_id), env_kwargs)
    except Exception as error:
        if isinstance(error, TypeError) and "render_mode" in str(error):
            raise UserError(f"to be shown or recorded, {env_id} must take render_mode") from error
        needs_some = isinstance(error, TypeError) and "required" in str(error)
        if isinstance(error, UserError | MemoryError) or not (env_kwargs or needs_some):
            raise  # a fault in the env itself, whose author needs the traceback
        raise UserError(f"{env_id} refuses these --env-kwargs: {first_line(error)}") from error
    try:
        if wrappers and isinstance(env.unwrapped, Team):
            raise UserError("--wrappers are Gymnasium's: wrap a PettingZoo env in its factory")
        for text in wrappers:
            env = _wrap(env, text)
        for name in ("observation_space", "action_space"):
            if not isinstance(space := getattr(env, name, None), gym.Space):
                old = type(space).__module__.startswith("gym.")
                raise UserError(
                    OLD_API if old else f"the env needs an {name} from gymnasium.spaces"
                )
    except BaseException:
        env.close()
        raise
    return env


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


def import_path(factory: Any) -> str:
    """The --env-id that a run saves for a class or function that it was given from Python."""
    name = getattr(factory, "__qualname__", "<callable>")
    is_an_id = any(spec.name == name for spec in gym.registry.values())
    return f"{factory.__module__}:{name}{'()' * is_an_id}"


def _refuse_normalisers(env: Any) -> None:
    kinds = gym.wrappers.NormalizeReward | gym.wrappers.NormalizeObservation
    for name in (type(layer).__name__ for layer in layers(env) if isinstance(layer, kinds)):
        raise UserError(
            f"{name}'s statistics differ in each env and are not saved, so scores and saved agents "
            "would be wrong: leave it out, since every script scales observations and rewards"
        )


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
