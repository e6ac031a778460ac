"""Check that plainrl computes on your device what it computes on the CPU, then time it.

    python tools/gpu_check.py
    python tools/gpu_check.py --scripts fqf mine.py --device mps --no-compile

Each script takes five updates, plain and compiled, from the same weights, batch and random numbers
as on the CPU: in strict float32, and then with the settings that a run has on the device. A replay
of over 2**31 bytes is sampled likewise, and each call must give a fresh sample. The exit status is
1 if any check fails.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from common.device import core_count, hardware_name, has_bfloat16, pick_device, tuned_process
from common.errors import RunError, first_line, plain_errors
from common.extras.compiling import require_compiler
from common.flags import NonNegative
from tools import bench
from tools.benchmark.sides import heading, row
from tools.checking import Results, difference
from tools.checking.replay import filled_replay, repeated_samples, replay_samples
from tools.checking.tasks import env_for
from tools.checking.updates import first_update, take_updates
from tools.scripts import ALGOS, import_script
from tools.scripts.options import parse_options

import torch

CPU = torch.device("cpu")
# Devices round differently, which flips a few ReLUs. A wrong operation gives about 1.
STRICT = {"losses": 0.01, "gradients": 0.05, "weight changes": 0.1, "samples": 1e-5}
# For bfloat16, and for TF32, which rounds less. docs/tools.md has what was measured.
ROUNDED = {"losses": 0.3, "gradients": 0.7, "weight changes": 0.3}


@dataclass
class Options:
    scripts: list[str] = field(default_factory=lambda: list(ALGOS))  # names, or your own files
    device: str = "auto"
    precision: Literal["auto", "bfloat16"] = "auto"  # for images; auto is as in a run
    compile: bool = True  # check and time --compile too
    replay_gigabytes: NonNegative = 2.3  # on the device, and again on the CPU; 0 leaves it out
    seconds: NonNegative = 3.0  # of each timed turn; 0 leaves the timing out


class Check(NamedTuple):
    name: str
    judge: Callable[[bool], tuple[bool, str]]  # given whether to compile: a verdict, and figures
    tf32: bool = False


def agrees(
    expected: Results, limits: dict[str, float], compute: Callable[[bool], Results], compiled: bool
) -> tuple[bool, str]:
    results = compute(compiled)
    gaps = {key: difference(results[key], expected[key]) for key in expected}
    right = all(gap <= limits[key] for key, gap in gaps.items())
    return right, ", ".join(f"{key} {gap:.1e}" for key, gap in gaps.items())


def update_checks(
    name: str, script: ModuleType, device: torch.device, bfloat16: bool
) -> Iterator[Check]:
    """Strict float32, then each network as a run trains it. All are held to the CPU's float32."""
    images, tf32 = env_for(script) == "Pong", device.type == "cuda"
    rounding = ["bfloat16"] * (images and bfloat16) + ["TF32"] * tf32
    networks: dict[str, dict[str, Any]] = {"default": {}}
    if images:
        networks["Nature"] = {"network": "nature"}
    for network, flags in networks.items():
        built = saved = first_update(script, **flags)
        expected = take_updates(script, built, saved, CPU, False)
        label = f"{name}, {network} network"
        if network == "default" or not rounding:
            updates = partial(take_updates, script, built, saved, device)
            yield Check(f"{label}, float32", partial(agrees, expected, STRICT, updates))
        if "bfloat16" in rounding:
            built = first_update(script, skipped=0, precision="bfloat16", **flags)
        if rounding:
            updates = partial(take_updates, script, built, saved, device)
            judge = partial(agrees, expected, ROUNDED, updates)
            yield Check(f"{label}, {' and '.join(rounding)}", judge, tf32)


def replay_checks(size: int, device: torch.device) -> Iterator[Check]:
    def fresh(compiled: bool) -> tuple[bool, str]:
        repeats = repeated_samples(device, compiled)
        return not repeats, f"{repeats} pairs of calls gave the same sample"

    def samples(where: torch.device, compiled: bool) -> Results:
        return replay_samples(filled_replay(size, where), where, compiled)

    yield Check("fresh samples", fresh)
    if size:
        judge = partial(agrees, samples(CPU, False), STRICT, partial(samples, device))
        yield Check(f"replay of {size / 1e9:g} GB", judge)


def passes(check: Check, device: torch.device, compiled: bool) -> bool:
    """Run `check` under a run's settings, and print its row."""
    try:
        with tuned_process(device, torch.get_num_threads(), check.tf32):
            right, found = check.judge(compiled)
    except Exception as error:  # the other rows still tell the user what works
        right, found = False, f"{type(error).__name__}: {first_line(error)}"
    row(check.name, "compiled" if compiled else "plain", "right" if right else "WRONG", found)
    return right


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, __doc__)
    device, size = pick_device(options.device), int(options.replay_gigabytes * 1e9)
    scripts = {name: import_script(name) for name in options.scripts}
    if options.compile:
        require_compiler(device)
    print(f"Checking {device} ({hardware_name(device)}) with torch {torch.__version__}.")
    heading("what", "how", "verdict", "relative difference from the plain CPU in float32")
    bfloat16 = options.precision == "bfloat16" or has_bfloat16(device)
    updates = (update_checks(name, script, device, bfloat16) for name, script in scripts.items())
    checks = itertools.chain(*updates, replay_checks(size, device))
    modes = [False, True] if options.compile else [False]
    with tuned_process(CPU, min(core_count(), 8)):
        verdicts = [passes(check, device, compiled) for check in checks for compiled in modes]
    if faults := verdicts.count(False):
        raise RunError(f"{faults} check(s) went wrong on {device}: don't train in those ways")
    unchecked = ["other scripts"] * bool(set(ALGOS) - scripts.keys())
    unchecked += ["--compile"] * (not options.compile) + ["a large replay"] * (size < 2**31)
    unchecked += ["acting", "torchrun", "learning over a whole run"]
    print(f"\n{len(verdicts)} check(s) passed on {device}.", end=" ")
    print(f"Not checked: {', '.join(unchecked)}.\n")
    if options.seconds:
        flags = ["--no-peers", f"--device={device}", f"--seconds={options.seconds}", "--turns=2"]
        bench.main(["--cases", "headline", "large", *flags, *["--compile"] * options.compile])


if __name__ == "__main__":
    with plain_errors():
        main(sys.argv[1:])
