"""Gymnasium-Robotics' goal interface: where an observation has its goals, and their rewards.

The functions that take an `env` run through `Envs.call`, in whichever process holds it.
"""

import base64
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from ..envs import Envs, Step
from ..errors import UserError, first_line
from ..randomness import own_randomness

_GOAL_KEYS = ("achieved_goal", "desired_goal")
_TRIAL_STEPS = 10  # in each env, before the run starts
_AUDIT_FIRST, _AUDIT_EVERY = 8, 100  # which batches are also computed row by row
_NO_GOALS = (
    "this script needs a goal env, with compute_reward and a Dict observation that has "
    "achieved_goal and desired_goal: for others use ddpg"
)
_ADVICE = (
    "make compute_reward give each step's reward from the observed goals and the info. A wrapper "
    "that changes rewards or goals needs a compute_reward of its own"
)
Info = dict[str, Any]


class _Answer(NamedTuple):
    """What the env says of some pairs of goals."""

    rewards: np.ndarray
    ends: np.ndarray | None  # None without compute_terminated
    keys: set[str]  # the entries of the infos that it looked up
    fault: str = ""  # what it did in place of an answer, as in "compute_reward gives nan"


class Goals:
    """Rewards for new goals, from an env whose compute_reward is held against its real steps.

    Its infos match a replay of `length` rows, each with one step of every env. Making it takes a
    few steps, and refuses an env that can't be relabelled.
    """

    per_process = True  # under torchrun, each process saves its own

    def __init__(self, envs: Envs, length: int) -> None:
        if not hasattr(envs.backend, "call"):
            raise UserError(_NO_GOALS)
        self.envs, self._infos = envs, _Infos(length, envs.num_envs)
        # The learner widens this to its non-terminal rewards. It restarts if goals prove terminal.
        self.recurring_range = torch.zeros(2)
        self.bonus = torch.zeros(())  # the most that reaching the goal would add to a real reward
        self._seen: set[str] = set()  # what real steps have shown of how episodes end
        self._batches, self._trusts_batches = 0, True
        random, spec = np.random.default_rng(0), envs.spec
        with own_randomness(envs.device, 0):  # an env may use the global generators
            obs = envs.reset(seed=0)
            self.achieved, self.desired = envs.call(_find_goals)  # slices of an observation
            for _ in range(_TRIAL_STEPS):
                shape = envs.num_envs, spec.num_actions
                actions = torch.tensor(random.uniform(spec.action_low, spec.action_high, shape))
                step = envs.step(actions.float().reshape(-1, *spec.action_shape))
                self._watch(obs, step)
                obs = step.obs

    def add(self, row: int, obs: Tensor, step: Step) -> None:
        """Check a real step of every env, and keep their infos in the replay's `row`."""
        self._watch(obs, step)
        self._infos.put(row, step.info)

    def judge(self, achieved: Tensor, desired: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
        """For replayed steps with new goals: the reward, the terminal, and whether they are known.

        `slots` is [2, batch]: each step's row and env. Nothing is known for a step that was stored
        without the info that the env reads.
        """
        known, infos = self._infos.get(*slots.numpy())
        rewards, ends = np.zeros(len(known), np.float32), np.zeros(len(known), bool)
        if infos:
            keys, reached = len(self._infos.keys), achieved.numpy()[known]
            answer = self._ask_batch(reached, desired.numpy()[known], infos)
            best = self._ask_batch(reached, reached, infos) if self._ends_at_goal else answer
            if len(self._infos.keys) > keys:  # it has looked up an entry that wasn't stored
                known[:] = False
            elif fault := answer.fault or best.fault:
                raise UserError(f"the env's {fault} for a relabelled goal: {_ADVICE}")
            else:
                rewards[known] = answer.rewards
                if answer.ends is not None:
                    ends[known] = answer.ends
                if self._ends_at_goal:
                    ends[known] |= _same(answer.rewards, best.rewards)
        return torch.from_numpy(rewards), torch.from_numpy(ends), torch.from_numpy(known)

    def state_dict(self) -> dict[str, Any]:
        return self._infos.state_dict() | {
            "seen": dict.fromkeys(self._seen, True),
            "trusts_batches": self._trusts_batches,
            "recurring_range": self.recurring_range,
            "bonus": self.bonus,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._infos.load_state_dict(state)
        self._seen, self._trusts_batches = set(state["seen"]), state["trusts_batches"]
        self.recurring_range, self.bonus = state["recurring_range"], state["bonus"]

    def _ask(
        self, achieved: np.ndarray, desired: np.ndarray, infos: list[Info], *, batch: bool = False
    ) -> _Answer:
        answer: _Answer = self.envs.call(_compute, achieved, desired, infos, batch)
        self._infos.require(answer.keys)
        return answer

    def _ask_batch(self, achieved: np.ndarray, desired: np.ndarray, infos: list[Info]) -> _Answer:
        """In one call, until a batch's answer is seen to differ from that of its single rows."""
        answer = self._ask(achieved, desired, infos, batch=self._trusts_batches)
        self._batches += 1
        due = self._batches <= _AUDIT_FIRST or self._batches % _AUDIT_EVERY == 0
        if not (self._trusts_batches and due) or answer.fault:
            return answer
        single = self._ask(achieved, desired, infos)
        same_ends = np.all(answer.ends == single.ends)
        self._trusts_batches = bool(same_ends and _same(answer.rewards, single.rewards).all())
        return single

    def _watch(self, obs: Tensor, step: Step) -> None:
        """Hold compute_reward against real steps, and see whether they end at their goals."""
        after, infos = step.next_obs.cpu().numpy(), [info or {} for info in step.info]
        achieved, desired = after[:, self.achieved], after[:, self.desired]
        answer = self._ask(achieved, desired, infos)
        best = self._ask(achieved, achieved, infos)  # had the goal been reached
        if self._infos.keys:  # from now on, as a replayed step will have them
            infos = [_unpack(_pack(info, self._infos.keys)) for info in infos]
            answer = self._ask(achieved, desired, infos)
        for env in np.flatnonzero(~_same(answer.rewards, step.reward)):
            # An env may show its next goal in the step that reaches the last one.
            goals = desired[env], obs[env, self.desired].cpu().numpy()
            reward = step.reward[env]
            if not any(self._could_give(reward, achieved[env], x, infos[env]) for x in goals):
                found = (
                    answer.fault or f"compute_reward gives {answer.rewards[env] + 0:g}"
                )  # not -0
                raise UserError(
                    f"the env's {found} for a step whose reward was {reward:g}: {_ADVICE}"
                )
        if fault := answer.fault or best.fault:
            where = "a real step" if answer.fault else "a goal that is reached"
            raise UserError(f"the env's {fault} for {where}: {_ADVICE}")
        self.bonus.clamp_(min=float((best.rewards - answer.rewards).max()))
        self._note_ends(step, answer, best)

    def _could_give(
        self, reward: float, achieved: np.ndarray, desired: np.ndarray, info: Info
    ) -> bool:
        """Whether goals that round to these in float32 can have this reward, as at a threshold."""
        size = len(achieved)
        error = 4 * size * np.finfo(np.float32).eps * np.abs([achieved, desired]).max()
        nearby = achieved + error * np.vstack([np.zeros(size), np.eye(size), -np.eye(size)])
        goals = np.tile(desired, (len(nearby), 1))
        rewards = self._ask(nearby, goals, [info] * len(nearby)).rewards
        return bool(_same(np.clip(reward, rewards.min(), rewards.max()), reward))

    def _note_ends(self, step: Step, answer: _Answer, best: _Answer) -> None:
        """A step has reached its goal if its reward is the one for achieving the goal exactly."""
        reached, before = _same(step.reward, best.rewards), self._ends_at_goal
        declared = np.zeros_like(reached) if answer.ends is None else answer.ends
        signs = {
            "ended at goal": reached & step.terminal & ~declared,
            "went on from goal": reached & ~step.terminal,
            "goal is positive": (best.rewards > 0) & (answer.ends is None),
            "went on from positive": (step.reward > 0) & ~step.terminal,
        }
        self._seen |= {sign for sign, steps in signs.items() if steps.any()}
        if self._ends_at_goal and not before:
            self.recurring_range.zero_()

    @property
    def _ends_at_goal(self) -> bool:
        """Whether reaching a goal ends the episode, though no compute_terminated says so.

        Until a real step shows otherwise, a positive reward for the goal is taken to come once.
        """
        seen = self._seen
        presumed = "goal is positive" in seen and "went on from positive" not in seen
        return "went on from goal" not in seen and ("ended at goal" in seen or presumed)


def _same(first: Any, second: Any) -> Any:
    """Whether rewards are equal but for rounding. A NaN equals nothing."""
    return abs(first - second) <= 1e-5 * abs(second)


# ---- The infos ----


class _Infos:
    """Of each step's info, the entries that the env reads, as JSON. Most envs read none."""

    def __init__(self, length: int, num_envs: int) -> None:
        self.keys: set[str] = set()
        self._texts = np.zeros((length, num_envs), "S1")  # empty where a step has no info
        self._rows = 0  # how many are in use

    def require(self, keys: set[str]) -> None:
        """Store these entries from now on. Infos that were stored without them are dropped."""
        if not keys <= self.keys:
            self.keys |= keys
            self._texts[: self._rows] = b""

    def put(self, row: int, infos: Sequence[Info | None]) -> None:
        if self.keys:
            self._store(row, np.array([[_pack(info or {}, self.keys) for info in infos]]))

    def get(self, rows: np.ndarray, envs: np.ndarray) -> tuple[np.ndarray, list[Info]]:
        """Which of these steps have their info, and the infos of those."""
        if not self.keys:
            return np.ones(len(rows), bool), [{}] * len(rows)
        texts = self._texts[rows, envs]
        known = texts != b""
        return known, _unpack(b"[%b]" % b",".join(texts[known].tolist()))

    def state_dict(self) -> dict[str, Any]:
        letters = self._texts[: self._rows, :, None].copy().view(np.uint8)  # [rows, envs, width]
        return {"keys": dict.fromkeys(self.keys, True), "infos": torch.from_numpy(letters)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.keys, letters = set(state["keys"]), state["infos"].numpy()
        self._store(0, letters.view(f"S{letters.shape[2]}")[:, :, 0])

    def _store(self, row: int, texts: np.ndarray) -> None:
        if texts.itemsize > self._texts.itemsize:
            wider = np.zeros(self._texts.shape, texts.dtype)  # takes memory only as it fills
            wider[: self._rows] = self._texts[: self._rows]
            self._texts = wider
        self._texts[row : row + len(texts)] = texts
        self._rows = max(self._rows, row + len(texts))


def _pack(info: Info, keys: set[str]) -> bytes:
    entries = {key: value for key, value in info.items() if key in keys}
    try:
        return json.dumps(entries, separators=(",", ":"), default=_pack_array).encode()
    except (TypeError, ValueError) as error:
        raise UserError(
            f"the env reads info entries {list(entries)}, which can't be stored "
            f"({first_line(error)}): use numbers, strings, arrays, and lists or dicts of them"
        ) from error


def _pack_array(value: Any) -> Info:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.hasobject:
        raise TypeError(f"one has type {type(value).__name__}")
    return {"__array__": [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]}


def _unpack(text: bytes) -> Any:
    return json.loads(text, object_hook=_unpack_array)


def _unpack_array(entries: Info) -> Any:
    if "__array__" not in entries:
        return entries
    dtype, shape, data = entries["__array__"]
    return np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()[()]


class _WatchedInfo(dict[str, Any]):
    """An info that adds to `seen` each key that is looked up, and all if it is walked through."""

    def __init__(self, info: Info, seen: set[str]) -> None:
        super().__init__(info)
        self._seen = seen

    def __getitem__(self, key: str) -> Any:
        self._seen.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self._seen.add(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._seen.add(key)
        return super().get(key, default)

    def __iter__(self) -> Iterator[str]:
        self._seen.update(super().keys())
        return super().__iter__()

    def values(self) -> Any:
        return {key: self[key] for key in self}.values()

    def items(self) -> Any:
        return {key: self[key] for key in self}.items()


# ---- Beside the env ----


def _find_goals(env: Any) -> tuple[slice, ...]:
    """The achieved and the desired goal's places in a flat observation."""
    space = env.observation_space
    has_goals = isinstance(space, gym.spaces.Dict) and space.keys() >= set(_GOAL_KEYS)
    if not (has_goals and env.has_wrapper_attr("compute_reward")):
        raise UserError(_NO_GOALS)
    for key in _GOAL_KEYS:
        if not isinstance(space[key], gym.spaces.Box | gym.spaces.MultiBinary):
            raise UserError(
                f"this env's goals are {type(space[key]).__name__}s, and must be Boxes: flatten "
                "them in a wrapper that has a compute_reward for flat goals, or use ddpg"
            )
    if len({space[key].shape for key in _GOAL_KEYS}) > 1:
        raise UserError("achieved_goal and desired_goal differ in shape: make them agree")
    places, start = {}, 0
    for key, entry in space.items():
        places[key] = slice(start, start := start + gym.spaces.flatdim(entry))
    return tuple(places[key] for key in _GOAL_KEYS)


class _NoAnswer(Exception):
    pass


def _compute(
    env: Any, achieved: np.ndarray, desired: np.ndarray, infos: list[Info], batch: bool
) -> _Answer:
    """compute_reward and compute_terminated for each row's pair of flat goals."""
    keys: set[str] = set()
    blank = _WatchedInfo({}, keys)
    watched = np.array([_WatchedInfo(info, keys) if info else blank for info in infos], object)
    achieved = _unflatten(env.observation_space["achieved_goal"], achieved)
    desired = _unflatten(env.observation_space["desired_goal"], desired)
    rewards, ends, name = np.full(len(infos), np.nan), None, "compute_reward"
    try:
        rewards = _for_rows(env.get_wrapper_attr(name), achieved, desired, watched, batch)
        if env.has_wrapper_attr(name := "compute_terminated"):
            with suppress(NotImplementedError):
                ends = _for_rows(env.get_wrapper_attr(name), achieved, desired, watched, batch) != 0
    except _NoAnswer as error:
        return _Answer(rewards, None, keys, f"{name} gives {error}")
    except Exception as error:
        fault = f"{name} raises {type(error).__name__} ({first_line(error)})"
        return _Answer(rewards, None, keys, fault)
    return _Answer(rewards, ends, keys)


def _unflatten(space: Any, goals: np.ndarray) -> np.ndarray:
    goals = goals if space.dtype.kind == "f" else goals.round()
    return goals.reshape(-1, *space.shape).astype(space.dtype)


def _for_rows(
    method: Callable[..., Any],
    achieved: np.ndarray,
    desired: np.ndarray,
    infos: np.ndarray,
    batch: bool,
) -> np.ndarray:
    """One finite number a row. The interface allows a method that takes only single rows."""
    if batch:
        with suppress(Exception):
            values = np.asarray(method(achieved.copy(), desired.copy(), infos), float)
            if values.shape == infos.shape and np.isfinite(values).all():
                return values
    rows = zip(achieved.copy(), desired.copy(), infos, strict=True)
    try:
        values = np.array([method(*row) for row in rows], float)
    except Exception as error:
        try:  # it may take only batches
            parts = (part.copy()[:, None] for part in (achieved, desired, infos))
            values = np.array([method(*row) for row in zip(*parts, strict=True)], float)
        except Exception:
            raise error from None
    if values.size != len(infos):
        raise _NoAnswer(values[0].ravel()[:8].tolist())
    if not np.isfinite(values).all():
        raise _NoAnswer(values[~np.isfinite(values)][0])
    return values.ravel()
