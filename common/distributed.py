"""What torchrun's processes share. In a single process, all of this does nothing."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn


def process_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def process_rank() -> int:
    return dist.get_rank() if process_count() > 1 else 0


def torchrun() -> Any:
    from .extras import torchrun

    return torchrun


def average_gradients(network: nn.Module) -> None:
    """Replace each gradient by its mean over the processes."""
    if process_count() > 1:
        torchrun().average([x.grad for x in network.parameters() if x.grad is not None])


def mean_over_processes(values: Tensor) -> Tensor:
    return torchrun().mean(values) if process_count() > 1 else values


def share_from_leader(make: Callable[[], Any]) -> Any:
    """Call `make` in the first process, which alone has the files, and give all the result."""
    return torchrun().deal(lambda: [make()] * process_count()) if process_count() > 1 else make()
