"""Envs whose right answers are known. Their ids are `toy_envs:NAME-v0`."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple


def one_hot(index, size):
    return np.eye(size, dtype=np.float32)[index]


class Counter(gym.Env):
    """Shows 0, 1, 2, ... in one reused array, and pays 1 a step until `length`."""

    observation_space = Box(0, 1e6, (1,))

    def __init__(self, length=2, terminal=False, box=False, start=0, poison=None, at=0, note=""):
        self.length, self.terminal, self.poison, self.at = length, terminal, poison, at
        self.action_space = Discrete(3, start=start)
        if box:
            self.action_space = Box(np.float32([0, -1]), np.float32([10, 3]))
        self.obs, self.actions = np.zeros(1, np.float32), []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[0] = 0
        return self.obs, {}

    def step(self, action):
        assert self.action_space.contains(action), f"the env was given {action}"
        self.actions.append(action)
        self.obs[0] += 1
        over, count = bool(self.obs[0] == self.length), int(self.obs[0])
        poison = self.poison if len(self.actions) > self.at else None
        obs = self.obs * np.nan if poison == "observation" else self.obs
        reward = np.inf if poison == "reward" else 1.0
        return obs, reward, over and self.terminal, over and not self.terminal, {"count": count}


class Chain(gym.Env):
    """Three states. Action 0 quits for QUIT[state]; action 1 moves on, and from the last pays 2."""

    QUIT = (1.0, 0.0, -1.0)
    observation_space, action_space = Box(0, 1, (3,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.integers(3))
        return one_hot(self.state, 3), {}

    def step(self, action):
        if action == 0 or self.state == 2:
            return one_hot(0, 3), 2.0 if action else self.QUIT[self.state], True, False, {}
        self.state += 1
        return one_hot(self.state, 3), 0.0, False, False, {}


class Bandit(gym.Env):
    """After `delay` empty steps, the arm pulled pays one of its listed rewards at random."""

    observation_space = Box(0, 1, (2,))

    def __init__(self, arms, delay=0):
        self.arms, self.delay, self.action_space = arms, delay, Discrete(len(arms))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.waiting = self.delay
        return one_hot(self.waiting, 2), {}

    def step(self, action):
        if self.waiting:
            self.waiting = 0
            return one_hot(0, 2), 0.0, False, False, {}
        rewards = self.arms[action]
        return one_hot(0, 2), rewards[self.np_random.integers(len(rewards))], True, False, {}


class Aim(gym.Env):
    """One step, which pays most for the action [7, 0]."""

    observation_space = Box(0, 1, (2,))
    action_space = Box(np.float32([0, -1]), np.float32([10, 3]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return one_hot(0, 2), {}

    def step(self, action):
        return one_hot(0, 2), -float(np.square((action - [7, 0]) / [5, 2]).sum()), True, False, {}


class Corner(Aim):
    """One step, whose best action lies near a corner of its bounds, and pays 1."""

    action_space = Box(np.float32([10, -8]), np.float32([12, 0]))

    def step(self, action):
        reward = 1 - (action[0] - 10.5) ** 2 - ((action[1] + 2) / 4) ** 2
        return one_hot(0, 2), float(reward), True, False, {}


class Random(gym.Env):
    """Five-step episodes of random observations from the space that `kind` names."""

    def __init__(self, kind="tuple", shape=(), actions="discrete"):
        self.observation_space = {
            "image": lambda: Box(0, 255, tuple(shape), np.uint8),
            "float image": lambda: Box(0, 1, tuple(shape)),
            "discrete": lambda: Discrete(4, start=2),
            "tuple": lambda: Tuple([Discrete(3), Box(-1, 1, (2,))]),
            "dict": lambda: Dict(a=Discrete(2), b=Box(-1, 1, (2, 2), np.float64)),
        }[kind]()
        self.action_space = {
            "discrete": Discrete(2),
            "box": Box(-1, 1, (2, 1)),
            "unbounded": Box(-np.inf, np.inf, (2,)),
            "binary": MultiBinary(2),
            "tuple": Tuple([Discrete(2), Box(-1, 1, (1,))]),
        }[actions]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), self.np_random.random(), self.steps == 5, False, {}


class Reach(gym.Env):
    """A point has 12 steps to come near a goal. It is paid `prize` there, and `miss` elsewhere."""

    def __init__(self, size=2, miss=-1.0, prize=0.0, ends=False):
        self.size, self.miss, self.prize, self.ends = size, miss, prize, ends
        self.action_space = place = Box(-1, 1, (size,))
        # Not in the usual, sorted order.
        self.observation_space = Dict([("desired_goal", place), ("achieved_goal", place)])

    def is_near(self, achieved, desired):
        return np.linalg.norm(achieved - desired, axis=-1) < 0.2

    def compute_reward(self, achieved, desired, info):
        return np.where(self.is_near(achieved, desired), self.prize, self.miss)

    def compute_terminated(self, achieved, desired, info):
        return self.ends and bool(self.is_near(achieved, desired))  # one pair at a time

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-0.8, 0.8, (2, self.size))
        self.steps = 0
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place, self.steps = (self.place + 0.25 * action).clip(-1, 1), self.steps + 1
        goals, obs = (
            (self.place, self.goal),
            {"achieved_goal": self.place, "desired_goal": self.goal},
        )
        reward, end = self.compute_reward(*goals, {}), self.compute_terminated(*goals, {})
        return obs, float(reward), end, self.steps == 12, {"is_success": self.is_near(*goals)}


class Measured(gym.Env):
    """A random walk in given units, which keeps every action. Its last feature starts late.

    Nothing is rewarded in its first `quiet` steps, and one reward in two is 0 after them.
    """

    actions = []

    def __init__(self, reward=1.0, features=(1.0, 1.0, 1.0), box=False, pixels=False, quiet=0):
        self.reward, self.features, self.quiet, self.steps = reward, features, quiet, 0
        self.observation_space = (
            Box(0, 255, (1, 8, 8), np.uint8) if pixels else Box(-1e9, 1e9, (3,))
        )
        self.action_space = Box(-1, 1, (2,)) if box else Discrete(3)

    def look(self):
        if self.observation_space.dtype == np.uint8:
            return self.np_random.integers(256, size=(1, 8, 8), dtype=np.uint8)
        return np.float32((self.place + [0, 5, 0]) * [1, 1, self.steps > 20] * self.features)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.normal(size=3)
        return self.look(), {}

    def step(self, action):
        self.actions.append(np.ravel(action).tolist())
        self.place, self.steps = self.place + self.np_random.normal(size=3), self.steps + 1
        counts, ends, times_out = self.np_random.random(3) < [0.5, 0.1, 0.1]
        reward = (1 + self.place[0] * np.sum(action)) * counts * (self.steps > self.quiet)
        return self.look(), reward * self.reward, bool(ends), bool(times_out), {}


class Raised(Measured):
    """The same walk in episodes of 6 steps, with a constant in each reward."""

    def __init__(self, constant, terminates=False, box=False):
        super().__init__(box=box)
        self.constant, self.terminates = constant, terminates

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return super().reset(seed=seed)

    def step(self, action):
        obs, self.age = super().step(action)[0], self.age + 1
        reward = round(4 * self.place[0] + np.sum(action)) / 4 + self.constant
        return obs, reward, self.age == 6 and self.terminates, self.age == 6, {}


class Cue(gym.Env):
    """One step. The action that the observation shows earns `gain` on top of `base`."""

    observation_space = action_space = Discrete(4)

    def __init__(self, base, gain):
        self.base, self.gain = base, gain

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(4))
        return self.cue, {}

    def step(self, action):
        return self.cue, self.base + self.gain * (action == self.cue), True, False, {}


class WithGoals(gym.ObservationWrapper):
    """Any env as a goal env, whose goals never change, and whose info has its reward."""

    def __init__(self, env):
        super().__init__(env)
        goal = Box(0, 1, (1,))
        self.observation_space = Dict(
            achieved_goal=goal, desired_goal=goal, seen=env.observation_space
        )

    def observation(self, obs):
        return {"achieved_goal": np.zeros(1), "desired_goal": np.zeros(1), "seen": obs}

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward, terminated, truncated, {**(info or {}), "reward": reward}

    def compute_reward(self, achieved, desired, info):
        return info["reward"] if isinstance(info, dict) else [each["reward"] for each in info]


class Recall(gym.Env):
    """Shows a cue, and then nothing for two steps. The last action earns 1 if it names the cue."""

    observation_space, action_space = Box(0, 1, (3,)), Discrete(3)
    metadata, render_mode = {"render_modes": ["rgb_array"]}, "rgb_array"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = self.np_random.integers(3), 0
        return one_hot(self.cue, 3), {}

    def step(self, action):
        self.steps += 1
        over = self.steps == 3
        return np.zeros(3, np.float32), float(over and action == self.cue), over, False, {}

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


for env in (Recall, Counter, Chain, Bandit, Aim, Corner, Random, Reach, Measured, Raised, Cue):
    gym.register(f"{env.__name__}-v0", env)


class ClassIds(gym.Env):
    """One step. A square in the image holds a class id, and the action with that number earns 1."""

    observation_space, action_space = Box(0, 255, (84, 84), np.uint8), Discrete(4)

    @staticmethod
    def image(label):
        return np.pad(np.full((44, 44), label, np.uint8), 20)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.label = self.np_random.integers(4)
        return self.image(self.label), {}

    def step(self, action):
        return self.image(self.label), float(action == self.label), True, False, {}


gym.register("ClassIds-v0", ClassIds)


class Throttle(gym.Env):
    """Action 1 speeds up, as a bar shows, and any other stops dead. Only top speed earns rewards.

    Random play takes about a million steps to get there. The first `quiet` steps earn nothing.
    """

    observation_space, action_space = Box(0, 255, (8, 8), np.uint8), Discrete(4)

    def __init__(self, quiet=0):
        self.quiet = quiet

    def image(self):
        image = self.np_random.integers(64, size=(8, 8), dtype=np.uint8)
        image[:, : self.speed] = 255
        return image

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.speed = 0
        return self.image(), {}

    def step(self, action):
        self.speed, self.quiet = min(self.speed + 1, 10) * (action == 1), self.quiet - 1
        return self.image(), float(self.speed == 10 and self.quiet < 0), False, False, {}


gym.register("Throttle-v0", Throttle, max_episode_steps=40)
