"""An env that shows each step on a screen as it is played."""

import math
from typing import Any

from common.envs import Envs, Step

from torch import Tensor


class SeenEnough(Exception):
    """--seconds of play have been shown."""


class Watched(Envs):
    def __init__(self, env_id: str, env_kwargs: dict[str, Any]) -> None:
        super().__init__(env_id, env_kwargs=env_kwargs, threads=1, render=True)
        self.rate = min(50, self.backend.frame_rate)  # a GIF can go no faster

    def connect(self, agent: Any, screen: Any, seconds: float | None) -> None:
        from tools.display.panel import Panel

        self.panel, self.screen = Panel(agent, self.backend.action_names), screen
        self.frames_left = math.inf if seconds is None else seconds * self.rate

    def reset_each(self, seeds: list[int]) -> Tensor:
        self.obs, self.score = super().reset_each(seeds), 0.0
        return self.obs

    def step(self, actions: Tensor) -> Step:
        if self.frames_left <= 0:
            raise SeenEnough
        self.frames_left -= 1
        index = int(actions) - self.spec.first_action if self.spec.discrete else 0
        caption = f"score {self.score:g}"
        self.screen.show(self.panel.draw(self.backend.render(), self.obs, index, caption))
        step = super().step(actions)
        self.obs, self.score = step.obs, float(step.episode_return[0])
        return step
