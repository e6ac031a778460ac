"""Print what mlagents-envs sees of a player: `python unity_oracle.py PLAYER STEPS`.

It runs in an environment of its own, and in a network namespace, as it listens on every interface.
"""

import json
import sys

import numpy as np
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel

engine = EngineConfigurationChannel()
engine.set_configuration_parameters(  # mlagents-learn's defaults
    width=84, height=84, quality_level=5, time_scale=20, target_frame_rate=-1, capture_frame_rate=60
)
env = UnityEnvironment(sys.argv[1], seed=int(sys.argv[3]), side_channels=[engine], timeout_wait=120)
env.reset()
messages = []
for _ in range(int(sys.argv[2])):
    messages.append(seen := [])
    for name, spec in env.behavior_specs.items():
        decisions, ends = env.get_steps(name)
        for step in (*ends.values(), *decisions.values()):
            masks = getattr(step, "action_mask", None) or []
            seen.append(
                {
                    "who": [name, int(step.agent_id), not hasattr(step, "interrupted")],
                    "time_limit": bool(getattr(step, "interrupted", False)),
                    "reward": float(step.reward + step.group_reward),
                    "obs": [array.tolist() for array in step.obs],
                    "allowed": [not each for mask in masks for each in mask],
                }
            )
        count, moves = len(decisions), spec.action_spec
        continuous = np.full((count, moves.continuous_size), 0.5)
        discrete = np.ones((count, moves.discrete_size))
        for branch, mask in enumerate(decisions.action_mask or []):
            discrete[mask[:, 1], branch] = 0
        env.set_actions(name, ActionTuple(continuous, discrete))
    env.step()
env.close()
with open("oracle.json", "w") as file:
    json.dump(messages, file)
