"""The exchanges between torchrun's processes, behind the functions of `common.distributed`."""

import importlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import RunError, UserError, first_line
from ..loading import read_checkpoint

_MEETINGS = itertools.count()  # a program may train more than once


@contextmanager
def process_group(device: str) -> Iterator[None]:
    """Meet the other processes, unless the caller has met them."""
    if dist.is_initialized():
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
        dist.init_process_group(backend, timeout=timedelta(minutes=30), **_meeting_on_one_host())
    try:
        yield
    finally:
        dist.destroy_process_group()


def _meeting_on_one_host() -> dict[str, Any]:
    """Meet through a file and talk over loopback. torch's TCP store listens on every interface."""
    count, error_file = int(os.environ["WORLD_SIZE"]), os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not error_file or int(os.environ.get("LOCAL_WORLD_SIZE", 1)) < count:
        return {}
    if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    file = Path(error_file).parents[1] / f"store-{next(_MEETINGS)}"  # in this launch's own folder
    store = dist.FileStore(str(file), count)
    return {"store": store, "rank": int(os.environ["RANK"]), "world_size": count}


@contextmanager
def _exchange() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError(
            f"lost contact with another process ({first_line(error)}): go on with --resume"
        ) from error


def average(tensors: list[Tensor]) -> None:
    """In place, and in one exchange."""
    means = mean(torch.cat([tensor.flatten() for tensor in tensors]))
    for tensor, part in zip(tensors, means.split([x.numel() for x in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))


def mean(values: Tensor) -> Tensor:
    shares = (values / dist.get_world_size()).contiguous()
    if torch.compiler.is_compiling():  # only this form of the exchange can be part of a graph
        from torch.distributed import _functional_collectives as collectives

        everyone = list(range(dist.get_world_size()))
        return collectives.wait_tensor(collectives.all_reduce(shares, "sum", everyone))
    with _exchange():
        dist.all_reduce(shares)
    return shares


def largest(values: Sequence[int]) -> list[int]:
    shared = torch.tensor(values)
    with _exchange():
        dist.all_reduce(shared, op=dist.ReduceOp.MAX)
    return shared.tolist()


def shares(own: Any, folder: Path, alone: bool) -> list[Any]:
    """Every process's part of a checkpoint. `alone`, the others' are as last saved."""
    if alone:
        last = read_checkpoint(folder)
        # With the empty replay of step 0, one would wait while the others learn: it gets a copy.
        copied = {} if last["step"] else {"own": own["own"]}
        return [own, *(share | copied for share in last["processes"][1:])]
    everyones = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    with _exchange():
        dist.gather_object(own, everyones, dst=0)
    return everyones or []


def deal(make_shares: Callable[[], list[Any]]) -> Any:
    """Give each process its item of a list that the first makes.

    A `UserError` that the first process meets is raised in every process.
    """
    own: list[Any] = [None]
    try:
        shares = make_shares() if dist.get_rank() == 0 else None
    except UserError as error:
        shares = [error] * dist.get_world_size()
    with _exchange():
        dist.scatter_object_list(own, shares, src=0)
    if isinstance(own[0], UserError):
        raise own[0]
    return own[0]


def resume_command(script: str, flags: str) -> str:
    if int(os.environ.get("LOCAL_WORLD_SIZE", count := dist.get_world_size())) < count:
        return f"start torchrun on each host as before, with {flags}"
    return (
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --rdzv-backend=c10d --rdzv-conf=store_type="
        f"file --local-addr=127.0.0.1 --nproc-per-node={count} {script} {flags}"
    )
