"""The backend for Gymnasium's envs, which step in turn."""

import os
import re
import sys
import warnings
from typing import Any

import gymnasium as gym
import numpy as np

from ..errors import RunError, UserError, first_line, missing_extra
from ..spaces import describe_spaces, encode_obs
from ._backend import Outcome


def make_env(env_id: str, env_kwargs: dict[str, Any]) -> gym.Env[Any, Any]:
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
                raise missing_extra(env_id, extra, f'"gymnasium[{extra}]"') from error
        raise UserError(f"can't make {env_id}: {first_line(error)}") from error
    except (gym.error.Error, ImportError) as error:
        from ._atari import similar_games

        games = similar_games(env_id)
        hint = f"did you mean the Atari game {games[0]}?" if games else first_line(error)
        raise UserError(f"unknown --env-id {env_id!r}: {hint}") from error
    except Exception as error:
        if not env_kwargs:
            raise  # a fault in the env itself, whose author needs the traceback
        raise UserError(f"{env_id} refuses these --env-kwargs: {first_line(error)}") from error


class GymEnvs:
    def __init__(self, env_id: str, env_kwargs: dict[str, Any], count: int, render: bool) -> None:
        self.envs = [make_env(env_id, env_kwargs) for _ in range(count)]
        first = self.envs[0]
        self._space = first.observation_space
        self.spec = spec = describe_spaces(self._space, first.action_space)
        self.has_time_limit = bool(first.spec and first.spec.max_episode_steps)
        self.frame_rate: float = first.metadata.get("render_fps", 30)
        self.action_names = [f"action {spec.first_action + i}" for i in range(spec.num_actions)]
        if render and "rgb_array" in first.metadata.get("render_modes", []):
            first.close()
            self.envs[0] = make_env(env_id, env_kwargs | {"render_mode": "rgb_array"})
        elif render and not spec.pixels:
            raise UserError(f"{env_id} has no rgb_array render mode: use --no-window, not --video")

    def _encode(self, obs: Any) -> np.ndarray:
        try:
            return encode_obs(obs, self._space, self.spec.pixels)
        except FloatingPointError:
            raise RunError("the env gave a NaN or an infinity in an observation") from None

    def reset(self, seeds: list[int]) -> np.ndarray:
        pairs = zip(self.envs, seeds, strict=True)
        self._obs = np.stack([self._encode(env.reset(seed=seed)[0]) for env, seed in pairs])
        return self._obs

    def send(self, actions: np.ndarray) -> None:
        self._actions = actions.tolist() if self.spec.discrete else actions.copy()

    def recv(self) -> Outcome:
        rows = []
        for env, action in zip(self.envs, self._actions, strict=True):
            raw, reward, terminated, truncated, info = env.step(action)
            next_obs, done = self._encode(raw), bool(terminated or truncated)
            obs = self._encode(env.reset()[0]) if done else next_obs
            rows.append((obs, next_obs, np.asarray(reward, float).item(), terminated, done, info))
        all_obs, all_next_obs, rewards, ends, dones, infos = zip(*rows, strict=True)
        self._obs, score = np.array(all_obs), np.array(rewards)
        last = np.array(all_next_obs) if any(dones) else self._obs
        return Outcome(
            self._obs, last, score, score, np.array(ends, bool), np.array(dones), list(infos)
        )

    def render(self) -> np.ndarray:
        if self.envs[0].render_mode != "rgb_array":
            return self._obs[0, -1]
        try:
            return np.asarray(self.envs[0].render())
        except Exception as error:
            raise UserError(
                f"the env can't render here ({type(error).__name__}): use --no-window. "
                "Without a display, MuJoCo needs MUJOCO_GL=egl or osmesa"
            ) from error

    def close(self) -> None:
        for env in self.envs:
            env.close()
