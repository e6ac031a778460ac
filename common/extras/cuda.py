"""What only a CUDA GPU needs: choosing one, its settings during a run, and its free memory."""

import gc
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from ..errors import UserError, first_line, say


def pick_gpu(name: str) -> str:
    """The device that `auto`, `cuda` or `cuda:N` means here. `auto` stays if there is no GPU."""
    gpus, processes = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if 0 < gpus < processes:
        raise UserError(
            f"{processes} processes need a GPU each, and there are {gpus}: "
            f"use --nproc-per-node {gpus}, or --device cpu"
        )
    in_doubt = name in ("auto", "cuda") or not torch.cuda.is_available()
    if in_doubt and (problem := _why_unusable()):
        advice = f"{problem}: install the build of torch that pytorch.org gives for this GPU"
        if name != "auto":
            raise UserError(advice)
        say(f"warning: using the CPU, as {advice}")
        return "cpu"
    if not torch.cuda.is_available():
        return name
    if "LOCAL_RANK" in os.environ:
        if name not in ("auto", "cuda"):
            raise UserError("under torchrun each process takes its own GPU: use --device cuda")
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    if name in (f"cuda:{index}" for index in range(gpus)):
        torch.cuda.set_device(name)
    return "cuda" if name == "auto" else name


def _why_unusable() -> str:
    """Why a GPU that is here can't be used, if that is so."""
    if torch.cuda.is_available():
        try:
            torch.ones(1, device=f"cuda:{os.environ.get('LOCAL_RANK', 0)}").add(1).item()
        except RuntimeError as error:
            return f"this torch can't run on the GPU ({first_line(error)})"
    elif os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        with suppress(OSError, subprocess.SubprocessError):
            listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10)
            if b"GPU" in listing.stdout:
                return "this torch has no CUDA, or needs a newer driver"
    return ""


@contextmanager
def tuned_gpu(*, tf32: bool) -> Iterator[None]:
    """cuDNN times its algorithms and takes the fastest. Without `tf32`, float32 is not rounded."""
    cudnn: Any = torch.backends.cudnn
    with ExitStack() as undo:
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        cudnn.benchmark = True
        for operation in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
            undo.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
            operation.fp32_precision = "tf32" if tf32 else "ieee"
        yield


def free_bytes(device: torch.device) -> int:
    gc.collect()  # an earlier run's tensors, and the blocks that torch has cached, are room too
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
