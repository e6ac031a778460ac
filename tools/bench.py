"""Time plainrl beside its peers on matched work, taking turns, in steady state.

    python tools/bench.py
    python tools/bench.py --cases dqn ppo-cartpole scaling --seconds 10

Besides the matched cases there are four more. `headline` sets the README's command beside
Tianshou's FQF example, `together` starts it twice at once, `scaling` runs Atari PPO as one and two
one-core processes, and `replay` times the buffer at two sizes. Use a quiet machine.

Two long cases run only when named, and keep their runs in runs/. For each of --seeds, `whole` takes
the README's command to its end and `to-18` stops it at that score. Tianshou's FQF example has its
turns after each run, and the ratio is to the time that its published 1M steps would take.
"""

import importlib.util
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from common.device import _cores, _has_bfloat16, _pick_device
from common.errors import UserError, _missing_extra, _plain_errors
from common.flags import _cli
from common.folder import _hardware_name
from tools.bench_cases import CASES, TIANSHOU_EXAMPLE, WARM_UP, Case, our_args
from tools.bench_replay import time_replay
from tools.bench_workers import CHORES, PARTS, Turn, Worker, ours, peer, whole

import torch

OTHER_CASES = ("headline", "together", "scaling", "replay")
LONG_CASES: dict[str, dict[str, Any]] = {"whole": {}, "to-18": {"stop_at_return": 18.0}}
ALL_CASES = (*CASES, *OTHER_CASES, *LONG_CASES)
COMMAND = {"env_id": "Pong", "n_step": 3, "per": True}
HEADLINE = COMMAND | {"learning_starts": WARM_UP}


@dataclass
class Options:
    cases: list[str] = field(default_factory=lambda: [*CASES, *OTHER_CASES])
    seconds: float = 5.0  # the least that a turn lasts
    turns: int = 3  # for each side, after one at each thread count
    seeds: list[int] = field(default_factory=lambda: [1, 2, 3])  # for the long cases
    peers: bool = True  # time Stable-Baselines3 and Tianshou too
    compile: bool = False  # add a row for plainrl with --compile
    device: str = "auto"


