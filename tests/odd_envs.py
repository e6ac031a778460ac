"""Envs as users write them, faults included. Their ids are `odd_envs:NAME`."""

import os
import random
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class Plain(gym.Env):
    """Five-step episodes that pay 1 a step. The others change one thing."""

    observation_space = Box(-1, 1, (3,))
    length = 5

    def __init__(self, box=False):
        self.action_space = Box(-1, 1, (2,)) if box else Discrete(2)

    def observe(self):
        return self.np_random.uniform(-1, 1, 3).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"the env was given {action!r}"
        self.time += 1
        return self.observe(), 1.0, self.time == self.length, False, {}


class Shows(Plain):
    """Declares one thing, and shows `values` in turn."""

    def __init__(self, low, high, shape, values, dtype="float32", shown=None, box=False):
        super().__init__(box)
        self.observation_space = Box(low, high, tuple(shape), dtype)
        self.values, self.shown = values, shown or shape

    def observe(self):
        return np.full(self.shown, self.values[self.time % len(self.values)])


class Bounded(Plain):
    def __init__(self, bound, dtype):
        self.action_space = Box(-bound, bound, (2,), dtype)


class Once(Plain):
    """Only one can be open. Its observations and rewards depend on its random stream."""

    open = made = 0

    def __init__(self, box=False):
        assert not Once.open, "the licence is in use"
        super().__init__(box)
        Once.open, Once.made = 1, Once.made + 1

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(obs[0] * np.sum(action)), *rest

    def close(self):
        Once.open = 0


SHARED = Plain()


def same_object():
    return SHARED


class FourValues(Plain):
    def step(self, action):
        return self.observe(), 1.0, False, {}


class NoSeed(Plain):
    def reset(self):
        return self.observe()


class OnlyObs(Plain):
    def reset(self, **kwargs):
        return super().reset(**kwargs)[0]


class ArrayEnds(Plain):
    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, np.array([reward]), np.array([terminated]), np.array([truncated]), info


class Mission(gym.Space):
    """Like MiniGrid's, which says nothing about flattening."""


class Worded(Plain):
    observation_space = Dict(image=Box(0, 255, (7, 7, 3), np.uint8), mission=Mission())

    def observe(self):
        return {"image": np.zeros((7, 7, 3), np.uint8), "mission": "get to the goal"}


class Older(Plain):
    def reset(self, *, seed=None, options=None):
        self.np_random, self.time = np.random.RandomState(seed), 0
        return self.observe(), {}


class Long(Plain):
    length = 15_000


class Global(Plain):
    """Draws from the global generators, as it is built and as it runs."""

    def __init__(self, box=False):
        super().__init__(box)
        self.offset = random.random()

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.offset + random.random() + np.random.rand(), *rest


class Breaks(Plain):
    """Does `how` at its step `at`. Only evaluation's envs do, if `evaluating`."""

    made = 0

    def __init__(self, at, how="raise", evaluating=False, box=False):
        super().__init__(box)
        Breaks.made += 1
        self.left, self.how = np.inf if evaluating and Breaks.made <= 5 else at, how

    def step(self, action):
        self.left -= 1
        if self.left == 0 and not Path("mended").exists():
            if self.how == "raise":
                raise ZeroDivisionError("the solver diverged")
            if self.how == "move":
                Path("run").rename("moved")
            else:
                os.kill(os.getpid(), getattr(signal, self.how))
        return super().step(action)


class Slow(Plain):
    def __init__(self, seconds=0.002):
        super().__init__()
        self.seconds = seconds
        Path(f"pid-{os.getpid()}").touch()

    def step(self, action):
        time.sleep(self.seconds)
        return super().step(action)


for env in (FourValues, NoSeed, OnlyObs):  # so that gym.make's wrappers meet them first
    gym.register(f"Registered{env.__name__}-v0", env, max_episode_steps=9)
