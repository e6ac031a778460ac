"""The replay buffer: on the device, each frame stored once, with n-step returns and priorities.

Each env has a ring of slots, interleaved: the slot after `s` is `s + num_envs`. A slot holds an
observation's newest frame and the step taken from it. An episode's final observation has a slot
too, with no step. A slot's *mass* is its chance of being drawn, up to a factor. It is zero until
the n steps after it are stored, and again once its stack's oldest frame is overwritten.
"""

import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .device import memory_bytes, to_device
from .envs import Envs, Step
from .errors import UserError
from .spaces import Spec, channels_last

_BLOCK = 128  # slots per block: a draw picks a block by its total mass, then a slot within it
_CHUNK_BYTES = 1 << 22  # a checkpoint compresses this much at a time


class Batch(NamedTuple):
    """The learning target is `rewards + discounts * value(next_obs)`."""

    obs: Tensor
    actions: Tensor  # [batch] indices from 0, or [batch, actions] floats
    rewards: Tensor  # [batch] the discounted sum of k <= n rewards
    discounts: Tensor  # [batch] γ^k, or 0 after a terminal step
    next_obs: Tensor  # k steps later
    weights: Tensor  # [batch] importance weights; the batch's largest is 1
    indices: Tensor  # [batch] for `update_priorities`