class Bench:
    """One case's processes. A side is a list of workers that take their turns together."""

    def __init__(self, options: Options, stack: ExitStack) -> None:
        self.options, self.stack, self.device = options, stack, _pick_device(options.device)
        self.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.workers: list[Worker] = []

    def start(self, target: Callable[..., None], *args: Any) -> Worker:
        worker = Worker(str(self.scratch / f"{len(self.workers)}.log"), target, *args)
        self.workers.append(self.stack.enter_context(closing(worker)))
        return worker

    def ours(self, algo: str, args: dict[str, Any], group: Any = None) -> Worker:
        folder = self.scratch / str(len(self.workers))
        args = {"device": str(self.device), "run_dir": str(folder), **args}
        return self.start(ours, algo, args, group)

    def peer(self, library: str, case: Case) -> Worker:
        """A peer gets OpenMP's own default, and not the spin count that `common` has set."""
        with patch.dict(os.environ, GOMP_SPINCOUNT="300000"):
            return self.start(peer, library, case, str(self.device))

    def turn(self, side: list[Worker], threads: int, seconds: float) -> Turn:
        for worker in side:
            worker.begin(threads, seconds)
        slowest: Turn = min(worker.finish() for worker in side)
        return slowest

    def best_threads(self, side: list[Worker], threads: int = 0) -> int:
        counts = {threads} if threads else {1, min(_cores(), 4), _cores()}
        return max(sorted(counts), key=lambda n: self.turn(side, n, self.options.seconds / 2).rate)

    def compare(self, name: str, sides: dict[str, list[Worker]], threads: int = 0) -> None:
        """Print a row for each side. The ratio is to the fastest that isn't plainrl's."""
        for worker in self.workers:
            worker.finish()
        best = {label: self.best_threads(side, threads) for label, side in sides.items()}
        turns: dict[str, list[Turn]] = {label: [] for label in sides}
        for _ in range(self.options.turns):
            for label, side in sides.items():
                turns[label].append(self.turn(side, best[label], self.options.seconds))
        speeds = {label: median(turn.rate for turn in turns[label]) for label in sides}
        base = max((x for label, x in speeds.items() if "plainrl" not in label), default=0)
        for label, results in turns.items():
            spread = f"{min(results).rate:,.0f} to {max(results).rate:,.0f}"
            ratio = f"{speeds[label] / base:.2f}" if base else ""
            shares = [
                f"{median(turn.shares.get(part, 0) for turn in results):.0%}" for part in PARTS
            ]
            speed, memory = f"{speeds[label]:,.0f} ({spread})", f"{results[-1].gigabytes:.1f}"
            where = " / ".join(shares) if results[0].shares else ""
            row(name, label, best[label], speed, ratio, memory, where)

    def matched(self, name: str) -> None:
        case, sides = CASES[name], {}
        for precision in ["float32", "bfloat16"][: 1 + (case.atari and _has_bfloat16(self.device))]:
            args = our_args(case) | {"precision": precision}
            sides[f"plainrl {precision}"] = [self.ours(case.algo, args)]
            if self.options.compile:
                compiled = self.ours(case.algo, args | {"compile": True})
                sides[f"plainrl {precision} compiled"] = [compiled]
        for library in case.peers if self.options.peers else ():
            sides[f"{library} float32"] = [self.peer(library, case)]
        self.compare(name, sides)

    def headline(self) -> None:
        sides = {"plainrl": [self.ours("fqf", HEADLINE)]}
        if self.options.compile:
            sides["plainrl compiled"] = [self.ours("fqf", HEADLINE | {"compile": True})]
        if self.options.peers:
            sides["tianshou's FQF example"] = [self.peer("tianshou", TIANSHOU_EXAMPLE)]
        self.compare("headline", sides)

    def long(self, name: str) -> None:
        options = self.options
        theirs = [self.peer("tianshou", TIANSHOU_EXAMPLE)] if options.peers else []
        for worker in theirs:
            worker.finish()
        for seed in options.seeds:
            args = COMMAND | LONG_CASES[name] | {"seed": seed, "device": str(self.device)}
            began = time.perf_counter()
            run = self.start(whole, "fqf", args).finish()
            seconds, rate, ratio = time.perf_counter() - began, "", ""
            if theirs:
                threads = self.best_threads(theirs)
                turns = [self.turn(theirs, threads, options.seconds) for _ in range(options.turns)]
                speed = median(turn.rate for turn in turns)
                rate, ratio = f"{speed:.1f}", f"{1e6 / speed / seconds:.0f}"
            shares = " / ".join(f"{run[chore] / seconds:.1%}" for chore in CHORES)
            score, steps = f"{run['eval_return']:.1f}", f"{run['steps']:,}"
            row(name, seed, score, steps, f"{seconds:,.0f}", shares, rate, ratio)

    def together(self) -> None:
        pair = [self.ours("fqf", HEADLINE) for _ in range(2)]
        sides = {"alone": pair[:1], "plainrl, the slower of two": pair}
        self.compare("together", sides, threads=min(_cores(), 8))

    def scaling(self) -> None:
        if _cores() < 2:
            raise UserError("the scaling case needs two cores: leave it out")
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0, 1]
        args, sides = {"env_id": "Pong", "threads": 1, "device": "cpu"}, {}
        for label, count in (("one process", 1), ("plainrl, two processes", 2)):
            meeting = (self.scratch / f"meeting{count}").as_uri()
            groups = [(meeting, rank, count, cores[rank]) for rank in range(count)]
            sides[label] = [self.ours("ppo", args, group) for group in groups]
        # What two cores give with nothing to exchange: twice this row is the most to hope for.
        other = self.ours("ppo", args, ((self.scratch / "apart").as_uri(), 0, 1, cores[1]))
        sides["plainrl, each of two separate runs"] = [*sides["one process"], other]
        self.compare("scaling", sides, threads=1)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def main(argv: list[str]) -> None:
    options = _cli(Options, argv, __doc__)
    if unknown := set(options.cases).difference(ALL_CASES):
        raise UserError(f"no case {min(unknown)}: choose from {', '.join(ALL_CASES)}")
    if not (options.seconds > 0 and options.turns > 0):
        raise UserError("--seconds and --turns must be above 0")
    if not options.seeds or min(options.seeds) < 0:
        raise UserError("--seeds takes one or more whole numbers, from 0")
    if options.seeds != Options().seeds and not LONG_CASES.keys() & options.cases:
        raise UserError(f"--seeds has no effect without the case {' or '.join(LONG_CASES)}")
    needs_peers = options.peers and {*CASES, *LONG_CASES, "headline"}.intersection(options.cases)
    if needs_peers and not all(map(importlib.util.find_spec, ("sb3_contrib", "tianshou", "cv2"))):
        packages = "sb3-contrib tianshou envpool opencv-python-headless, or use --no-peers"
        raise _missing_extra("timing the peers", "bench", packages)
    device = _pick_device(options.device)
    print(f"{_hardware_name(device)}, {_cores()} cores, torch {torch.__version__}.", end=" ")
    print("Peers run as their own docs set them up, in float32.")
    if not _has_bfloat16(device):
        print("This device has no native bfloat16, so there are no rows for it.")
    if short := [name for name in options.cases if name not in ("replay", *LONG_CASES)]:
        heading("case", "side", "threads", "steps/s (range)", "ratio", "peak GB", " / ".join(PARTS))
    for name in short:
        with ExitStack() as stack:
            bench = Bench(options, stack)
            if name in CASES:
                bench.matched(name)
            else:
                getattr(bench, name)()
    if long := [name for name in options.cases if name in LONG_CASES]:
        chores = " / ".join(CHORES)
        heading("case", "seed", "score", "steps", "seconds", chores, "their steps/s", "ratio")
    for name in long:
        with ExitStack() as stack:
            Bench(options, stack).long(name)
    if "replay" in options.cases:
        time_replay(device, rounds=50 * options.turns)


if __name__ == "__main__":
    with _plain_errors():
        main(sys.argv[1:])
