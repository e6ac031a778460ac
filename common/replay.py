"""The replay buffer: on the device, each frame stored once, with n-step returns and priorities.

Each env has a ring of slots, interleaved: the slot after `s` is `s + num_envs`. A slot holds an
observation's newest frame and the step taken from it. An episode's final observation has a slot
too, with no step. A slot's probability mass is its priority to the power α. It is zero until
the n steps after it are stored, and again once its stack's oldest frame is overwritten.
"""

import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .device import memory_bytes, to_device
from .envs import Envs, Step
from .errors import UserError
from .spaces import Spec, channels_last

_BLOCK = 128  # slots per block: a sample picks a block by its total mass, then a slot within it
_CHUNK_BYTES = 1 << 22  # a checkpoint compresses this much at a time


class Batch(NamedTuple):
    """The learning target is `rewards + discounts * value(next_obs)`."""

    obs: Tensor
    actions: Tensor  # [batch] indices from 0, or [batch, actions] floats
    rewards: Tensor  # [batch] the discounted sum of k <= n rewards
    discounts: Tensor  # [batch] γ^k, or 0 after a terminal step
    next_obs: Tensor  # k steps later
    weights: Tensor  # [batch] importance weights; the batch's largest is 1
    indices: Tensor  # [batch] for `update_priorities` and `steps_from`
    extras: dict[str, Tensor] = {}  # what was stored with `obs`, each [batch, ...]


class Steps(NamedTuple):
    """The n slots from each of some indices on, [n, batch, ...]. They may span episodes."""

    obs: Tensor  # with one more row: a step's next observation is the next row's
    actions: Tensor
    rewards: Tensor
    discounts: Tensor  # γ, or 0 after a terminal step
    runs_on: Tensor  # 1 if the return runs on into the next row
    extras: dict[str, Tensor]  # zero where the row is an episode's final observation, with no step


