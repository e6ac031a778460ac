"""What a run measures and shows: its clock, metrics, episodes, progress bar and warnings."""

import math
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ..distributed import process_rank
from ..envs import Step
from ..errors import RunError
from ._logs import Logs, say

_LOG_EVERY = 1000  # steps


def describe_protocol(protocol: dict[str, Any]) -> str:
    return "Atari protocol: " + ", ".join(f"{key}={value}" for key, value in protocol.items())


class Meter:
    """Every process keeps its metrics, to notice a NaN. Only the first opens the logs."""

    def __init__(self) -> None:
        self.step = 0
        self.logged: dict[str, float] = {}  # the metrics as last written
        self.spent: dict[str, float] = defaultdict(float)  # seconds, by what paused training
        self._began, self._earlier_seconds = time.monotonic(), 0.0
        self._latest: dict[str, Tensor | float] = {}
        self._scores: deque[float] = deque(maxlen=16)
        self._warned: set[str] = set()
        self._logs: Logs | None = None

    @property
    def minutes(self) -> float:
        """Since this command began."""
        return (time.monotonic() - self._began) / 60

    @property
    def seconds(self) -> float:
        """Since the run began, summed over its commands."""
        return self._earlier_seconds + time.monotonic() - self._began

    def start_at(self, step: int, seconds: float) -> None:
        self.step = self.first_step = self._logged_at = step
        self._earlier_seconds, self._logged_time = seconds, time.monotonic()

    def open(self, folder: Path, logs: Logs, config: dict[str, Any]) -> None:
        args, self._logs, self._protocol = config["args"], logs, config["protocol"]
        say(
            f"{config['algo']} on {args['env_id']}: preset {args['preset']}, {args['device']}, "
            f"{args['precision']}, {args['threads']} thread(s), {config['processes']} process(es), "
            f"in {folder}"
        )
        if self._protocol:
            say(describe_protocol(self._protocol))
        if args["track"]:
            logs.track(config)
        self._total = args["total_timesteps"]
        self._bar = tqdm(
            total=self._total,
            initial=self.step,
            unit="step",
            unit_scale=True,
            smoothing=0.05,
            miniters=1,
            mininterval=0.5 if sys.stderr.isatty() else 10,
            maxinterval=math.inf,
            dynamic_ncols=True,
        )
        self._logged_time = time.monotonic()

    def close(self) -> None:
        if self._logs:
            self._bar.close()

    @contextmanager
    def paused(self, chore: str) -> Iterator[None]:
        """Keep a chore's time out of charts/SPS, which is the speed of training alone."""
        began = time.monotonic()
        yield
        self.spent[chore] += (took := time.monotonic() - began)
        self._logged_time += took

    def count(self, step: Step, steps: int) -> None:
        before, self.step = self.step, self.step + steps
        if self._logs:
            for env in step.done.nonzero()[0].tolist():
                score, length = float(step.episode_return[env]), float(step.episode_length[env])
                self._scores.append(score)
                values = {"charts/episodic_return": score, "charts/episodic_length": length}
                self._logs.write(before + env + 1, self.seconds, values)
            self._bar.update(max(0, min(self.step, self._total) - before))

    def note(self, metrics: Mapping[str, Tensor | float]) -> None:
        self._latest.update(metrics)

    def write_if_due(self) -> None:
        if self.step // _LOG_EVERY > self._logged_at // _LOG_EVERY:
            self.write()

    def write(self) -> None:
        """Read the noted metrics from the device, and log them. One that isn't finite raises."""
        values = {name: torch.as_tensor(x).item() for name, x in self._latest.items()}
        self._latest = {}
        for name, value in values.items():
            if not math.isfinite(value):
                raise RunError(
                    f"{name} is {value} at step {self.step}: try a lower --learning-rate. "
                    "The last checkpoint is untouched"
                )
        self.logged |= values
        now = time.monotonic()
        if self._logs and self.step > self._logged_at:
            values["charts/SPS"] = (self.step - self._logged_at) / (now - self._logged_time + 1e-9)
            if self._protocol:
                values["charts/frames"] = self.step * self._protocol["frameskip"]
            self._logs.write(self.step, self.seconds, values)
            self._logs.flush()
            if self._scores:
                self._bar.set_postfix_str(f"score {fmean(self._scores):.1f}", refresh=False)
            if self._logged_at == self.first_step:
                self._bar.refresh()  # in a log file the next line would be ten seconds off
        self._logged_at, self._logged_time = self.step, now
        self.spent["logging"] += time.monotonic() - now

    def report(self, scores: list[float]) -> None:
        assert self._logs
        self._logs.write(self.step, self.seconds, {"eval/episodic_return": fmean(scores)})
        self._logs.flush()
        say(f"step {self.step:,}: evaluation {fmean(scores):.1f} over {len(scores)} episodes")

    def warn(self, message: str) -> None:
        if process_rank() == 0 and message not in self._warned:
            self._warned.add(message)
            say(f"warning: {message}")
