"""Data-parallel training under torchrun. In a single process, all of this does nothing."""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import RunError, UserError, first_line


def average_gradients(network: torch.nn.Module) -> None:
    """Replace each gradient by its mean over the processes, in one exchange."""
    if process_count() > 1:
        gradients = [weight.grad for weight in network.parameters() if weight.grad is not None]
        means = mean_over_processes(torch.cat([gradient.flatten() for gradient in gradients]))
        for gradient, mean in zip(
            gradients, means.split([g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(mean.view(gradient.shape))


def mean_over_processes(values: Tensor) -> Tensor:
    if process_count() == 1:
        return values
    shares = (values / process_count()).contiguous()
    if torch.compiler.is_compiling():  # only this form of the exchange can be part of a graph
        from torch.distributed import _functional_collectives as collectives

        return collectives.wait_tensor(
            collectives.all_reduce(shares, "sum", list(range(process_count())))
        )
    with _exchange():
        dist.all_reduce(shares)
    return shares


def process_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def process_rank() -> int:
    return dist.get_rank() if process_count() > 1 else 0


@contextmanager
def process_group(device: str) -> Iterator[None]:
    """Meet torchrun's other processes, unless there are none or the caller has met them."""
    alone = int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ
    if alone or dist.is_initialized():
        yield
        return
    # An optimiser imports this, and its default arguments keep any group that exists by then.
    # Gloo's threads would outlive the run, and can abort the interpreter as it exits.
    importlib.import_module("torch.distributed.nn")
    # NCCL needs a GPU for each process, and Windows has none of it.
    gpus = torch.cuda.device_count() if device != "cpu" and dist.is_nccl_available() else 0
    backend = "cpu:gloo,cuda:nccl" if gpus >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) else "gloo"
    with _exchange():
        # The others wait in an exchange while the first process evaluates or saves.
        dist.init_process_group(backend, timeout=timedelta(minutes=30))
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def _exchange() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError(
            f"lost contact with another process ({first_line(error)}): go on with --resume"
        ) from error


def largest_over_processes(*values: int) -> list[int]:
    """The largest of each value over the processes: how they agree to save or stop."""
    if process_count() == 1:
        return list(values)
    shared = torch.tensor(values)
    with _exchange():
        dist.all_reduce(shared, op=dist.ReduceOp.MAX)
    return shared.tolist()


def gather_to_leader(content: Any) -> list[Any]:
    """Every process's `content`, in the first process. The others get an empty list."""
    if process_count() == 1:
        return [content]
    contents = [None] * process_count() if process_rank() == 0 else None
    with _exchange():
        dist.gather_object(content, contents, dst=0)
    return contents or []


def deal_from_leader(make_shares: Callable[[], list[Any]]) -> Any:
    """Call `make_shares` in the first process, and give each process its item of the list.

    Only the first process reads or writes files, so hosts need no shared disk.
    A `UserError` that it meets there is raised in every process.
    """
    if process_count() == 1:
        return make_shares()[0]
    own: list[Any] = [None]
    try:
        shares = make_shares() if process_rank() == 0 else None
    except UserError as error:
        shares = [error] * process_count()
    with _exchange():
        dist.scatter_object_list(own, shares, src=0)
    if isinstance(own[0], UserError):
        raise own[0]
    return own[0]


def share_from_leader(make: Callable[[], Any]) -> Any:
    """Call `make` in the first process, and give every process the result."""
    return deal_from_leader(lambda: [make()] * process_count())
