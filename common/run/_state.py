"""What a learner needs to go on: its named parts, and the random generators."""

import random
from typing import Any

import numpy as np
import torch

from ..checkpoints import restore_part
from ..device import on_cpu
from ..distributed import gather_to_leader, process_rank, share_from_leader
from ..errors import RunError

TRAINING, EVALUATION, LEARNER, TRIAL = 1, 2, 3, 4  # a seed's separate random streams


class LearnerState:
    def __init__(self, parts: dict[str, Any], seed: int, device: torch.device) -> None:
        self.agent, self._parts, self._device = parts["agent"], parts, device
        seed_generators(seed, LEARNER, 1 + process_rank())

    def restore(self, saved: dict[str, Any], source: str | None) -> None:
        """From a checkpoint or, with nothing saved, from the first process."""
        state = saved or share_from_leader(lambda: {"parts": self._states(per_process=False)})
        for name, part in (state["parts"] | state.get("own", {})).items():
            restore_part(self._parts.get(name, torch.nn.Identity()), part, source or name)
        if saved:
            set_random_state(saved["random"], self._device)

    def gather(self) -> dict[str, Any]:
        """A checkpoint's content, which is whole in the first process."""
        own = {"own": self._states(per_process=True), "random": random_state(self._device)}
        return {"parts": self._states(per_process=False), "processes": gather_to_leader(own)}

    def check_weights(self, step: int) -> None:
        if not all(weight.isfinite().all() for weight in self.agent.parameters()):
            raise RunError(
                f"an update made the weights NaN or infinite by step {step}: "
                "try a lower --learning-rate. The last checkpoint is untouched"
            )

    def _states(self, *, per_process: bool) -> dict[str, Any]:
        return {
            name: on_cpu(part.state_dict())
            for name, part in self._parts.items()
            if getattr(part, "per_process", False) == per_process
        }


def seed_generators(*entropy: int) -> None:
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def random_state(device: torch.device) -> dict[str, Any]:
    name, keys, *rest = np.random.get_state()
    state = {"python": random.getstate(), "numpy": (name, np.asarray(keys).tolist(), *rest)}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state | {"cpu": torch.get_rng_state()}


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
