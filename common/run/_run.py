"""`Run` conducts: it says when to log, evaluate, save and stop, and its parts do the work."""

import math
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, cast

from torch import Tensor, nn

from ..command_line import parse_args
from ..device import explain_no_memory, tuned_process
from ..distributed import process_count, process_group, process_rank, share_from_leader
from ..envs import Step
from ..errors import plain_errors
from ..flags import ArgsT, Presets
from ..randomness import LEARNER, TRAINING, seed_generators
from ._evaluator import Evaluator
from ._folder import Folder
from ._meter import Meter
from ._saver import Saver
from ._scripts import Actions
from ._setup import Setup
from ._stop import Stop, exit_by_signal

_FunctionT = TypeVar("_FunctionT", bound=Callable[..., Any])


def main(train: Callable[[ArgsT], Any], args_class: type[ArgsT], presets: Presets) -> None:
    """Read the command line and train. A mistake in it ends with a message, not a traceback."""
    with plain_errors():
        train(parse_args(args_class, presets, sys.argv[1:]))


class Run(Generic[ArgsT]):
    """Use it in a `with` block: `start`, then `record` each step while `running`, then `finish`.

    Nothing is written before `start`, so a refused run leaves no folder. After it, an exception
    that leaves the block saves the run first.
    """

    args: ArgsT  # with the preset, or the saved run's flags, filled in
    folder: Path  # from `start` on

    def __init__(
        self, args: ArgsT, presets: Presets, *, actions: Actions, plays: bool = True
    ) -> None:
        """If others play for it, `envs` has one env, as a sample of the --num-envs they step."""
        self.meter, self._on_step = Meter(), args.on_step
        self.updates: list[Callable[..., Any]] = []
        self.logged = self.meter.logged  # the metrics as last written
        self._saver: Saver | None = None
        self._evaluator: Evaluator | None = None  # in the first process alone
        self._cleanup = ExitStack()
        with ExitStack() as undo:
            undo.push(self._cleanup)
            self._cleanup.enter_context(process_group(args.device))
            self._setup = setup = Setup(args, presets, actions, self._cleanup, plays)
            self.args, self.device, self.envs = setup.args, setup.device, setup.envs
            tf32 = setup.config["requested"]["precision"] != "float32"
            self._cleanup.enter_context(tuned_process(self.device, self.args.threads or 1, tf32))
            self._stop = Stop(self.args, self.meter)
            seed_generators(self.args.seed, LEARNER)
            undo.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            if error and self._saver:
                asked = bool(self._stop.signal) and not isinstance(error, Exception)
                self._saver.leave(error, asked=asked)
        finally:
            self._cleanup.__exit__(kind, error, traceback)
        explain_no_memory(error)

    @property
    def step(self) -> int:
        return self.meter.step

    @property
    def progress(self) -> float:
        """The share of the run that is done, from 0 to 1."""
        return min(1.0, self.step / self.args.total_timesteps)

    def compile_update(self, function: _FunctionT) -> _FunctionT:
        """After `start`: with --compile, all of `function` as one graph. See `CompiledUpdate`."""
        assert self._saver, "call start() first"
        self.updates.append(function)
        if not self.args.compile:
            return function
        from ..extras.compiling import CompiledUpdate

        return cast(_FunctionT, CompiledUpdate(function, self.device, self._saver.parts.values()))

    def start(self, *, agent: nn.Module, **parts: Any) -> Tensor:
        """Name what a checkpoint holds, restore it if resuming, and return the first observations.

        Each part has `state_dict` and `load_state_dict`. Under torchrun the first process's is
        saved, unless the part sets `per_process`.
        """
        self._saver = saver = Saver(self._setup, {"agent": agent, **parts}, self.meter)

        def open_folder() -> Path:
            saver.folder = folder = Folder(self.args, self.envs, self.meter, self._setup.config)
            self._cleanup.push(folder.close)
            self._evaluator = Evaluator(self._setup, agent, self.meter, self._stop, saver, folder)
            return folder.path

        self.folder = share_from_leader(open_folder)
        self._cleanup.enter_context(self._stop.catching_signals())
        if saver.step is None:
            saver.save()  # so that even a run killed at once can resume
        return self.envs.reset(seed=(self.args.seed, TRAINING, process_rank(), self.step))

    def running(self) -> bool:
        """Whether to go on. Evaluations and checkpoints happen here, between two steps."""
        assert self._saver, "call start() first"
        if self._on_step:
            self._on_step(self)
        self.meter.write_if_due()
        if self._evaluator:
            self._evaluator.between_steps()
        signal, save = self._stop.agree(self._saver.is_due)
        if (over := self.step >= self.args.total_timesteps) and self._stop.reason == "max_minutes":
            self._stop.reason = ""
        ending = over or bool(self._stop.reason)
        if signal or (save and not ending):
            self._saver.save()
        if signal:
            raise exit_by_signal(signal)
        return not ending

    def stopping(self) -> bool:
        """Whether `running` is about to say no, so that a long rollout or update can end early."""
        return bool(self._stop.agree()[0] or self._stop.reason)

    def due(self, interval: float) -> int:
        """How often an event that comes every `interval` steps falls in the step being taken."""
        after = self.step + self.args.num_envs * process_count()
        return math.floor(after / interval + 1e-9) - math.floor(self.step / interval + 1e-9)

    def record(self, step: Step) -> None:
        """Count one step of every env, and log the episodes that it ended."""
        self.meter.count(step, self.args.num_envs * process_count())
        if self._evaluator:
            self._evaluator.after(step)

    def log(self, metrics: Mapping[str, Tensor | float]) -> None:
        """Note the latest values. They are read every 1,000 steps, so this waits for no device."""
        self.meter.note(metrics)

    def warn(self, message: str) -> None:
        """Print a warning, once."""
        self.meter.warn(message)

    def finish(self) -> dict[str, Any]:
        """Save, evaluate the last agent, and return what result.json holds."""
        assert self._saver, "call start() first"
        self._saver.save()
        self.meter.advise()
        if not (result := share_from_leader(lambda: self._evaluator and self._evaluator.final())):
            raise exit_by_signal(self._stop.signal)
        return result
