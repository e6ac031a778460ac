"""The backend for Atari: game names, the protocol, and ale-py's threaded emulator."""

import difflib
import re
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from ale_py import ALEInterface, LoggerMode, roms
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode

from ..device import core_count
from ..errors import UserError
from ..spaces import Spec
from .vector import Backend, Facts, Outcome, Recipe

# The DQN papers' protocol, under the emulator's own names for its settings.
_PROTOCOL: dict[str, Any] = {
    "frameskip": 4,
    "maxpool": True,
    "img_height": 84,
    "img_width": 84,
    "grayscale": True,
    "stack_num": 4,
    "noop_max": 30,
    "use_fire_reset": True,
    "max_num_frames_per_episode": 108_000,
    "repeat_action_probability": 0.0,
    "full_action_space": False,
}
_ADJUSTABLE = {  # what --env-kwargs may set, and its range
    "noop_max": (0, 1000),
    "max_num_frames_per_episode": (1, 2**31 - 1),
    "repeat_action_probability": (0.0, 1.0),
    "full_action_space": (False, True),
    "use_fire_reset": (False, True),
}
_MAX_STALE_STEPS = 600  # ends an evaluation's game that has shown no new screen for this long
_IN_COLOUR = {"grayscale": False, "img_height": 210, "img_width": 160, "stack_num": 1}
_NEED_TWO_PLAYERS = {"combat", "joust", "maze_craze", "warlords"}


def _letters(name: str) -> str:
    return re.sub(r"[\s_.'*-]", "", name.lower())


def _games() -> dict[str, str]:
    return {_letters(rom): rom for rom in roms.get_all_rom_ids() if rom not in _NEED_TWO_PLAYERS}


def similar_games(env_id: str) -> list[str]:
    games = _games()
    name = _letters(re.sub(r"^ALE/|(NoFrameskip|Deterministic)?-v\d+$", "", env_id))
    close = difflib.get_close_matches(name, games, n=2, cutoff=0.75)
    return [games[match].title().replace("_", "") for match in close]


def find_protocol(env_id: str, env_kwargs: dict[str, Any]) -> dict[str, Any] | None:
    sticky = re.fullmatch(r"ALE/(.+)-v5", env_id)
    game = _games().get(_letters(sticky[1] if sticky else env_id.removesuffix("NoFrameskip-v4")))
    if game is None:
        if _letters(re.sub(r"^ALE/|(NoFrameskip|Deterministic)?-v\d+$", "", env_id)) in _games():
            name = similar_games(env_id)[0]
            raise UserError(f"{env_id} is not a supported protocol: use {name} or ALE/{name}-v5")
        return None
    for key, value in env_kwargs.items():
        if key not in _ADJUSTABLE:
            raise UserError(f"Atari's --env-kwargs are {', '.join(_ADJUSTABLE)}, not {key!r}")
        low, high = _ADJUSTABLE[key]
        kinds = (int, float) if isinstance(low, float) else (type(low),)
        if type(value) not in kinds or not low <= value <= high:
            raise UserError(f"--env-kwargs: {key} must be from {low} to {high}, not {value!r}")
    stickiness = {"repeat_action_probability": 0.25} if sticky else {}
    return {"game": game, **_PROTOCOL, **stickiness, **env_kwargs}


class Emulators(Backend):
    """Games that step on native threads between `send` and `recv`."""

    def __init__(self, recipe: Recipe, *, in_colour: bool = False) -> None:
        if recipe.wrappers or recipe.workers:
            raise UserError("Atari's emulator takes no wrappers or workers: leave them out")
        protocol = find_protocol(str(recipe.env_id), recipe.env_kwargs) or {}
        protocol |= _IN_COLOUR if in_colour else {}
        ALEInterface.setLoggerMode(LoggerMode.Error)
        # The emulator's own life handling restarts the whole game or returns stale memory,
        # so it stays off and `recv` watches the count of lives.
        self._games = AtariVectorEnv(
            **protocol,
            num_envs=recipe.num_envs,
            num_threads=min(recipe.threads or core_count(), recipe.num_envs),
            autoreset_mode=AutoresetMode.SAME_STEP,
            reward_clipping=False,
        )
        self._lives_end = recipe.terminal_on_life_loss
        names = [action.name.lower() for action in self._games.ale.get_action_set()]
        shape = self._games.single_observation_space.shape or ()
        spec = Spec(obs_shape=shape, num_actions=len(names), stack=protocol["stack_num"])
        notes = ["Atari protocol: " + ", ".join(f"{key}={x}" for key, x in protocol.items())]
        self.facts = Facts(spec, True, 60 / protocol["frameskip"], names, notes, protocol)
        # The emulator can't render, but a twin in colour stays in step with it.
        twin = recipe._replace(num_envs=1, render=False)
        self._twin = Emulators(twin, in_colour=True) if recipe.render else None

    def reset(self, seeds: list[int]) -> np.ndarray:
        if self._twin:
            self._picture = self._twin.reset(seeds[:1])
        obs, info = self._games.reset(seed=np.array(seeds))
        self._lives = info["lives"]
        return np.asarray(obs)

    def send(self, actions: np.ndarray) -> None:
        self._games.send(actions.astype(np.int64))
        if self._twin:
            self._twin.send(actions[:1])
            self._picture = self._twin.recv().obs

    def recv(self) -> Outcome:
        obs, score, terminated, truncated, info = self._games.recv()
        done = terminated | truncated
        next_obs = obs
        final_obs = info.pop("final_obs", None)  # only the rows of finished games are valid
        if done.any():
            next_obs = np.where(done.reshape(-1, *[1] * (obs.ndim - 1)), final_obs, obs)
        # At game over, `lives` already belongs to the next game.
        info["life_lost"] = (info["lives"] < self._lives) & ~done
        self._lives = info["lives"]
        terminal = terminated | (info["life_lost"] & self._lives_end)
        return Outcome(obs, next_obs, score.clip(-1, 1), score, terminal, done, info)

    def watch_screens(self) -> Callable[[Any], np.ndarray]:
        """A function to give each step's observations. It says which games are stuck."""
        stale, screens = np.zeros(len(self._lives), int), [set[int]() for _ in self._lives]

        def is_stuck(obs: Any) -> np.ndarray:
            for env, screen in enumerate(map(zlib.crc32, obs[:, -1].contiguous().cpu().numpy())):
                stale[env] = stale[env] + 1 if screen in screens[env] else 0
                screens[env].add(screen)
            return stale >= _MAX_STALE_STEPS

        return is_stuck

    def render(self) -> np.ndarray:
        return self._picture[0, 0]

    def close(self) -> None:
        self._games.close()
        if self._twin:
            self._twin.close()
