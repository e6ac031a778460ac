"""A replay buffer with n-step returns and priorities."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .envs import Envs, Spec, Step

Frames = tuple[Any, ...]  # an observation, as its frames' places: each frame is stored once


class Transition(NamedTuple):
    obs: Frames
    action: Any
    reward: float  # the discounted sum of k <= n rewards
    discount: float  # γ^k, or 0 after a terminal step
    next_obs: Frames  # k steps later
    extras: dict[str, Any]


class Batch(NamedTuple):
    obs: Tensor
    actions: Tensor
    rewards: Tensor
    discounts: Tensor  # the learning target is rewards + discounts * value(next_obs)
    next_obs: Tensor
    weights: Tensor  # importance weights; the batch's largest is 1
    indices: Tensor  # for `update_priorities`
    extras: dict[str, Tensor] = {}  # what else `add` was given with `obs`


class SumTree:
    """Node i holds the sum of nodes 2i and 2i + 1, so sampling a leaf takes log(size) steps."""

    def __init__(self, size: int) -> None:
        self.depth = (size - 1).bit_length()
        self.nodes = np.zeros(2 * 2**self.depth)
        self.leaves = self.nodes[2**self.depth :]

    def put(self, indices: np.ndarray, values: np.ndarray | float) -> None:
        self.leaves[indices] = 0
        np.maximum.at(self.leaves, indices, values)  # of two values for one leaf, the larger counts
        nodes = indices + 2**self.depth
        for _ in range(self.depth):
            nodes = nodes // 2
            self.nodes[nodes] = self.nodes[2 * nodes] + self.nodes[2 * nodes + 1]

    def sample(self, count: int) -> np.ndarray:
        """Leaves in proportion to their values: each step down picks a child by its share."""
        nodes = np.ones(count, int)
        for chances in torch.rand(self.depth, count, dtype=torch.float64).numpy():
            nodes = 2 * nodes + (chances >= self.nodes[2 * nodes] / self.nodes[nodes])
        return nodes - 2**self.depth


class Replay:
    """The latest n-step transitions, in host memory, sampled by priority (Schaul et al. 2016)."""

    def __init__(
        self,
        spec: Spec,
        *,
        capacity: int,
        num_envs: int,
        gamma: float,
        n_step: int = 1,
        alpha: float = 0.0,  # transitions are sampled in proportion to priority ** alpha
        recency: int = 0,  # and, until this many are added, to 1 / (recency / 20 + their age)
        device: torch.device | str = "cpu",  # of the batches
        shrink: Any = lambda obs: obs,  # from a batch of observations to what is stored of them
        extras: Any = (),  # the names of a script's own fields
    ) -> None:
        self.stack, self.capacity, self.gamma, self.n_step = spec.stack, capacity, gamma, n_step
        self.alpha, self.device, self.shrink, self.extras = alpha, device, shrink, extras
        self.transitions: dict[int, Transition] = {}  # by their places in a ring
        self.added, self.tree, self.max_priority = 0, SumTree(capacity), 1.0
        self.recent: list[list[Transition]] = [[] for _ in range(num_envs)]  # under n single steps
        self.current: list[Frames] = [()] * num_envs  # each env's observation, within an episode
        self.block, self.kept, self.ready, self.recency = np.empty(0), 0, False, recency

    @classmethod
    def from_flags(cls, envs: Envs, args: Any, offset: Any = 0, **options: Any) -> Replay:
        settings = {"capacity": args.buffer_size, "gamma": args.gamma, "n_step": args.n_step}
        settings |= {"alpha": args.per_alpha if args.per else 0.0, "device": envs.device}
        return cls(envs.spec, num_envs=envs.num_envs, **settings | options)

    def add(self, obs: Tensor, actions: Tensor, step: Step, **extras: Any) -> None:
        """Take one step of each env. A new transition has the highest priority so far."""
        first, after = self.added, self.shrink(step.next_obs).numpy(force=True)
        for env, (recent, action) in enumerate(zip(self.recent, actions.tolist(), strict=True)):
            frames = self.current[env] or self.keep(self.shrink(obs).numpy(force=True)[env])
            next_frames = frames[1:] + self.keep(after[env], skip=self.stack - 1)
            self.current[env] = () if step.done[env] else next_frames
            reward, discount = float(step.reward[env]), 0.0 if step.terminal[env] else self.gamma
            own = {name: extras[name][env].tolist() for name in self.extras}
            recent.append(Transition(frames, action, reward, discount, next_frames, own))
            while len(recent) == self.n_step or (recent and (step.terminal[env] or step.done[env])):
                self.transitions[self.added % self.capacity] = self.joined(recent)
                self.added, self.ready = self.added + 1, True
                del recent[0]
        self.tree.put(np.arange(first, self.added) % self.capacity, self.max_priority**self.alpha)

    def keep(self, obs: np.ndarray, skip: int = 0) -> Frames:  # in blocks, or memory fragments
        frames = obs.reshape(self.stack, -1, *obs.shape[1:])[skip:]
        if self.kept + len(frames) > len(self.block):
            self.block, self.kept = np.empty((4096, *frames.shape[1:]), obs.dtype), 0
        first, self.kept = self.kept, self.kept + len(frames)
        self.block[first : self.kept] = frames
        return tuple((self.block, row) for row in range(first, self.kept))

    def joined(self, steps: list[Transition]) -> Transition:  # consecutive steps as one
        reward, discount = 0.0, 1.0  # the reward becomes r₀ + γ r₁ + γ² r₂ + ...
        for step in steps:
            reward, discount = reward + discount * step.reward, discount * step.discount
        return steps[0]._replace(reward=reward, discount=discount, next_obs=steps[-1].next_obs)

    def sample(self, batch_size: int, *, beta: float = 1.0) -> Batch:
        """Sample with replacement. `beta` is how fully the weights undo the priorities' bias."""
        indices = self.tree.sample(batch_size * (16 if self.added < self.recency else 1))
        if self.added < self.recency:  # of those many, keep the newer ones more often
            chances = 1 / (self.recency / 20 + (self.added - 1 - indices) % self.capacity)
            indices = indices[torch.tensor(chances).multinomial(batch_size, True).numpy()]
        rows = [self.transitions[index] for index in indices.tolist()]
        obs, actions, rewards, discounts, next_obs, extras = zip(*rows, strict=True)
        weights = ((self.tree.leaves[indices].min() / self.tree.leaves[indices]) ** beta).tolist()
        both = [np.concatenate([block[row] for block, row in frames]) for frames in obs + next_obs]
        stacks, next_stacks = np.split(np.array(both), 2)
        columns = stacks, actions, rewards, discounts, next_stacks, weights, indices
        own = {x: Tensor([row[x] for row in extras]).to(self.device) for x in self.extras}
        return Batch._make([*(torch.as_tensor(x, device=self.device) for x in columns), own])

    def update_priorities(self, indices: Tensor, priorities: Tensor) -> None:
        values = np.abs(priorities.tolist()) + 1e-6  # so that each keeps some chance
        self.max_priority = max(self.max_priority, values.max())
        self.tree.put(indices.numpy(force=True), values**self.alpha)
