"""Atari games on ale-py's vector env."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from .envs import Envs, Spec, Step
from .flags import RunArgs, require


def find_game(env_id: str) -> str | None:
    """The ROM that Pong, ms_pacman, PongNoFrameskip-v4 or ALE/Pong-v5 names."""
    from ale_py import roms

    name = env_id.removeprefix("ALE/").removesuffix("-v5").removesuffix("NoFrameskip-v4")
    games = {rom.replace("_", ""): rom for rom in roms.get_all_rom_ids()}
    return games.get(name.lower().replace("_", "").replace(" ", ""))


class AtariEnvs(Envs):
    """The DQN papers' protocol. Rewards are clipped, and lives may end, for the learner alone."""

    def __init__(self, args: RunArgs, num_envs: int) -> None:
        from ale_py.vector_env import AtariVectorEnv

        require(not args.env_kwargs, "Atari takes no --env-kwargs here: edit AtariEnvs")
        self.vector = AtariVectorEnv(  # by default it skips 4 frames, and starts with no-ops
            str(find_game(args.env_id)),
            num_envs,
            num_threads=min(args.threads or 0, num_envs),  # 0 leaves it to the emulator
            repeat_action_probability=0.25 if args.env_id.endswith("-v5") else 0.0,
            reward_clipping=False,
            autoreset_mode="SameStep",
        )
        self.spec = Spec((4, 84, 84), int(self.vector.single_action_space.n), pixels=True, stack=4)
        self.max_steps = 108_000 // 4  # when the emulator ends any game
        self.num_envs, self.device, self.args = num_envs, args.device, args

    def step(self, actions: Tensor) -> Step:
        lives, step = self.infos["lives"], super().step(actions)
        lost = (self.infos["lives"] < lives) & ~step.done  # or they are the next game's lives
        terminal = step.terminal | (lost & bool(self.args.terminal_on_life_loss))
        return step._replace(reward=np.clip(step.reward, -1, 1), terminal=terminal)
