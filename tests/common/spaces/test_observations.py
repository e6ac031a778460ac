"""From an env's raw observation to an agent's input."""

from common.envs import Envs
from common.spaces import prepare_obs

import gymnasium as gym
import pytest
import torch
from helpers import metric, needs_box, scripts, train
from run_helpers import LOOPS


@pytest.mark.parametrize(
    "kwargs, shape",
    [
        ({"kind": "discrete"}, (4,)),
        ({"kind": "tuple"}, (5,)),
        ({"kind": "dict"}, (6,)),
        ({"kind": "image", "shape": [40, 50, 3]}, (3, 40, 50)),
        ({"kind": "image", "shape": [3, 40, 50]}, (3, 40, 50)),
        ({"kind": "image", "shape": [7, 7, 3]}, (3, 7, 7)),
        ({"kind": "image", "shape": [2, 20, 24, 3]}, (6, 20, 24)),
        ({"kind": "float image", "shape": [20, 24]}, (1, 20, 24)),
    ],
)
def test_prepare_obs_gives_what_training_saw(kwargs, shape):
    obs = Envs("toy_envs:Random-v0", env_kwargs=kwargs).reset_each([7])
    env = gym.make("toy_envs:Random-v0", **kwargs)
    assert obs.shape == (1, *shape)
    assert torch.equal(prepare_obs(env.reset(seed=7)[0], env.observation_space), obs)


@scripts(*LOOPS)
@pytest.mark.parametrize("shape", [None, [7, 9, 3], [3, 40, 50]])
def test_every_script_trains_on_dicts_and_images(script, shape):
    kwargs = {"kind": "image", "shape": shape} if shape else {"kind": "dict"}
    kwargs["actions"] = "box" if needs_box(script) or script.Args.algo == "ppo" else "discrete"
    train(script, env_id="toy_envs:Random-v0", env_kwargs=kwargs, total_timesteps=64)
    env = gym.make("toy_envs:Random-v0", **kwargs)
    action = script.load("run").act(prepare_obs(env.reset()[0], env.observation_space))
    assert env.action_space.contains(action[0].numpy()) and metric("losses/loss")
