"""What her and gail need in order to take an update, without any extra."""

from typing import Any

from common.envs.demos import Demonstrations
from common.spaces import Spec

import gymnasium as gym
import numpy as np
import torch


class Swing(gym.ObservationWrapper[Any, Any, Any]):
    """Pendulum as a goal env, whose goal is to stand upright."""

    def __init__(self) -> None:
        super().__init__(gym.make("Pendulum-v1"))
        place, whole = gym.spaces.Box(-1, 1, (2,)), self.env.observation_space
        spaces = {"achieved_goal": place, "desired_goal": place, "observation": whole}
        self.observation_space = gym.spaces.Dict(spaces)

    def observation(self, obs: np.ndarray) -> dict[str, Any]:
        return {"achieved_goal": obs[:2], "desired_goal": np.array([1, 0]), "observation": obs}

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        return -np.linalg.norm(achieved - desired, axis=-1)


def blank_demonstrations(path: str, spec: Spec) -> Demonstrations:
    obs = torch.zeros(1, *spec.obs_shape, dtype=torch.uint8 if spec.pixels else torch.float32)
    first = torch.tensor(spec.action_low or spec.first_action).nan_to_num(0, 0, 0)
    actions = first.reshape(1, *spec.action_shape)
    return Demonstrations(obs, actions.long() if spec.discrete else actions)
