"""Data-parallel training under torchrun. In a single process, all of this does nothing."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import RunError, UserError, _first_line


def average_gradients(network: torch.nn.Module) -> None:
    """Replace each gradient by its mean over the processes, in one exchange."""
    if _process_count() > 1:
        gradients = [weight.grad for weight in network.parameters() if weight.grad is not None]
        means = mean_over_processes(torch.cat([gradient.flatten() for gradient in gradients]))
        for gradient, mean in zip(
            gradients, means.split([g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(mean.view(gradient.shape))


def mean_over_processes(values: Tensor) -> Tensor:
    if _process_count() == 1:
        return values
    shares = (values / _process_count()).contiguous()
    with _exchange():
        dist.all_reduce(shares)
    return shares


def _process_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _rank() -> int:
    return dist.get_rank() if _process_count() > 1 else 0


def _join() -> bool:
    """Meet torchrun's other processes. Returns whether this call made the group."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        return False
    if dist.is_initialized():
        return False
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    with _exchange():
        # The others wait in an exchange while the first process evaluates or saves.
        dist.init_process_group(backend, timeout=timedelta(minutes=30))
    return True


def _leave() -> None:
    dist.destroy_process_group()


@contextmanager
def _exchange() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError(
            f"lost contact with another process ({_first_line(error)}): go on with --resume"
        ) from error


def _largest(*values: int) -> list[int]:
    """The largest of each value over the processes: how they agree to save or stop."""
    if _process_count() == 1:
        return list(values)
    shared = torch.tensor(values)
    with _exchange():
        dist.all_reduce(shared, op=dist.ReduceOp.MAX)
    return shared.tolist()


def _send(content: Any, to: int) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    data = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
    with _exchange():
        dist.send(torch.tensor([len(data)]), to)
        dist.send(data, to)


def _receive(sender: int) -> Any:
    with _exchange():
        dist.recv(length := torch.tensor([0]), sender)
        dist.recv(data := torch.empty(int(length), dtype=torch.uint8), sender)
    return torch.load(io.BytesIO(data.numpy().data), map_location="cpu", weights_only=True)


def _gather(content: Any) -> list[Any]:
    """Every process's `content`, in the first process. The others get an empty list."""
    if _rank() > 0:
        _send(content, 0)
        return []
    return [content, *(_receive(sender) for sender in range(1, _process_count()))]


def _deal(make_shares: Any) -> Any:
    """Call `make_shares` in the first process, and give each process its item of the list.

    Only the first process reads or writes files, so hosts need no shared disk.
    A `UserError` that it meets there is raised in every process.
    """
    if _rank() > 0:
        refusal, share = _receive(0)
        if refusal:
            raise UserError(refusal)
        return share
    try:
        shares = make_shares()
    except UserError as error:
        for other in range(1, _process_count()):
            _send((str(error), None), other)
        raise
    for other in range(1, _process_count()):
        _send(("", shares[other]), other)
    return shares[0]
