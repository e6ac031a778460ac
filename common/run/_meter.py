"""What a run measures and shows: its clock, metrics, episodes, progress bar and warnings."""

import math
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..distributed import process_count, process_rank
from ..envs import Envs, Episode, Step
from ..errors import RunError
from ..flags import RunArgs
from ..text import CONSOLE, say, show_number

_LOG_EVERY = 1000  # steps


class Meter:
    """Every process keeps its metrics, to notice a NaN. Only the first is opened, to log them."""

    def __init__(self) -> None:
        self.step = 0
        self.logged: dict[str, float] = {}  # the metrics as last written
        self.spent: dict[str, float] = defaultdict(float)  # seconds, by what paused training
        self.scores: deque[float] = deque(maxlen=100)  # of the latest training episodes
        self.train_return = -math.inf  # their mean, once there are 100
        self._began, self._earlier_seconds = time.monotonic(), 0.0
        self._latest: dict[str, Tensor | float] = {}
        self._warned: set[str] = set()
        self._bar: Any = None

    @property
    def minutes(self) -> float:
        """Since this command began."""
        return (time.monotonic() - self._began) / 60

    @property
    def seconds(self) -> float:
        """Since the run began, summed over its commands."""
        return self._earlier_seconds + time.monotonic() - self._began

    def start_from(self, saved: Mapping[str, Any]) -> None:
        self.step = self.first_step = self._logged_at = saved.get("step", 0)
        self._earlier_seconds, self._logged_time = saved.get("seconds", 0.0), time.monotonic()
        self.scores.extend(saved.get("scores", []))

    def open(self, args: RunArgs, envs: Envs, write: Callable[..., None]) -> None:
        """`write(step, values, flush=...)` logs."""
        self._args, self._envs, self._write = args, envs, write
        self._info_keys = list(dict.fromkeys(["is_success", *args.log_info]))
        say(
            f"{args.algo} on {args.env_id}: preset {args.preset}, {args.device}, {args.precision}, "
            f"{args.threads} thread(s), {process_count()} process(es), in {args.run_dir}"
        )
        for note in envs.backend.facts.notes:
            say(note)
        self._bar = tqdm(
            total=args.total_timesteps,
            initial=self.step,
            file=CONSOLE,
            unit="step",
            unit_scale=True,
            smoothing=0.05,
            miniters=1,
            mininterval=0.5 if sys.stderr.isatty() else 10,
            maxinterval=math.inf,
            dynamic_ncols=True,
        )
        self._opened_time = self._logged_time = time.monotonic()

    def close(self) -> None:
        if self._bar is not None:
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
        if self._bar is None:
            return
        for env in step.done.nonzero()[0].tolist():
            score, length = float(step.episode_return[env]), float(step.episode_length[env])
            self.scores.append(score)
            if len(self.scores) == 100 and self._args.stop_at_train_return is not None:
                self.train_return = fmean(self.scores)
            own = self._figures([step.info[env]] if isinstance(step.info, list) else [], "charts")
            values = {"charts/episodic_return": score, "charts/episodic_length": length}
            self._write(before + env + 1, own | values, flush=False)
        self._bar.update(max(0, min(self.step, self._args.total_timesteps) - before))

    def note(self, metrics: Mapping[str, Tensor | float]) -> None:
        self._latest.update(metrics)

    def write_if_due(self) -> None:
        if self.step // _LOG_EVERY > self._logged_at // _LOG_EVERY:
            self.write()
            self.advise()

    def write(self) -> None:
        """Read the noted metrics from the device, and log them. One that isn't finite raises."""
        values = {name: torch.as_tensor(x).item() for name, x in self._latest.items()}
        for name, value in values.items():
            if not math.isfinite(value):
                raise RunError(
                    f"{name} is {value} at step {self.step}: try a lower --learning-rate. "
                    "The last checkpoint is untouched"
                )
        self._latest = {}
        self.logged |= values
        now = time.monotonic()
        if self._bar is not None and self.step > self._logged_at:
            values["charts/SPS"] = (self.step - self._logged_at) / (now - self._logged_time + 1e-9)
            if self._envs.protocol:
                values["charts/frames"] = self.step * self._envs.protocol["frameskip"]
            self._write(self.step, values, flush=True)
            if recent := list(self.scores)[-16:]:
                self._bar.set_postfix_str(f"score {show_number(fmean(recent))}", refresh=False)
            if self._logged_at == self.first_step:
                self._bar.refresh()  # in a log file the next line would be ten seconds off
        self._logged_at, self._logged_time = self.step, now
        self.spent["logging"] += time.monotonic() - now

    def advise(self) -> None:
        """Say what the envs' observations lose, and whether workers would pay."""
        if self._bar is None:
            return
        envs, steps = self._envs, (self.step - self.first_step) / process_count()
        for key, doubt in envs.backend.doubts().items():
            self.warn(doubt, key)
        training = time.monotonic() - self._opened_time - sum(self.spent.values())
        could = envs.num_envs > 1 and not (envs.protocol or self._args.env_workers)
        could = could and not envs.spec.sensors
        if could and envs.waited > max(training / 2, 1e-3 * steps, 1):
            flag = f"--env-workers {min(envs.num_envs, 8)}"
            self.warn(f"most of the time goes to waiting for the envs: try {flag}", "workers")

    def report(self, episodes: list[Episode]) -> dict[str, float]:
        """Log an evaluation, and return its metrics."""
        score = fmean(episode.score for episode in episodes)
        metrics = self._figures([episode.info for episode in episodes], "eval")
        self._write(self.step, metrics := metrics | {"eval/episodic_return": score}, flush=True)
        line = f"step {self.step:,}: evaluation {show_number(score)} over {len(episodes)} episodes"
        if stale := sum(episode.cut == "stale" for episode in episodes):
            line += f", {stale} of them ended for showing nothing new"
        say(line)
        for episode in episodes:
            if episode.cut == "steps":
                self.warn(cut_warning(episode))
        return metrics

    def warn(self, message: str, key: str = "") -> None:
        if process_rank() == 0 and (key or message) not in self._warned:
            self._warned.add(key or message)
            say(f"warning: {message}")

    def _figures(self, infos: list[Any], group: str) -> dict[str, float]:
        """The mean of each of the user's own figures, over those last infos that have it."""
        figures = {}
        names = dict.fromkeys(str(key) for info in infos for key in info or ())
        parts = [
            x
            for x in names
            if "/" in x and x.split("/")[0] in (*self._info_keys, "episodic_return")
        ]
        for key in [*self._info_keys, *parts]:
            if values := [info[key] for info in infos if info and key in info]:
                with suppress(TypeError, ValueError):  # it is not one number
                    figures[f"{group}/{key}"] = fmean(float(np.asarray(x).item()) for x in values)
            if key in self._args.log_info and f"{group}/{key}" not in figures:
                self.warn(f"--log-info: an episode's last info has no number under {key!r}")
        return figures


def cut_warning(episode: Episode) -> str:
    return (
        f"an evaluation episode was cut at {episode.length:,} steps, and counts with its score so "
        "far: --eval-max-steps moves the cut"
    )
