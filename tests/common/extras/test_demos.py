"""Other programs' Minari data sets are read as the env gives its observations, or refused."""

import json
import shutil
import sys
from contextlib import closing
from pathlib import Path

from algos import gail
from common.envs import Envs
from common.envs.demos import read_demonstrations
from common.errors import UserError

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.vector.utils import concatenate, create_empty_array
from helpers import checkpoint, train_briefly

minari = pytest.importorskip("minari")

ONE, TWO = Box(-9, 9, (1,)), Box(-9, 9, (2,))
CAMERA = Box(0, 255, (40, 40, 3), np.uint8)
ARM = Dict(wrist=ONE, hand=Dict(thumb=ONE, index=TWO), legs=Tuple([Dict(toe=ONE, heel=ONE)]))
MIXED = Dict(legs=Tuple([Dict(heel=ONE, toe=ONE)]), wrist=ONE, hand=Dict(index=TWO, thumb=ONE))


class Still(gym.Env):
    """Always shows `obs`."""

    action_space = Discrete(2)

    def __init__(self, space):
        space.seed(0)
        self.observation_space, self.obs = space, space.sample()

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, 0.0, False, True, {}


def repeated(space, obs, count):
    return concatenate(space, [obs] * count, create_empty_array(space, count))


def save(space, *episodes, actions=(0, 1), **storage):
    """Each episode is its stacked observations."""
    shutil.rmtree("demos", ignore_errors=True)
    Path("demos").mkdir()
    new = minari.dataset.minari_storage.MinariStorage.new
    data = new(Path("demos/data").resolve(), space, Discrete(2), **storage)
    rest = dict.fromkeys(("rewards", "terminations", "truncations"), [0] * len(actions))
    buffer = minari.data_collector.EpisodeBuffer
    data.update_episodes([buffer(observations=x, actions=list(actions), **rest) for x in episodes])


def read(env, *, asking=True):
    """The first observation in the demonstrations, and the first that the env gives."""
    with closing(Envs(lambda: env)) as envs:
        demos = read_demonstrations("demos", envs.spec, **({"envs": envs} if asking else {}))
        return demos.obs[0].tolist(), envs.reset(seed=0)[0].tolist()


@pytest.mark.parametrize("recorded, asking", [(ARM, False), (ARM, True), (MIXED, True)])
def test_a_dict_is_read_in_the_envs_order_at_every_depth(recorded, asking):
    env = Still(ARM)
    save(recorded, repeated(recorded, env.obs, 3))
    theirs, ours = read(env, asking=asking)
    assert theirs == ours


def test_an_env_that_flattens_its_dict_gets_the_recorded_order():
    env = Still(ARM)
    save(ARM, repeated(ARM, env.obs, 3))
    theirs, ours = read(gym.wrappers.FlattenObservation(env))
    assert theirs == ours


@pytest.mark.parametrize(
    "recorded, cause",
    [
        (Dict(a=Dict(x=ONE, z=TWO)), r"observation\['a'\] has the keys 'x', 'z'.* 'x', 'y'"),
        (Dict(a=Dict(x=TWO, y=ONE)), r"observation\['a'\]\['x'\] has size 2, and this env's 1"),
        (Dict(a=Tuple([ONE, TWO])), r"observation\['a'\] has the keys 0, 1"),
    ],
)
def test_entries_that_differ_from_the_envs_are_named(recorded, cause):
    save(recorded, repeated(recorded, recorded.sample(), 3))
    with pytest.raises(UserError, match=cause):
        read(Still(Dict(a=Dict(x=ONE, y=TWO))))


def test_an_episode_with_fewer_observations_than_actions_is_named():
    save(ONE, np.zeros((2, 1)), np.zeros((1, 1)))  # the first lacks only its unused last one
    with pytest.raises(UserError, match="episode 1 has 2 actions and only 1 observation"):
        read(Still(ONE), asking=False)
    space = Dict(a=ONE, b=ONE)
    save(space, {"a": np.zeros((3, 1)), "b": np.zeros((1, 1))})
    with pytest.raises(UserError, match="episode 0 has 2 actions and only 1 observation"):
        read(Still(space), asking=False)


@pytest.mark.parametrize("name", ["arrow", "parquet"])
def test_a_format_that_needs_pyarrow_names_it(name, monkeypatch):
    save(ONE, np.zeros((3, 1)))
    file = Path("demos/data/metadata.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"data_format": name}))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match="run pip install pyarrow") as caught:
        read(Still(ONE), asking=False)
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize("space", [CAMERA, Dict(speed=ONE, eyes=Tuple([CAMERA]))])
def test_jpeg_images_are_refused_and_the_way_out_gives_the_envs_own_pixels(space):
    env = Still(space)
    save(space, repeated(space, env.obs, 3))
    with pytest.raises(UserError, match="JPEG.*jpeg_encoding=False"):
        read(env, asking=False)
    save(space, repeated(space, env.obs, 3), jpeg_encoding=False)
    theirs, ours = read(env, asking=False)
    assert theirs == ours


@pytest.mark.parametrize("level, actions", [(1, (0, 1)), (0, (1, 0))])
def test_a_resume_refuses_other_demonstrations_unless_its_checkpoint_has_no_digest(level, actions):
    space = gym.make("CartPole-v1").observation_space
    save(space, np.zeros((3, 4)))
    train_briefly(gail, env_id="CartPole-v1", demos="demos")
    save(space, np.full((3, 4), level), actions=actions)
    with pytest.raises(UserError, match="--demos are not those that this run"):
        gail.train(gail.Args(resume="run", total_timesteps=96))
    saved = checkpoint()
    assert saved["step"] == 64
    del saved["parts"]["demos"]
    torch.save(saved, "run/checkpoint.pt")
    assert gail.train(gail.Args(resume="run", total_timesteps=96))["steps"] == 96


def arm():
    return Still(ARM)


@pytest.mark.slow
def test_the_order_of_an_env_in_a_worker_is_found_too():
    save(MIXED, repeated(MIXED, arm().obs, 3))
    with closing(Envs("test_demos:arm", workers=1)) as envs:
        demos = read_demonstrations("demos", envs.spec, envs=envs)
        assert demos.obs[0].tolist() == envs.reset(seed=0)[0].tolist()
