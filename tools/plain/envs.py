"""Copies of a Gymnasium env, as tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from .flags import RunArgs, UserError, require


class Spec(NamedTuple):
    obs_shape: tuple[int, ...]  # (features,) as float32, or (frames, height, width) as uint8
    num_actions: int  # the choices of a Discrete space, or the numbers in a Box
    discrete: bool = True
    first_action: int = 0  # a Discrete space's start
    pixels: bool = False
    stack: int = 1  # frames in an observation, oldest first
    action_shape: tuple[int, ...] = ()
    action_low: tuple[float, ...] = ()  # a Box's flattened bounds
    action_high: tuple[float, ...] = ()
    branches: tuple[int, ...] = ()  # no env here has MultiDiscrete actions
    mask_size: int = 0  # no env here has an action mask
    images: tuple[Any, ...] = ()  # no env here has images in a Dict


class Step(NamedTuple):
    obs: Tensor  # what to act on next: after `done`, the new episode's first observation
    next_obs: Tensor  # what the action led to: after `done`, the old episode's last one
    reward: np.ndarray  # the learner's
    terminal: np.ndarray  # stop bootstrapping: never true for a time limit alone
    done: np.ndarray  # the episode is over, and the env has been reset
    episode_return: np.ndarray  # the raw score so far: where `done`, the whole episode's

    @property
    def resets(self) -> bool:
        return False  # no env here spends a step on a reset


def describe(observations: Any, actions: Any) -> Spec:
    one_hot = isinstance(observations, gym.spaces.Discrete) and observations.start == 0
    vector = isinstance(observations, gym.spaces.Box) and len(observations.shape) == 1
    require(one_hot or vector, "this file reads vectors and Discrete states: use plainrl fork")
    shape, kind = (int(gym.spaces.flatdim(observations)),), type(actions).__name__
    if kind == "Box" and actions.dtype.kind == "f":
        low, high = (tuple(bound.ravel().tolist()) for bound in (actions.low, actions.high))
        spec = Spec(shape, len(low), discrete=False, action_shape=actions.shape)
        return spec._replace(action_low=low, action_high=high)
    require(kind == "Discrete", f"this file can't take this env's {kind} actions")
    return Spec(shape, int(actions.n), first_action=int(actions.start))


def to_inputs(obs: Any, spec: Spec, device: str = "cpu") -> Tensor:
    """A batch of an env's observations as an agent takes them. A Discrete one becomes one-hot."""
    batch = np.array(obs, np.uint8 if spec.pixels else np.float32)
    inputs = batch if batch.ndim > 1 else np.float32(batch[:, None] == np.arange(*spec.obs_shape))
    return torch.as_tensor(inputs, device=device)


class Envs:  # copies of a Gymnasium env. Each one resets within the step that ends its episode
    def __init__(self, args: RunArgs, num_envs: int) -> None:
        require(args.terminal_on_life_loss is not True, "--terminal-on-life-loss is for Atari")
        try:
            envs = [gym.make(args.env_id, **args.env_kwargs or {}) for _ in range(num_envs)]
        except (gym.error.Error, ImportError, TypeError) as error:
            raise UserError(f"Gymnasium can't make {args.env_id}: {error}") from error
        # Observations are copied, or a reset could overwrite an episode's last one.
        makers = [lambda: gym.wrappers.TransformObservation(envs.pop(), np.copy, None)] * num_envs
        self.vector: Any = gym.vector.SyncVectorEnv(makers, autoreset_mode="SameStep")
        self.spec = describe(self.vector.single_observation_space, self.vector.single_action_space)
        self.max_steps = getattr(self.vector.envs[0].spec, "max_episode_steps", 0) or 10_000
        self.num_envs, self.device = num_envs, args.device

    def reset(self, seed: tuple[int, ...]) -> Tensor:  # two seeds share no env's random stream
        seeds = np.random.default_rng(seed).integers(2**31, size=self.num_envs)
        obs, self.infos = self.vector.reset(seed=seeds if self.spec.pixels else seeds.tolist())
        self.returns = np.zeros(self.num_envs)
        return to_inputs(obs, self.spec, self.device)

    def step(self, actions: Tensor) -> Step:
        obs, reward, terminal, truncated, self.infos = self.vector.step(actions.numpy(force=True))
        done, returns = terminal | truncated, self.returns + reward
        final = [self.infos["final_obs"][i] if ended else obs[i] for i, ended in enumerate(done)]
        obs, next_obs = (to_inputs(x, self.spec, self.device) for x in (obs, final))
        self.returns = returns * ~done
        return Step(obs, next_obs, reward.astype(np.float32), terminal, done, returns)

    def without_resets(self, batch: Any) -> Any:
        return batch  # no env here spends a step on one

    def send(self, actions: Tensor) -> None:
        self.actions = actions

    def recv(self) -> Step:
        return self.step(self.actions)
