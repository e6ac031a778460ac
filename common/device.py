"""The hardware: which device, which precision, how many threads, and how much memory."""

import ctypes
import gc
import math
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import UserError, first_line
from .text import say

_CGROUP = Path("/sys/fs/cgroup")


def autocast(like: Tensor, *, enabled: bool) -> AbstractContextManager[Any]:
    """Run the enclosed layers in bfloat16 on `like`'s device. Disabled, it costs nothing."""
    return torch.autocast(like.device.type, torch.bfloat16) if enabled else nullcontext()


def _cuda_problem() -> str:
    """Why a GPU that is here can't be used, if that is so."""
    if torch.cuda.is_available():
        try:
            torch.ones(1, device=f"cuda:{os.environ.get('LOCAL_RANK', 0)}").add(1).item()
        except RuntimeError as error:
            return f"this torch can't run on the GPU ({first_line(error)})"
    elif shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        with suppress(OSError, subprocess.SubprocessError):
            if (
                b"GPU"
                in subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10).stdout
            ):
                return "this torch has no CUDA, or needs a newer driver"
    return ""


def pick_device(name: str) -> torch.device:
    # Several processes can't exchange tensors that are on MPS.
    has_mps = torch.backends.mps.is_available() and int(os.environ.get("WORLD_SIZE", 1)) == 1
    gpus, processes = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if name == "auto" or name.startswith("cuda"):
        if 0 < gpus < processes:
            raise UserError(
                f"{processes} processes need a GPU each, and there are {gpus}: "
                f"use --nproc-per-node {gpus}, or --device cpu"
            )
        if name in ("auto", "cuda") and (problem := _cuda_problem()):
            advice = f"{problem}: install the build of torch that pytorch.org gives for this GPU"
            if name != "auto":
                raise UserError(advice)
            say(f"warning: using the CPU, as {advice}")
            name = "cpu"
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    if "LOCAL_RANK" in os.environ and name.startswith("cuda"):
        if name != "cuda":
            raise UserError("under torchrun each process takes its own GPU: use --device cuda")
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    present = ["cpu", *(["mps"] if has_mps else []), *(f"cuda:{index}" for index in range(gpus))]
    if name not in present and f"{name}:0" not in present:
        raise UserError(f"there is no --device {name} here: choose from {', '.join(present)}")
    if name.startswith("cuda:"):
        torch.cuda.set_device(name)
    return torch.device(name)


def suit_device(part: Any, device: torch.device) -> None:
    """MPS has convolved channels-last weights wrongly (PyTorch's issue 192212)."""
    if device.type == "mps" and isinstance(part, torch.nn.Module):
        part.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 is native. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()


def require_compiler(device: torch.device) -> None:
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    if device.type == "cpu" and not any(map(shutil.which, names)):
        raise UserError("--compile needs a C++ compiler: install one, or use --no-compile")


def core_count() -> int:
    """This process's share of the cores that it may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # a container's quota, if there is one
            quota, period = map(int, " ".join((_CGROUP / x).read_text() for x in files).split())
            cores = min(cores or 1, math.ceil(quota / period)) if quota > 0 else cores
    return max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _keep_freed_memory(keep: bool) -> None:
    """Without this, glibc pages every update's temporaries in afresh."""
    if platform.libc_ver()[0] == "glibc":
        libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
        # The smaller values are where glibc's own adapting ends up, and all that older ones take.
        libc.mallopt(trim_threshold, 1 << 30 if keep else 64 << 20)
        if not (keep and libc.mallopt(mmap_threshold, 256 << 20)):
            libc.mallopt(mmap_threshold, 32 << 20)
        libc.malloc_trim(0)


@contextmanager
def tuned_process(device: torch.device, threads: int, tf32: bool = False) -> Iterator[None]:
    """Settings that hold for the whole process, put back at the end."""
    with ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        undo.callback(torch.set_flush_denormal, sys.float_info.min / 2 == 0)
        torch.set_flush_denormal(True)  # Adam's moments of idle units decay into slow denormals
        undo.callback(_keep_freed_memory, False)
        _keep_freed_memory(True)
        if device.type == "cuda":
            cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
            undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            undo.callback(setattr, matmul, "allow_tf32", matmul.allow_tf32)
            cudnn.benchmark, matmul.allow_tf32 = True, tf32
        yield


def memory_bytes(device: torch.device) -> float:
    """The most that a buffer on `device` could hold."""
    if device.type == "cuda":
        gc.collect()  # an earlier run's tensors, and the blocks that torch has cached, are room too
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    limit = float("inf")
    if sys.platform != "win32":
        import resource

        limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) > 0:  # as by ulimit -v
            limit = min(limit, cap)
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # a container's limit, if there is one
            limit = min(limit, int((_CGROUP / file).read_text()))
    return limit / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def explain_no_memory(error: BaseException | None) -> None:
    """Raise a plain error in place of an allocator's."""
    refused = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    if refused or isinstance(error, MemoryError | torch.OutOfMemoryError):
        plain = UserError("out of memory: lower the sizes of the network, batch, rollout or buffer")
        plain.__notes__ = getattr(error, "__notes__", [])
        raise plain from error


def to_device(data: np.ndarray | Tensor, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(data) if isinstance(data, np.ndarray) else data
    # Only CUDA copies the source aside at once, which makes it safe not to wait.
    return tensor.to(device, non_blocking=device.type == "cuda")


def on_cpu(content: Any) -> Any:
    """The same nest of tensors on the CPU, so that any process or machine can take it."""
    if isinstance(content, dict):
        return {key: on_cpu(value) for key, value in content.items()}
    if isinstance(content, list):
        return [on_cpu(value) for value in content]
    return content.cpu() if isinstance(content, Tensor) else content
