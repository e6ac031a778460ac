"""Envs as users write them, faults included. Their ids are `odd_envs:NAME`."""

import ctypes
import os
import random
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple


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


class Hangs(Plain):
    """Never returns from `where`: its step 20, the reset after that, the first, or evaluation."""

    def __init__(self, where="step", in_c=False, closes=True):
        super().__init__()
        self.where, self.in_c, self.closes, self.steps = where, in_c, closes, 0
        self.evaluates = Path("run/checkpoint.pt").exists()
        Path(f"pid-{os.getpid()}").touch()
        if where == "opening" and self.evaluates:
            self.hang()

    def hang(self):
        Path("hung").touch()
        if self.in_c:  # a deadlock, which releases the GIL and which no signal ends
            libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
            libc.pthread_mutex_init(mutex, None)
            libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)
        time.sleep(60)
        raise TimeoutError("nothing interrupted the env")

    def reset(self, **options):
        first = self.where == "first reset" and Path("run/checkpoint.pt").exists()
        if first or (self.where == "reset" and self.steps == 20):
            self.hang()
        return super().reset(**options)

    def step(self, action):
        self.steps += 1
        if (
            self.evaluates
            if self.where == "evaluation"
            else (self.where, self.steps) == ("step", 20)
        ):
            self.hang()
        return super().step(action)

    def close(self):
        if not self.closes and Path("hung").exists():
            time.sleep(15)


class Wears(Plain):
    """Its rewards fall with every step that it has ever taken."""

    made = 0

    def __init__(self):
        super().__init__()
        Wears.made, self.wear = Wears.made + 1, 0

    def step(self, action):
        obs, _, *rest = super().step(action)
        self.wear += 1
        return obs, 1 / self.wear, *rest


class Greedy(Plain):
    def __init__(self, size=2**60):
        super().__init__()
        self.table = np.ones(size, np.uint8)


class Samples(Plain):
    """Shows random samples of the space that `kind` names, with a random mask."""

    SPACES = {
        "box": Box(-1, 1, (3,), np.float64),
        "discrete": Discrete(6, start=-2),
        "tuple": Tuple([Discrete(3, start=1), Box(-1, 1, (2,))]),
        "unsorted dict": Dict([("z", Box(-1, 1, (2,))), ("a", Box(-9, 9, (2,)))]),
        "numbered dict": Dict({1: Box(-1, 1, (2,)), 0: Discrete(3)}),
        "image": Box(0, 255, (6, 9, 3), np.uint8),
        "float image": Box(-1, 3, (16, 17)),
        "image in a dict": Dict(x=Box(-1, 1, (2,)), image=Box(0, 7, (6, 9, 2), np.int8)),
    }

    def __init__(self, kind):
        self.observation_space, self.action_space = self.SPACES[kind], Discrete(5, start=3)

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def info(self):
        return {"action_mask": self.np_random.permutation(np.int8([1, 1, 1, 0, 0]))}

    def reset(self, **options):
        return super().reset(**options)[0], self.info()

    def step(self, action):
        return *super().step(action)[:4], self.info()


for env in (FourValues, NoSeed, OnlyObs):  # so that gym.make's wrappers meet them first
    gym.register(f"Registered{env.__name__}-v0", env, max_episode_steps=9)
