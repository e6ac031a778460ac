"""`Run` conducts: it says when to log, evaluate, save and stop, and its parts do the work."""

import math
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean
from typing import Any, Generic, Literal, Self

from torch import Tensor, nn

from ..command_line import parse_args
from ..device import FunctionT, compile_for, tune_process
from ..distributed import (
    largest_over_processes,
    process_count,
    process_group,
    process_rank,
    share_from_leader,
)
from ..envs import Step
from ..errors import plain_errors
from ..flags import ArgsT, Presets
from ._evaluator import Evaluator
from ._folder import Folder, resume_command
from ._logs import say
from ._meter import Meter
from ._setup import Setup
from ._signals import Signals, exit_by_signal
from ._state import LEARNER, TRAINING, LearnerState, seed_generators


def main(train: Callable[[ArgsT], Any], args_class: type[ArgsT], presets: Presets) -> None:
    """Read the command line and train. A mistake in it ends with a message, not a traceback."""
    with plain_errors():
        train(parse_args(args_class, presets, sys.argv[1:]))


class Run(Generic[ArgsT]):
    """Use it in a `with` block: `start`, then `record` each step while `running`, then `finish`.

    Nothing is written before `start`, so a refused run leaves no folder.
    """

    args: ArgsT  # with the preset, or the saved run's flags, filled in
    folder: Path  # from `start` on

    def __init__(
        self, args: ArgsT, presets: Presets, *, actions: Literal["discrete", "bounded", "any"]
    ) -> None:
        self.meter, self._signals, self._stop_reason = Meter(), Signals(), "total_timesteps"
        self.logged = self.meter.logged  # the metrics as last written
        self._files: Folder | None = None  # in the first process alone
        with ExitStack() as stack:
            stack.enter_context(process_group())
            self._setup = setup = Setup(args, presets, actions)
            self.args, self.device = setup.args, setup.device
            tune_process(self.device, self.args.threads or 1)
            seed_generators(self.args.seed, LEARNER)
            self.envs = stack.enter_context(closing(setup.make_envs(self.args.num_envs)))
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def step(self) -> int:
        return self.meter.step

    @property
    def progress(self) -> float:
        """The share of the run that is done, from 0 to 1."""
        return min(1.0, self.step / self.args.total_timesteps)

    def compile(self, function: FunctionT) -> FunctionT:
        """`function`, compiled whole if --compile is on."""
        return compile_for(self.device, function) if self.args.compile else function

    def start(self, *, agent: nn.Module, **parts: Any) -> Tensor:
        """Name what a checkpoint holds, restore it if resuming, and return the first observations.

        Each part has `state_dict` and `load_state_dict`. Under torchrun the first process's is
        saved, unless the part sets `per_process`.
        """
        saved, self._setup.saved = self._setup.saved, {}
        self._state = LearnerState({"agent": agent, **parts}, self.args.seed, self.device)
        self._state.restore(saved, self.args.resume)
        self.meter.start_at(saved.get("step", 0), saved.get("seconds", 0.0))
        self.folder = share_from_leader(self._open_folder)
        self._cleanup.enter_context(self._signals.caught())
        self._evaluator = Evaluator(self._setup, agent, self._signals, self.step)
        self._cleanup.callback(self._evaluator.close)
        self._saved_at = self.meter.minutes
        if not saved:
            self._save()  # so that even a run killed at once can resume
        return self.envs.reset(seed=(self.args.seed, TRAINING, process_rank(), self.step))

    def running(self) -> bool:
        """Whether to go on. Evaluations and checkpoints happen here, between two steps."""
        args, minutes, reached = self.args, self.meter.minutes, False
        over, late = self.step >= args.total_timesteps, minutes >= (args.max_minutes or math.inf)
        self.meter.write_if_due()
        if self._files and not (over or late or self._signals.number):
            reached = self._evaluator.is_due(self.step) and self._evaluate()
        save = minutes - self._saved_at >= args.checkpoint_minutes
        signal, *decisions = largest_over_processes(self._signals.number, late, reached, save)
        late, reached, save = map(bool, decisions)
        if reached or (late and not over):
            self._stop_reason = "stop_at_return" if reached else "max_minutes"
        if signal or (save and not (over or late or reached)):
            self._save()
        if signal:
            raise self._stopped_by(signal)
        return not (over or late or reached)

    def due(self, interval: float) -> int:
        """How often an event that comes every `interval` steps falls in the step being taken."""
        after = self.step + self.envs.num_envs * process_count()
        return math.floor(after / interval + 1e-9) - math.floor(self.step / interval + 1e-9)

    def record(self, step: Step) -> None:
        """Count one step of every env, and log the episodes that it ended."""
        self.meter.count(step, self.envs.num_envs * process_count())

    def log(self, metrics: Mapping[str, Tensor | float]) -> None:
        """Note the latest values. They are read every 1,000 steps, so this waits for no device."""
        self.meter.note(metrics)

    def warn(self, message: str) -> None:
        """Print a warning, once."""
        self.meter.warn(message)

    def finish(self) -> dict[str, Any]:
        """Save, evaluate the last agent, and return what result.json holds."""
        self._save()
        if not (result := share_from_leader(self._conclude)):
            raise self._stopped_by(self._signals.number)
        return result

    def _open_folder(self) -> Path:
        self._files = Folder(self.args, self.envs.spec, self.meter, self._setup.config)
        return self._cleanup.enter_context(closing(self._files)).path

    def _check_health(self) -> None:
        self.meter.write()
        self._state.check_weights(self.step)

    def _save(self) -> None:
        self._check_health()
        with self.meter.paused("checkpoints"):
            content = self._state.gather()
            if self._files:
                self._files.write_checkpoint(content)
        self._saved_at = self.meter.minutes

    def _evaluate(self) -> bool:
        """Return whether the score to stop at is reached."""
        self._check_health()
        with self.meter.paused("evaluation"):
            scores, goal = self._evaluator.periodic(), self.args.stop_at_return
        if scores and goal is not None and fmean(scores) >= goal:
            return True  # not logged: it was picked for being high, and a fresh one follows
        self._report(scores)
        return False

    def _report(self, scores: list[float]) -> None:
        if scores and self._files:
            with self.meter.paused("checkpoints"):
                self.meter.report(scores)
                self._files.keep_if_best(self._state.agent, fmean(scores))

    def _conclude(self) -> dict[str, Any]:
        with self.meter.paused("evaluation"):
            scores = self._evaluator.final()
        if not (scores and self._files):
            return {}
        self.meter.close()
        if self.step > self.meter.first_step and "losses/loss" not in self.logged:
            self.warn("the run ended before its first update: raise --total-timesteps")
        self._report(scores)
        return self._files.write_result(scores, self._stop_reason)

    def _stopped_by(self, signal: int) -> BaseException:
        if self._files:
            self.meter.close()
            say(f"Saved at step {self.step:,}. To go on: {resume_command(self.args, self.folder)}")
        return exit_by_signal(signal)
