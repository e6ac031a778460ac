"""Check that plainrl computes on your device what it computes on the CPU, then time it.

    python tools/gpu_check.py
    python tools/gpu_check.py --scripts fqf mine.py --device mps --no-compile

Each script takes five updates, plain and compiled, from the same weights, batch and random numbers
as on the CPU. A replay of over 2**31 bytes is sampled likewise. The exit status is 1 if any differ.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from common.command_line import parse_options
from common.device import core_count, hardware_name, pick_device, require_compiler, tuned_process
from common.errors import RunError, UserError, first_line, plain_errors
from common.flags import NonNegative, check_types
from tools import bench
from tools.benchmark.sides import heading, row
from tools.checking import Results, difference
from tools.checking.replay import filled_replay, replay_samples
from tools.checking.updates import first_update, take_updates
from tools.scripts import ALGOS, import_script

import torch

# Devices round differently, which flips a few ReLUs. A wrong operation gives about 1.
TOLERANCES = {"losses": 0.01, "gradients": 0.05, "weight changes": 0.1, "samples": 1e-5}


@dataclass
class Options:
    scripts: list[str] = field(default_factory=lambda: list(ALGOS))  # names, or your own files
    device: str = "auto"
    compile: bool = True  # check and time --compile too
    replay_gigabytes: NonNegative = 2.3  # on the device, and again on the CPU; 0 leaves it out
    seconds: NonNegative = 3.0  # of each timed turn; 0 leaves the timing out


def judge(name: str, expected: Results, compute: Callable[[bool], Results], modes: int) -> int:
    """Print a row for the plain results and, with two `modes`, the compiled. Returns the faults."""
    faults = 0
    for compiled in (False, True)[:modes]:
        try:
            results = compute(compiled)
        except Exception as error:  # the other rows still tell the user what works
            right, found = False, f"{type(error).__name__}: {first_line(error)}"
        else:
            gaps = {key: difference(results[key], expected[key]) for key in expected}
            right = all(gap <= TOLERANCES[key] for key, gap in gaps.items())
            found = ", ".join(f"{key} {gap:.0e}" for key, gap in gaps.items())
        row(name, "compiled" if compiled else "plain", "right" if right else "WRONG", found)
        faults += not right
    return faults


def main(argv: list[str]) -> None:
    check_types(options := parse_options(Options, argv, __doc__))
    device, cpu = pick_device(options.device), torch.device("cpu")
    scripts = {name: import_script(name) for name in options.scripts}
    if not (scripts or options.replay_gigabytes):
        raise UserError("there is nothing to check: give --scripts")
    if options.compile:
        require_compiler(device)
    print(f"Checking {device} ({hardware_name(device)}) with torch {torch.__version__}.")
    heading("what", "how", "verdict", "relative difference from the plain CPU")
    faults, modes = 0, 1 + options.compile
    with (
        tuned_process(device, min(core_count(), 8)),
        torch.backends.cudnn.flags(True, allow_tf32=False),
    ):
        for name, script in scripts.items():
            updates = functools.partial(take_updates, script, first_update(script))
            faults += judge(name, updates(cpu, False), functools.partial(updates, device), modes)
        if size := int(options.replay_gigabytes * 1e9):
            expected = replay_samples(filled_replay(size, cpu), cpu, False)

            def samples(compiled: bool) -> Results:
                return replay_samples(filled_replay(size, device), device, compiled)

            faults += judge(f"replay of {size / 1e9:g} GB", expected, samples, modes)
    if faults:
        raise RunError(f"{faults} check(s) went wrong on {device}: don't train in those ways")
    print(f"\nplainrl is right on {device}.\n")
    if options.seconds:
        flags = ["--no-peers", f"--device={device}", f"--seconds={options.seconds}", "--turns=2"]
        bench.main(["--cases", "headline", "large", *flags, *["--compile"] * options.compile])


if __name__ == "__main__":
    with plain_errors():
        main(sys.argv[1:])
