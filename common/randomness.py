"""The process's global random generators: Python's, numpy's and torch's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

# A seed's separate streams
TRAINING, EVALUATION, LEARNER, TRIAL, BUILDING, RECORDING, ACTING = 1, 2, 3, 4, 5, 6, 7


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


@contextmanager
def own_randomness(device: torch.device, *entropy: int) -> Iterator[None]:
    """What the block samples is fixed by `entropy`, and changes nothing that is sampled later."""
    state = random_state(device)
    seed_generators(*entropy)
    try:
        yield
    finally:
        set_random_state(state, device)
