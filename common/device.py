"""The hardware: which device, which precision, how many threads, and how much memory."""

import ctypes
import os
import platform
import re
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from .errors import UserError

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def autocast(like: Tensor, *, enabled: bool) -> AbstractContextManager[Any]:
    """Run the enclosed layers in bfloat16 on `like`'s device. Disabled, it costs nothing."""
    return torch.autocast(like.device.type, torch.bfloat16) if enabled else nullcontext()


def pick_device(name: str) -> torch.device:
    # Several processes can't exchange tensors that are on MPS.
    has_mps = torch.backends.mps.is_available() and int(os.environ.get("WORLD_SIZE", 1)) == 1
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    if "LOCAL_RANK" in os.environ and name.startswith("cuda"):
        if name != "cuda":
            raise UserError("under torchrun each process takes its own GPU: use --device cuda")
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    present = ["cpu", *(["mps"] if has_mps else [])]
    present += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in present and f"{name}:0" not in present:
        raise UserError(f"there is no --device {name} here: choose from {', '.join(present)}")
    if name.startswith("cuda:"):
        torch.cuda.set_device(name)
    return torch.device(name)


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


def compile_for(device: torch.device, function: FunctionT) -> FunctionT:
    """`function` as one compiled graph, which a GPU replays as a CUDA graph."""
    names = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    if device.type == "cpu" and not any(map(shutil.which, names)):
        raise UserError("--compile needs a C++ compiler: install one, or use --no-compile")
    torch.compiler.reset()  # or earlier runs would count toward the limit on recompiling
    mode = "reduce-overhead" if device.type == "cuda" else None
    return cast(FunctionT, torch.compile(function, fullgraph=True, dynamic=False, mode=mode))


def core_count() -> int:
    """This process's share of the cores that it may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def tune_process(device: torch.device, threads: int) -> None:
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # Adam's moments of idle units decay into slow denormals
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    if platform.libc_ver()[0] == "glibc":
        # Keep freed tensors' memory, or every update pages its temporaries in afresh.
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 1 << 30)
        if not mallopt(mmap_threshold, 256 << 20):
            mallopt(mmap_threshold, 32 << 20)  # the most that older versions take


def memory_bytes(device: torch.device) -> float:
    """The most that a buffer on `device` could hold."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    limit = float("inf")
    with suppress(AttributeError, ValueError):  # Windows has no sysconf
        limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # a container's limit, if there is one
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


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
