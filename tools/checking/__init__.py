"""Doing the same work on two devices, with the same random numbers, and comparing the results."""

from collections.abc import Callable
from typing import Any

from common.extras.compiling import CompiledUpdate

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Results = dict[str, list[Tensor]]  # copies on the CPU, by their kind
CALLS = 5  # a compiled function runs plainly, records, compiles, captures, and then only replays
_DRAWS = (torch.rand, torch.randn, torch.rand_like, torch.randn_like)


class FixedDraws(TorchFunctionMode):
    """Each device has its own generator, so here every draw of a shape gives the same numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.drawn: dict[Any, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in _DRAWS:
            return result
        if (key := (func, result.shape)) not in self.drawn:
            draw = torch.randn if "randn" in func.__name__ else torch.rand
            numbers = draw(result.shape, generator=torch.Generator().manual_seed(0))
            self.drawn[key] = numbers.to(result)
        return self.drawn[key].clone()


def prepared(
    function: Callable[..., Any], device: torch.device, parts: list[Any], compiled: bool
) -> Callable[..., Any]:
    """`function` with fixed draws, and compiled as a run would do it."""
    draws = FixedDraws()

    def fixed(*args: Any) -> Any:
        with draws:
            return function(*args)

    return CompiledUpdate(fixed, device, parts) if compiled else fixed


def copied(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def difference(results: list[Tensor], expected: list[Tensor]) -> float:
    """The largest distance between two matching tensors, over the expected one's length."""
    pairs = [(a.double(), b.double()) for a, b in zip(results, expected, strict=True)]
    return torch.stack([(a - b).norm() / (b.norm() + 1e-12) for a, b in pairs]).max().item()
