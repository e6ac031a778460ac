"""PettingZoo envs whose right answers are known."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from pettingzoo import ParallelEnv


class Uneven(ParallelEnv):
    """Agent a earns 1 a step and leaves after its second. Agent b earns 10, until a time limit."""

    possible_agents, metadata = ["a", "b"], {}

    def observation_space(self, agent):
        return Box(0, 9, (1,)) if agent == "a" else Dict(steps=Box(0, 9, (1,)), side=Discrete(2))

    def action_space(self, agent):
        return Box(0, 1, (1,)) if agent == "a" else Box(-3, 5, (2, 1))

    def seen(self):
        steps = np.float32([self.steps])
        return {x: steps if x == "a" else {"steps": steps, "side": 1} for x in self.agents}

    def reset(self, seed=None, options=None):
        self.agents, self.steps = ["a", "b"], 0
        return self.seen(), {}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(self.action_space(x).contains(action) for x, action in actions.items())
        self.steps += 1
        obs, rewards = self.seen(), {x: 1 if x == "a" else 10 for x in self.agents}
        ends = {x: x == "a" and self.steps == 2 for x in self.agents}
        cuts = dict.fromkeys(self.agents, self.steps == 4)
        self.agents = [x for x in self.agents if not (ends[x] or cuts[x])]
        return obs, rewards, ends, cuts, {}


class Rivals(ParallelEnv):
    """One step. Each agent sees a cue: a is paid to play its own, and b to play minus its own."""

    possible_agents, metadata = ["a", "b"], {}

    def __init__(self, constant=0):
        self.constant = constant

    def observation_space(self, agent):
        return Box(-1, 1, (1,))

    action_space = observation_space

    def reset(self, seed=None, options=None):
        cues = np.random.default_rng(seed).uniform(-0.8, 0.8, (2, 1))
        self.agents, self.cues = ["a", "b"], dict(zip("ab", cues, strict=True))
        return self.cues, {}

    def step(self, actions):
        miss_a, miss_b = abs(actions["a"] - self.cues["a"]), abs(actions["b"] + self.cues["b"])
        self.agents = []  # each gains twice what the other loses, so the mean would mislead both
        rewards = {"a": 2 * miss_b - miss_a, "b": 2 * miss_a - miss_b}
        rewards = {agent: reward + self.constant for agent, reward in rewards.items()}
        return self.cues, rewards, {"a": True, "b": True}, {}, {}


class Comeback(ParallelEnv):
    """Twelve steps. Agent a is out for the third and fourth, and b for the sixth and seventh."""

    possible_agents, metadata, out = ["a", "b"], {}, {"a": (2, 3), "b": (5, 6)}

    def observation_space(self, agent):
        return Box(0, 1, (1,))

    action_space = observation_space

    def reward(self, agent):
        return 1.0

    def info(self, agent):
        return {}

    def reset(self, seed=None, options=None):
        self.agents, self.steps = ["a", "b"], 0
        return dict.fromkeys(self.agents, np.ones(1)), {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.steps += 1
        staying = [x for x in self.possible_agents if self.steps not in self.out[x]]
        named = sorted({*actions, *staying})
        self.agents = staying if self.steps < 12 else []
        return (
            dict.fromkeys(named, np.ones(1)),
            {x: self.reward(x) for x in actions},
            {x: x not in staying for x in named},
            dict.fromkeys(named, self.steps == 12),
            {x: self.info(x) for x in named},
        )


class Unfair(Comeback):
    """Agent a gains 2 a step for 12 steps. Agent b loses 8 a step, and leaves after 3."""

    out = {"a": (), "b": range(3, 13)}

    def reward(self, agent):
        return 2.0 if agent == "a" else -8.0

    def info(self, agent):
        return {"is_success": agent == "a", "age": self.steps, "rewards": 7, "role": "player"}


class Keys(Rivals):
    """Each earns 1 for naming its cue's sign: a as 5 or 6, and b as [0, 2] or [1, 0]."""

    def action_space(self, agent):
        return Discrete(2, start=5) if agent == "a" else MultiDiscrete([2, 3])

    def step(self, actions):
        assert all(self.action_space(x).contains(action) for x, action in actions.items())
        right = 5 + (self.cues["a"][0] > 0), [1, 0] if self.cues["b"][0] > 0 else [0, 2]
        self.agents = []
        rewards = {"a": float(actions["a"] == right[0]), "b": np.mean(actions["b"] == right[1])}
        return self.cues, rewards, {"a": True, "b": True}, {}, {}


class Mixed(Rivals):
    def action_space(self, agent):
        return Discrete(2) if agent == "a" else Box(-1, 1, (1,))