class Sequences(NamedTuple):
    """Slots that follow each other, [steps, batch]. A row's next observation is the next row's."""

    obs: Tensor  # [steps + 1, batch, ...]
    actions: Tensor
    probabilities: Tensor  # [steps, batch, actions], of the policy that played
    rewards: Tensor
    discounts: Tensor  # γ, or 0 after a terminal step
    runs_on: Tensor  # 1 if the return runs on into the next row
    played: Tensor  # 0 where the row is an episode's final observation, and has no step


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
        alpha: float = 0.0,
        device: torch.device | str = "cpu",
        storage_device: torch.device | str | None = None,
        shrink: Callable[[Tensor], Tensor] | None = None,
        keeps_probabilities: bool = False,
        by_agent: bool = False,
    ) -> None:
        """A step is drawn in proportion to its priority ** `alpha`, so 0 samples uniformly.

        Images are stored, and sampled, as `shrink` makes them. It must treat each channel alike.
        With `by_agent`, a team's rewards and discounts are sampled as [batch, agents].
        """
        self._shrink = shrink if shrink and spec.pixels else lambda frames: frames
        shape = self._shrink(torch.zeros(1, *spec.obs_shape, dtype=torch.uint8)).shape[1:]
        self._spec, self._envs, self._n_step, self._alpha = spec, num_envs, n_step, alpha
        self._device = torch.device(device)
        self._size = size = math.ceil(capacity / num_envs) * num_envs
        frame_shape = shape[1:] if spec.stack > 1 else shape
        self._store = store = _storage(torch.device(storage_device or device), size, frame_shape)
        dtype = torch.uint8 if spec.pixels else torch.float32
        least = (spec.stack + n_step + 2) * num_envs
        if size < least:
            length = "--num-steps" if keeps_probabilities else "--n-step"
            raise UserError(f"--buffer-size must be {least} or more for these envs and {length}")
        choices = spec.num_actions * keeps_probabilities
        needed = size * (math.prod(frame_shape) * dtype.itemsize + 4 * choices + 32)
        if store.type != "meta" and needed > (room := memory_bytes(store)):
            way_out = "" if store.type == "cpu" else ", or use --buffer-device cpu"
            raise UserError(
                f"the replay needs {needed / 1e9:.1f} GB and {store} has {room / 1e9:.1f} GB: "
                f"lower --buffer-size{way_out}"
            )

        # The extra frame stays blank: it pads the stacks at an episode's start.
        shape = torch.Size((size + 1, *frame_shape))
        if store.type == "cpu":  # numpy's zeros take memory only as the buffer fills
            self._frames = torch.from_numpy(np.zeros(shape, "uint8" if spec.pixels else "float32"))
        else:
            self._frames = torch.zeros(shape, dtype=dtype, device=store)
        self._ages = torch.zeros(size, dtype=torch.long, device=store)  # steps into the episode
        self._actions = (
            torch.zeros(size, dtype=torch.long, device=store)
            if spec.discrete
            else torch.zeros(size, spec.num_actions, device=store)
        )
        # The reward; 1 if the step is not terminal; 1 if a return runs on into the next slot.
        self._outcomes = torch.zeros(size, 3, device=store)
        self._agents = len(spec.team) * by_agent
        self._team_outcomes = torch.zeros(size, 2, self._agents, device=store)  # the first two
        self._probabilities = torch.zeros(size, choices, device=store)
        self._keeps_probabilities = keeps_probabilities
        self._masses = torch.zeros(math.ceil(size / _BLOCK), _BLOCK, device=store)
        self._block_masses = torch.zeros(len(self._masses), device=store)
        self._max_mass = torch.ones((), device=store)
        self._newest = torch.zeros((), dtype=torch.long, device=store)  # a slot that has mass
        self._window = torch.arange(n_step, device=store) * num_envs
        self._lags = torch.arange(spec.stack - 1, -1, -1, device=store)
        self._powers = (gamma ** torch.arange(n_step + 1.0)).to(store)

        # Bookkeeping stays on the host, so that nothing has to be read back from the device.
        self._heads = np.arange(num_envs) - num_envs  # each env's newest slot, before wrapping
        self._head_ages = np.zeros(num_envs, np.int64)
        self._starting = np.ones(num_envs, bool)
        self._has_step = np.zeros(size, bool)
        self._adds = 0

    @classmethod
    def from_flags(cls, envs: Envs, args: Any, **options: Any) -> Self:
        """For `envs`, by a script's --buffer-size, --buffer-device, --gamma, --n-step and --per."""
        return cls(
            envs.spec,
            capacity=args.buffer_size,
            num_envs=args.num_envs,
            gamma=args.gamma,
            n_step=args.n_step,
            alpha=args.per_alpha if args.per else 0.0,
            device=envs.device,
            storage_device="cpu" if args.buffer_device == "cpu" else envs.device,
            **options,
        )

    @classmethod
    def of_sequences(cls, envs: Envs, args: Any) -> Self:
        """For `sequences` of a script's --num-steps."""
        return cls(
            envs.spec,
            capacity=args.buffer_size,
            num_envs=envs.num_envs,
            gamma=args.gamma,
            n_step=args.num_steps,
            device=envs.device,
            storage_device="cpu" if args.buffer_device == "cpu" else envs.device,
            keeps_probabilities=True,
        )

    @property
    def ready(self) -> bool:
        """Whether there is a whole n-step return to sample."""
        return self._adds >= self._n_step

    def add(
        self, obs: Tensor, actions: Tensor, step: Step, *, probabilities: Tensor | None = None
    ) -> None:
        """Store one step of each env. `obs` is the last step's `obs`, or a reset's."""
        if self._starting.any():
            starting = np.flatnonzero(self._starting)
            self._head_ages[starting] = 0
            self._push(starting, obs[to_device(starting, obs.device)])
        slots = self._heads % self._size
        self._has_step[slots] = True
        outcomes = np.array([step.reward, ~step.terminal, ~(step.terminal | step.done)], np.float32)
        at = self._put(slots)
        self._actions[at] = self._put(actions)
        self._outcomes[at] = self._put(outcomes.T)
        if probabilities is not None:
            self._probabilities[at] = self._put(probabilities)
        if self._agents:
            each = np.array([[x["rewards"], ~x["terminals"]] for x in step.info], np.float32)
            self._team_outcomes[at] = self._put(each)
        self._head_ages += 1
        self._push(slice(None), step.next_obs)
        self._starting = step.done.copy()
        self._adds += 1

    def end_episodes(self, chosen: np.ndarray) -> None:
        """As at a time limit: the chosen envs' last steps bootstrap, and run on no more."""
        self._starting |= chosen
        self._outcomes[self._put((self._heads[chosen] - self._envs) % self._size), 2] = 0

    def sample(self, batch_size: int, *, beta: float = 1.0) -> Batch:
        """Draw with replacement. `beta` is how fully the weights undo the priorities' bias."""
        if not self.ready:
            raise RuntimeError("the replay holds no whole n-step return yet: check `ready`")
        slots, masses = self._draw(batch_size)
        if self._n_step == 1 and not self._agents:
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
            if self._agents:
                earned = self._team_outcomes[window, 0]  # [batch, n, agents]
                rewards = (earned * (counted * self._powers[:-1])[..., None]).sum(1)
                last = (next_slots - self._envs) % self._size
                discounts = self._powers[steps, None] * self._team_outcomes[last, 1]
        batch = Batch(
            obs=self._observations(slots),
            actions=self._actions.index_select(0, slots),
            rewards=rewards,
            discounts=discounts,
            next_obs=self._observations(next_slots % self._size),
            weights=masses.min() / masses if self._alpha else masses,
            indices=slots,
        )
        if self._store != self._device:
            batch = Batch._make([*(to_device(part, self._device) for part in batch[:-1]), slots])
        # Under --compile β is a tensor on the training device.
        return batch._replace(weights=batch.weights**beta) if self._alpha else batch

    def batches(self, count: int, batch_size: int, *, beta: float = 1.0) -> Iterator[Batch]:
        """`count` samples. Each is drawn by the priorities as the last one left them."""
        if count < 2 or self._alpha or self._spec.pixels:
            yield from (self.sample(batch_size, beta=beta) for _ in range(count))
        else:  # with nothing to wait for, and little to copy, one draw for all costs far less
            parts = (part.chunk(count) for part in self.sample(count * batch_size))
            yield from map(Batch, *parts)

    def sequences(self, *, latest: bool = False) -> Sequences:
        """One of `n_step` slots for each env: its `latest`, or else from anywhere at random."""
        if not self.ready:
            raise RuntimeError("the replay holds no whole sequence yet: check `ready`")
        length = self._n_step * self._envs
        first = self._put(self._heads - length) if latest else self._draw(self._envs)[0]
        slots = torch.cat([first + self._window[:, None], first[None] + length]) % self._size
        obs, steps = self._observations(slots.flatten()).unflatten(0, slots.shape), slots[:-1]
        rewards, bootstraps, runs_on = self._outcomes[steps].unbind(2)
        probabilities, discounts = self._probabilities[steps], bootstraps * self._powers[1]
        played = probabilities.any(2).float()
        parts = obs, self._actions[steps], probabilities, rewards, discounts, runs_on, played
        return Sequences._make(to_device(part, self._device) for part in parts)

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
        return tables | {
            "max_mass": self._max_mass.clone(),
            "heads": self._heads.tolist(),
            "newest": int(self._newest),
            "adds": self._adds,
        }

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
        optional = {"probabilities": self._probabilities, "team_outcomes": self._team_outcomes}
        return {
            "frames": self._frames,
            "ages": self._ages,
            "actions": self._actions,
            "outcomes": self._outcomes,
            "masses": self._masses.view(-1),
            "has_step": torch.from_numpy(self._has_step),
        } | {name: table for name, table in optional.items() if table.numel()}

    def _put(self, data: np.ndarray | Tensor) -> Tensor:
        return to_device(data, self._store)

    def _push(self, envs: np.ndarray | slice, obs: Tensor) -> None:
        """Give each of `envs` a new slot that holds `obs`."""
        self._heads[envs] += self._envs
        heads, stack = self._heads[envs], self._spec.stack
        slots = heads % self._size
        self._has_step[slots] = False
        at = self._put(slots)
        frames = self._shrink(obs[:, -1:])[:, 0] if stack > 1 else self._shrink(obs)
        self._frames[at] = self._put(frames)
        if self._keeps_probabilities:
            self._probabilities.index_fill_(0, at, 0)
        if stack > 1:
            self._ages[at] = self._put(self._head_ages[envs])

        lost = (heads + (stack - 1) * self._envs) % self._size
        completed = (heads - self._n_step * self._envs) % self._size
        drawable = self._has_step[completed]
        if drawable.any():
            self._newest.fill_(int(completed[drawable][0]))
        changed = np.concatenate([lost, completed])
        live = np.concatenate([np.zeros_like(drawable), drawable]).astype(np.float32)
        self._masses.view(-1)[self._put(changed)] = self._put(live) * self._max_mass
        self._total_blocks(self._put(changed // _BLOCK))

    def _total_blocks(self, blocks: Tensor) -> None:
        # Summed afresh from the slots, so that rounding errors can't build up.
        self._block_masses[blocks] = self._masses.index_select(0, blocks).sum(1)

    def _draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Slots drawn in proportion to their masses, and those masses."""
        block_draws, slot_draws = torch.rand(2, count, device=self._store)
        totals = self._block_masses.cumsum(0)
        blocks = torch.searchsorted(totals[:-1], block_draws * totals[-1], right=True)
        totals = self._masses.index_select(0, blocks).cumsum(1)  # [count, block]
        within = torch.searchsorted(totals, slot_draws[:, None] * totals[:, -1:], right=True)
        slots = within[:, 0].clamp_(max=_BLOCK - 1).add_(blocks, alpha=_BLOCK)
        # A GPU's parallel sums round unevenly, which may let a draw land on an empty slot.
        masses = self._masses.view(-1)
        slots = slots.where(masses.index_select(0, slots) > 0, self._newest)
        return slots, masses.index_select(0, slots)

    def _observations(self, slots: Tensor) -> Tensor:
        if self._spec.stack == 1:
            obs = self._frames.index_select(0, slots)
            return self._laid_out(obs) if self._spec.pixels else obs
        frames = (slots[:, None] - self._lags * self._envs) % self._size  # [batch, stack]
        frames.masked_fill_(self._lags > self._ages[slots][:, None], self._size)
        stacks = self._frames.index_select(0, frames.flatten()).unflatten(0, frames.shape)
        return self._laid_out(stacks)

    def _laid_out(self, frames: Tensor) -> Tensor:
        return frames if self._device.type == "mps" else channels_last(frames)  # see `suit_device`


def _storage(wanted: torch.device, size: int, frame_shape: tuple[int, ...]) -> torch.device:
    """MPS reads zeros past 2**31 elements (PyTorch's issue 188756). It shares host memory."""
    too_long = wanted.type == "mps" and (size + 1) * math.prod(frame_shape) >= 2**31
    return torch.device("cpu") if too_long else wanted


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
