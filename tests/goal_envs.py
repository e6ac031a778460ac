"""Goal envs that differ in how they reward, end and read their infos."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict


class Plane(gym.Env):
    """A point moves up to 0.1 a step for 30 steps. The reward is 0 near the goal, and else -1."""

    place = action_space = Box(-1, 1, (2,))
    observation_space = Dict(achieved_goal=place, desired_goal=place, observation=place)
    stops_at_goal = False

    def is_near(self, achieved, desired):
        return np.linalg.norm(achieved - desired, axis=-1) < 0.1

    def compute_reward(self, achieved, desired, info):
        return self.is_near(achieved, desired) - 1.0

    def observe(self):
        return {"achieved_goal": self.point, "desired_goal": self.goal, "observation": self.point}

    def move(self, action):
        """Returns the step's info."""
        self.point = (self.point + 0.1 * action).clip(-1, 1)
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.point, self.goal), self.steps = self.np_random.uniform(-0.9, 0.9, (2, 2)), 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        info = self.move(action)
        info["is_success"] = success = bool(self.is_near(self.point, self.goal))
        reward = float(self.compute_reward(self.point, self.goal, info))
        return self.observe(), reward, success and self.stops_at_goal, self.steps == 30, info


class Stay(Plane):
    """The reward is 1 for each step near the goal."""

    def compute_reward(self, achieved, desired, info):
        return self.is_near(achieved, desired) * 1.0


class Glow(Plane):
    """A dense, positive reward, which no real step gets in full."""

    def compute_reward(self, achieved, desired, info):
        return np.exp(-np.linalg.norm(achieved - desired, axis=-1))


class Finish(Stay):
    """The reward of 1 comes once, as the episode ends there."""

    stops_at_goal = True


class DeclaredFinish(Finish):
    def compute_terminated(self, achieved, desired, info):
        return self.is_near(achieved, desired)


class UndeclaredFinish(Finish):
    """As if a wrapper ended the episodes, without the env's knowledge."""

    def compute_terminated(self, achieved, desired, info):
        return False


class Hurry(Plane):
    stops_at_goal = True


class Turbo(Plane):
    """A third action triples the speed. That saves 2 at most, and its fuel costs 4."""

    action_space = Box(-1, 1, (3,))

    def move(self, action):
        super().move(action[:2] * (3 if action[2] > 0 else 1))
        return {"fuel": 4.0 * bool(action[2] > 0), "picture": np.zeros((64, 64))}

    def fuel(self, info):
        return info.get("fuel", 0.0)

    def compute_reward(self, achieved, desired, info):
        fuel = self.fuel(info) if isinstance(info, dict) else [*map(self.fuel, info)]
        return super().compute_reward(achieved, desired, info) - fuel


class StrictTurbo(Turbo):
    def fuel(self, info):
        return info["fuel"]


class BatchBlindTurbo(Turbo):
    """Forgets the fuel when it is given a batch."""

    def compute_reward(self, achieved, desired, info):
        return super().compute_reward(achieved, desired, info if isinstance(info, dict) else {})


class RichTurbo(Turbo):
    """The same cost, from an info with nested entries of several types."""

    def move(self, action):
        on = super().move(action)["fuel"] > 0
        engine = {"tanks": np.float32([[1, 3]]), "off": np.bool_(not on), "fault": None}
        return {"engine": engine} | ({"mode": "turbo"} if on else {})

    def fuel(self, info):
        engine = info["engine"]
        assert engine["fault"] is None and ("mode" in info) == ~engine["off"]
        return engine["tanks"][0].sum() * (info.get("mode") == "turbo")


class Toll(Turbo):
    """Reads its info only at a distance from the goal that just a relabelled step has."""

    def reset(self, **kwargs):
        super().reset(**kwargs)
        self.goal = np.array([9.0, 9.0])
        return self.observe(), {}

    def compute_reward(self, achieved, desired, info):
        return -info["fuel"] if 0 < np.linalg.norm(achieved - desired).item() < 5 else 0.0


class Unsavable(Turbo):
    def move(self, action):
        return {"engine": object()}

    def fuel(self, info):
        return float(info["engine"] is None)


class Forgetful(StrictTurbo):
    """Keeps the info that it rewards by to itself."""

    def step(self, action):
        return *super().step(action)[:4], {}


class AnyHeight(Plane):
    """Only x counts. Given a batch, it ignores the second row instead of the second column."""

    def is_near(self, achieved, desired):
        gap = achieved - desired
        gap[1] = 0
        return np.linalg.norm(gap, axis=-1) < 0.1


class BatchesOnly(Plane):
    def compute_reward(self, achieved, desired, info):
        return (np.linalg.norm(achieved - desired, axis=1) < 0.1) - 1.0

    def step(self, action):
        self.move(action)
        return self.observe(), self.is_near(self.point, self.goal) - 1.0, False, True, {}


class Bearing(Plane):
    """The cosine of the direction to the goal, which is 0 / 0 at the goal itself."""

    def compute_reward(self, achieved, desired, info):
        with np.errstate(invalid="ignore"):
            return (desired - achieved)[..., 0] / np.linalg.norm(desired - achieved, axis=-1)


class Brink(Plane):
    """Every step ends nearer to the threshold than float32 can tell."""

    def move(self, action):
        angle, error = self.np_random.uniform(0, 7), self.np_random.normal(0, 1e-10)
        self.point = self.goal + (0.1 + error) * np.array([np.cos(angle), np.sin(angle)])
        return {}


class Relay(Brink):
    """Shows a new goal in the observation of the step that was rewarded for the old one."""

    def step(self, action):
        outcome = super().step(action)
        self.goal = -self.goal
        return self.observe(), *outcome[1:]


class NamedParts(Plane):
    parts = Dict(x=Box(-1, 1, (1,)), y=Box(-1, 1, (1,)))
    observation_space = Dict(achieved_goal=parts, desired_goal=parts)

    def observe(self):
        goals = {"achieved_goal": self.point, "desired_goal": self.goal}
        return {key: {"x": goal[:1], "y": goal[1:]} for key, goal in goals.items()}


class Shrunk(gym.ObservationWrapper):
    def observation(self, obs):
        return {key: value / 50 for key, value in obs.items()}


class Doubled(gym.RewardWrapper):
    """Doubles the rewards after the first `after` steps."""

    def __init__(self, env, after=0):
        super().__init__(env)
        self.left = after

    def reward(self, reward):
        self.left -= 1
        return reward * (2 if self.left < 0 else 1)
