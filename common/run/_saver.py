"""A learner's named parts: restoring them, and saving them on every way out of a run."""

from contextlib import suppress
from typing import Any

import torch

from ..checkpoints import read_checkpoint, restore_part
from ..device import on_cpu, suit_device
from ..distributed import gather_to_leader, process_count, process_rank, share_from_leader
from ..errors import RunError, UserError
from ..randomness import LEARNER, random_state, seed_generators, set_random_state
from ..text import say
from ._folder import Folder, resume_command
from ._meter import Meter
from ._setup import Setup


class Saver:
    folder: Folder | None = None  # in the first process alone

    def __init__(self, setup: Setup[Any], parts: dict[str, Any], meter: Meter) -> None:
        """Fill the parts from the checkpoint or, in a new run, from the first process's."""
        self._args, self._device, self.parts, self._meter = setup.args, setup.device, parts, meter
        saved, setup.saved = setup.saved, {}
        if self._args.init_from and not saved:
            from ._inheriting import inherit

            share_from_leader(lambda: inherit(parts, self._args, setup.envs.spec))
        seed_generators(self._args.seed, LEARNER, 1 + process_rank())
        state = saved or share_from_leader(lambda: {"parts": self._states(per_process=False)})
        for name, part in (state["parts"] | state.get("own", {})).items():
            restore_part(parts.get(name, torch.nn.Identity()), part, self._args.resume or name)
        suit_device(parts, self._device)
        if saved:
            set_random_state(saved["random"], self._device)
        meter.start_from(saved)
        self.step: int | None = saved.get("step")  # of the last checkpoint
        self._minutes = meter.minutes

    @property
    def is_due(self) -> bool:
        return self._meter.minutes - self._minutes >= self._args.checkpoint_minutes

    def check_health(self) -> None:
        self._meter.write()
        if not all(weight.isfinite().all() for weight in self.parts["agent"].parameters()):
            raise RunError(
                f"an update made the weights NaN or infinite by step {self._meter.step}: "
                "try a lower --learning-rate. The last checkpoint is untouched"
            )

    def save(self, *, alone: bool = False) -> None:
        """`alone`, the other processes can't be asked, and keep their last checkpoint's shares."""
        self.check_health()
        with self._meter.paused("checkpoints"):
            own = {"own": self._states(per_process=True), "random": random_state(self._device)}
            shares = [own] if alone else gather_to_leader(own)
            if self.folder:
                if len(shares) < process_count():
                    shares += read_checkpoint(self.folder.path)["processes"][1:]
                parts = self._states(per_process=False)
                self.folder.write_checkpoint({"parts": parts, "processes": shares})
        self.step, self._minutes = self._meter.step, self._meter.minutes

    def leave(self, error: BaseException, *, asked: bool) -> None:
        """Save what is sound, and say how to go on. `asked` means that a signal raised `error`."""
        if not self.folder:
            return
        self._meter.close()
        if self.step != self._meter.step and not asked:
            with suppress(RunError, UserError, MemoryError):  # the same NaN, or the same disk
                self.folder.remake_if_gone()
                self.save(alone=True)
        if self.step is None:
            return
        state = "Saved at" if self.step == self._meter.step else "The last checkpoint is of"
        note = (
            f"{state} step {self.step:,}. To go on: {resume_command(self._args, self.folder.path)}"
        )
        if isinstance(error, Exception):
            error.add_note(note)  # which follows the traceback
        else:
            say(note if self.step == self._meter.step else f"Interrupted before saving. {note}")

    def _states(self, *, per_process: bool) -> dict[str, Any]:
        return {
            name: on_cpu(part.state_dict())
            for name, part in self.parts.items()
            if getattr(part, "per_process", False) == per_process
        }