class Replay:
    per_process = True  # under torchrun, each process saves its own

    def __init__(
        self,
        spec: Spec,
        *,
        capacity: int,
        num_envs: int,
        gamma: float,
        n_step: int = 1,
        alpha: float = 0.0,  # steps are sampled in proportion to priority ** alpha
        recency: int = 0,  # and, until this many are stored, to 1 / (recency / 20 + their age)
        device: torch.device | str = "cpu",
        storage_device: torch.device | str | None = None,
        shrink: Callable[[Tensor], Tensor] | None = None,  # images are stored as this makes them
        extras: dict[str, tuple[int, ...]] | None = None,  # the shapes of a script's own fields
        offset: Tensor | None = None,  # `sample` takes this, as it is then, from each reward
    ) -> None:
        self._shrink = shrink if shrink and spec.pixels else lambda frames: frames
        blank = torch.zeros(1, *spec.obs_shape, dtype=torch.uint8, device=device)
        shape: tuple[int, ...] = self._shrink(blank).shape[1:]
        self._spec, self._envs, self._n_step, self._alpha = spec, num_envs, n_step, alpha
        self._device, self._offset, self._recency = torch.device(device), offset, recency
        self._size = size = math.ceil(capacity / num_envs) * num_envs
        frame_shape = shape[1:] if spec.stack > 1 else shape
        self._store = store = torch.device(storage_device or device)
        if store.type == "mps" and (size + 1) * math.prod(frame_shape) >= 2**31:
            self._store = store = torch.device("cpu")  # MPS reads zeros there (PyTorch's #188756)
        dtype = torch.uint8 if spec.pixels else torch.float32
        if size < (least := (spec.stack + n_step + 2) * num_envs):
            raise UserError(f"--buffer-size must be {least} or more, for {n_step} steps an env")
        floats = sum(map(math.prod, (extras := extras or {}).values()))
        needed = size * (math.prod(frame_shape) * dtype.itemsize + 4 * floats + 32)
        if store.type != "meta" and needed > (room := memory_bytes(store)):
            way_out = "" if store.type == "cpu" else ", or use --buffer-device cpu"
            sizes = f"{needed / 1e9:.1f} GB and {store} has {room / 1e9:.1f} GB"
            raise UserError(f"the replay needs {sizes}: lower --buffer-size{way_out}")

        # The extra frame stays blank: it pads the stacks at an episode's start.
        shape = (size + 1, *frame_shape)
        if store.type == "cpu":  # numpy's zeros take memory only as the buffer fills
            self._frames = torch.from_numpy(np.zeros(shape, "uint8" if spec.pixels else "float32"))
        else:
            self._frames = torch.zeros(shape, dtype=dtype, device=store)
        self._ages = torch.zeros(size, dtype=torch.long, device=store)  # steps into the episode
        shape, dtype = ((), torch.long) if spec.discrete else ((spec.num_actions,), torch.float32)
        self._actions = torch.zeros(size, *shape, dtype=dtype, device=store)
        # The reward; 1 if the step is not terminal; 1 if a return runs on into the next slot.
        self._outcomes = torch.zeros(size, 3, device=store)
        self._extras = {name: torch.zeros(size, *x, device=store) for name, x in extras.items()}
        self._masses = torch.zeros(math.ceil(size / _BLOCK), _BLOCK, device=store)
        self._block_masses = torch.zeros(len(self._masses), device=store)
        self._max_mass = torch.ones((), device=store)
        self._newest = torch.zeros((), dtype=torch.long, device=store)  # with mass, before wrapping
        self._window = torch.arange(n_step, device=store) * num_envs
        self._lags = torch.arange(spec.stack - 1, -1, -1, device=store)
        self._powers = (gamma ** torch.arange(n_step + 1.0)).to(store)

        # Bookkeeping stays on the host, so that nothing has to be read back from the device.
        self._heads = np.arange(num_envs) - num_envs  # each env's newest slot, before wrapping
        self._head_ages = np.zeros(num_envs, np.int64)
        self._starting = np.ones(num_envs, bool)
        self._has_step, self._adds = np.zeros(size, bool), 0
        if len({*self.tables(), "heads", "newest", "adds", "max_mass"}) < 10 + len(extras):
            raise ValueError(f"one of the extras {[*extras]} has the name of a replay's own table")

    @classmethod
    def from_flags(cls, envs: Envs, args: Any, **options: Any) -> Self:
        """For `envs`, by the --buffer flags, --gamma, --n-step and --per."""
        own = {"capacity": args.buffer_size, "num_envs": envs.num_envs, "gamma": args.gamma}
        own |= {"n_step": args.n_step, "alpha": args.per_alpha if args.per else 0.0}
        own |= {"spec": envs.spec, "storage_device": "cpu" if args.buffer_device == "cpu" else None}
        own["device"] = envs.device
        return cls(**own | options)

    @property
    def ready(self) -> bool:
        """Whether there is a whole n-step return to sample."""
        return self._adds >= self._n_step

    @property
    def latest(self) -> Tensor:
        """The index from which each env's newest n slots run."""
        return self._put((self._heads - self._n_step * self._envs) % self._size)

    def add(self, obs: Tensor, actions: Tensor, step: Step, **extras: Tensor | np.ndarray) -> None:
        """Store one step of each env. `obs` is the last step's `obs`, or a reset's."""
        if extras.keys() != self._extras.keys():
            raise ValueError(f"this replay's extras are {[*self._extras]}, not {[*extras]}")
        if self._starting.any():
            starting = np.flatnonzero(self._starting)
            self._head_ages[starting] = 0
            self._push(starting, obs[to_device(starting, obs.device)])
        slots = self._heads % self._size
        self._has_step[slots] = np.logical_not(step.resets)
        outcomes = np.array([step.reward, ~step.terminal, ~(step.terminal | step.done)], np.float32)
        at = self._put(slots)
        self._actions[at] = self._put(actions)
        self._outcomes[at] = self._put(outcomes.T)
        for name, values in extras.items():
            self._extras[name][at] = self._put(torch.as_tensor(values).detach().float())
            self._extras[name].index_fill_(0, self._put(slots[step.resets].ravel()), 0)
        self._head_ages += 1
        self._push(slice(None), step.next_obs)
        self._starting, self._adds = step.done.copy(), self._adds + 1

    def end_episodes(self, chosen: np.ndarray) -> None:
        """As at a time limit: the chosen envs' last steps bootstrap, and run on no more."""
        self._starting |= chosen
        self._outcomes[self._put((self._heads[chosen] - self._envs) % self._size), 2] = 0

    def sample(self, batch_size: int, *, beta: float = 1.0) -> Batch:
        """Sample with replacement. `beta` is how fully the weights undo the priorities' bias."""
        if not self.ready:
            raise RuntimeError("the replay holds no whole n-step return yet: check `ready`")
        slots, masses = self._sample_slots(batch_size)
        if self._n_step == 1:
            rewards, bootstraps, _ = self._outcomes.index_select(0, slots).unbind(1)
            discounts, next_slots = bootstraps * self._powers[1], slots + self._envs
        else:
            window = (slots[:, None] + self._window) % self._size  # [batch, n]
            rewards, bootstraps, runs_on = self._outcomes[window].unbind(2)
            counted = torch.nn.functional.pad(runs_on[:, :-1].cumprod(1), (1, 0), value=1.0)
            steps = counted.sum(1).long()
            rewards = (rewards * counted) @ self._powers[:-1]
            discounts = self._powers[steps] * bootstraps.gather(1, steps[:, None] - 1)[:, 0]
            next_slots = slots + steps * self._envs
        obs, next_obs = self._observations(slots), self._observations(next_slots % self._size)
        parts = obs, self._actions.index_select(0, slots), rewards, discounts, next_obs, masses
        obs, actions, rewards, discounts, next_obs, masses = map(self._get, parts)
        if self._offset is not None:
            spans = self._get(counted @ self._powers[:-1]) if self._n_step > 1 else 1
            rewards = rewards - self._offset * spans
        weights = (masses.min() / masses) ** beta if self._alpha else masses
        extras = {name: self._get(table[slots]) for name, table in self._extras.items()}
        return Batch(obs, actions, rewards, discounts, next_obs, weights, slots, extras)

    def steps_from(self, indices: Tensor) -> Steps:
        """For a script that makes its own returns from the steps behind a batch, or `latest`."""
        slots = (indices + self._window[:, None]) % self._size
        rows = torch.cat([slots, (slots[-1:] + self._envs) % self._size])
        obs = self._observations(rows.flatten()).unflatten(0, rows.shape)
        rewards, bootstraps, runs_on = self._outcomes[slots].unbind(2)
        parts = obs, self._actions[slots], rewards, bootstraps * self._powers[1], runs_on
        extras = {name: self._get(table[slots]) for name, table in self._extras.items()}
        return Steps._make([*map(self._get, parts), extras])

    def update_priorities(self, indices: Tensor, priorities: Tensor) -> None:
        """Call this before the next `add`. Of two priorities for one step, the larger counts."""
        if self._alpha:
            masses = (self._put(priorities.detach()).abs() + 1e-6) ** self._alpha
            self._max_mass.clamp_(min=masses.max())
            self._masses.view(-1).scatter_reduce_(0, indices, masses, "amax", include_self=False)
            self._total_blocks(indices // _BLOCK)

    def state_dict(self) -> dict[str, Any]:
        used = min(self._size, int(self._heads.max()) + 1)
        tables = {name: _compress(table[:used]) for name, table in self.tables().items()}
        counts = {"heads": self._heads.tolist(), "newest": int(self._newest), "adds": self._adds}
        return tables | counts | {"max_mass": self._max_mass.clone()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the contents. The next `add` starts a new episode in every env."""
        for name, table in self.tables().items():
            _decompress(state[name], into=table)
        self._max_mass.copy_(state["max_mass"])
        self._newest.fill_(state["newest"])
        self._heads, self._adds = np.array(state["heads"]), state["adds"]
        self._block_masses = self._masses.sum(1)
        self.end_episodes(np.ones(self._envs, bool))

    def tables(self) -> dict[str, Tensor]:
        steps = {"ages": self._ages, "actions": self._actions, "outcomes": self._outcomes}
        slots = {"masses": self._masses.view(-1), "has_step": torch.from_numpy(self._has_step)}
        return self._extras | {"frames": self._frames} | steps | slots

    def _put(self, data: np.ndarray | Tensor) -> Tensor:
        return to_device(data, self._store)

    def _get(self, data: Tensor) -> Tensor:
        return data if self._store == self._device else to_device(data, self._device)

    def _push(self, envs: np.ndarray | slice, obs: Tensor) -> None:
        """Give each of `envs` a new slot that holds `obs`."""
        self._heads[envs] += self._envs
        heads, stack = self._heads[envs], self._spec.stack
        slots = heads % self._size
        self._has_step[slots] = False
        at = self._put(slots)
        frames = self._shrink(obs[:, -1:])[:, 0] if stack > 1 else self._shrink(obs)
        self._frames[at] = self._put(frames)
        for table in self._extras.values():
            table.index_fill_(0, at, 0)
        if stack > 1:
            self._ages[at] = self._put(self._head_ages[envs])

        lost = (heads + (stack - 1) * self._envs) % self._size
        completed = (heads - self._n_step * self._envs) % self._size
        usable = self._has_step[completed]
        if usable.any():
            self._newest.fill_(int(heads[usable].max()) - self._n_step * self._envs)
        changed = np.concatenate([lost, completed])
        live = np.concatenate([np.zeros_like(usable), usable]).astype(np.float32)
        self._masses.view(-1)[self._put(changed)] = self._put(live) * self._max_mass
        self._total_blocks(self._put(changed // _BLOCK))

    def _total_blocks(self, blocks: Tensor) -> None:
        # Summed afresh from the slots, so that rounding errors can't build up.
        self._block_masses[blocks] = self._masses.index_select(0, blocks).sum(1)

    def _sample_slots(self, count: int) -> tuple[Tensor, Tensor]:
        """Slots sampled in proportion to their masses, and those masses."""
        block_picks, slot_picks = torch.rand(2, count, device=self._store)
        totals, newest = self._block_masses.cumsum(0), self._newest % self._size
        if self._recency:  # a block's steps count as equally old
            ages = (newest // _BLOCK - torch.arange(len(totals), device=self._store)) % len(totals)
            ages = ages * _BLOCK * (self._newest < self._recency)
            totals = (self._block_masses / (self._recency / 20 + ages)).cumsum(0)
        blocks = torch.searchsorted(totals[:-1], block_picks * totals[-1], right=True)
        totals = self._masses.index_select(0, blocks).cumsum(1)  # [count, block]
        within = torch.searchsorted(totals, slot_picks[:, None] * totals[:, -1:], right=True)
        slots = within[:, 0].clamp_(max=_BLOCK - 1).add_(blocks, alpha=_BLOCK)
        # A GPU's parallel sums round unevenly, which may let a sample land on an empty slot.
        slots = slots.where(self._masses.view(-1)[slots] > 0, newest)
        return slots, self._masses.view(-1)[slots]

    def _observations(self, slots: Tensor) -> Tensor:
        if self._spec.stack == 1:
            obs = self._frames.index_select(0, slots)
        else:
            frames = (slots[:, None] - self._lags * self._envs) % self._size  # [batch, stack]
            frames.masked_fill_(self._lags > self._ages[slots][:, None], self._size)
            obs = self._frames.index_select(0, frames.flatten()).unflatten(0, frames.shape)
        return channels_last(obs) if self._spec.pixels and self._device.type != "mps" else obs


def _compress(table: Tensor) -> list[Tensor]:
    """A table's bytes as zlib chunks, made one at a time so that it is never copied whole."""
    data = table.reshape(-1).view(torch.uint8)
    packed = (zlib.compress(chunk.cpu().numpy().data, 1) for chunk in data.split(_CHUNK_BYTES))
    return [torch.frombuffer(bytearray(chunk), dtype=torch.uint8) for chunk in packed]


def _decompress(chunks: list[Tensor], *, into: Tensor) -> None:
    data, start = into.view(-1).view(torch.uint8), 0
    for chunk in chunks:
        if raw := bytearray(zlib.decompress(chunk.numpy().data)):
            data[start : start + len(raw)] = torch.frombuffer(raw, dtype=torch.uint8)
            start += len(raw)
