"""One run: its flags, envs and step count, and when it logs, evaluates, saves and stops."""

import dataclasses
import math
import signal
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean
from typing import Any, Generic, Literal, Self, TypeVar, cast

import torch
from torch import Tensor
from tqdm import tqdm

from .atari import _atari_protocol, _describe_protocol
from .checkpoints import (
    _FORMAT,
    _on_cpu,
    _random_state,
    _read_checkpoint,
    _replacing,
    _restore,
    _seed_everything,
    _set_random_state,
    _write_json,
)
from .device import _check_compiler, _cores, _has_bfloat16, _pick_device, _tune_process
from .distributed import _deal, _gather, _join, _largest, _leave, _process_count, _rank
from .envs import Envs, Step, _env_seeds, _probe, evaluate
from .errors import RunError, UserError, _plain_errors
from .flags import (
    _HARDWARE,
    _apply_preset,
    _apply_saved,
    _ArgsT,
    _given,
    _parse,
    _Presets,
    _validate,
)
from .folder import _describe_run, _make_folder, _resume_command, _resumed, _run_folder, _script
from .logs import _Logs, _say
from .spaces import Spec, _check_actions

_LOG_EVERY = 1000  # steps
_MAX_EVAL_ENVS = 16
_TRIALS = 10  # single episodes per --eval-every, in a run with a score to stop at
_TRAINING, _EVALUATION, _LEARNER, _TRIAL = 1, 2, 3, 4  # separate random streams
_Function = TypeVar("_Function", bound=Callable[..., Any])


def main(train: Callable[[_ArgsT], Any], args_class: type[_ArgsT], presets: _Presets) -> None:
    """Read the command line and train. A mistake in it ends with a message, not a traceback."""
    with _plain_errors():
        train(_parse(args_class, presets, sys.argv[1:]))


class _Interrupted(Exception):
    """A signal arrived during an evaluation."""


class Run(Generic[_ArgsT]):
    """Use it in a `with` block: `start`, then `record` each step while `running`, then `finish`.

    Nothing is written before `start`, so a refused run leaves no folder.
    """

    args: _ArgsT  # with the preset, or the saved run's flags, filled in
    device: torch.device
    envs: Envs
    folder: Path  # from `start` on
    _saved: dict[str, Any]

    def __init__(
        self, args: _ArgsT, presets: _Presets, *, actions: Literal["discrete", "bounded", "any"]
    ) -> None:
        self.step = 0
        self.logged: dict[str, float] = {}  # the metrics as last written
        self._began = time.monotonic()
        self._earlier_seconds = 0.0
        self._metrics: dict[str, Tensor | float] = {}
        self._recent: deque[float] = deque(maxlen=16)
        self._best = -math.inf
        self._warned: set[str] = set()
        self._signal = 0  # written by the handler alone, so that none is lost
        self._stop_reason = "total_timesteps"
        self._eval_envs: dict[int, Envs] = {}  # by their count
        with ExitStack() as self._cleanup:
            if _join():
                self._cleanup.callback(_leave)
            self._leader = _rank() == 0
            self._set_up(args, presets, actions)
            self._cleanup = self._cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def progress(self) -> float:
        """The share of the run that is done, from 0 to 1."""
        return min(1.0, self.step / self.args.total_timesteps)

    def compile(self, function: _Function) -> _Function:
        """`function`, compiled whole if --compile is on, with CUDA graphs on a GPU."""
        if not self.args.compile:
            return function
        _check_compiler(self.device)
        torch.compiler.reset()  # or earlier runs would count toward the limit on recompiling
        mode = "reduce-overhead" if self.device.type == "cuda" else None
        return cast(_Function, torch.compile(function, fullgraph=True, dynamic=False, mode=mode))

    def start(self, *, agent: torch.nn.Module, **parts: Any) -> Tensor:
        """Name what a checkpoint holds, restore it if resuming, and return the first observations.

        Each part has `state_dict` and `load_state_dict`. Under torchrun the first process's is
        saved, unless the part sets `per_process`.
        """
        self._agent, self._parts = agent, {"agent": agent, **parts}
        _seed_everything(self.args.seed, _LEARNER, 1 + _rank())
        saved = self._saved or _deal(lambda: [{"parts": self._states(False)}] * _process_count())
        for name, state in (saved["parts"] | saved.get("own", {})).items():
            _restore(self._parts.get(name, torch.nn.Identity()), state, self.args.resume or name)
        if self._saved:
            self.step, self._earlier_seconds = saved["step"], saved["seconds"]
            _set_random_state(saved["random"], self.device)
        self._saved = {}
        self._logged_at = self._checked_at = self._first_step = self.step
        self.folder = Path(_deal(lambda: [str(self._open_folder())] * _process_count()))
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._cleanup.callback(
                    signal.signal, number, signal.signal(number, self._on_signal)
                )
        self._saved_time = self._logged_time = time.monotonic()
        if not self.args.resume:
            self._save()  # so that even a run killed at once can resume
        return self.envs.reset(seed=(self.args.seed, _TRAINING, _rank(), self.step))

    def running(self) -> bool:
        """Whether to go on. Evaluations and checkpoints happen here, between two steps."""
        args, now = self.args, time.monotonic()
        late = args.max_minutes is not None and now - self._began >= 60 * args.max_minutes
        over, reached = self.step >= args.total_timesteps, False
        if self.step // _LOG_EVERY > self._logged_at // _LOG_EVERY:
            self._write_metrics()
        if self._leader and not (over or late or self._signal) and args.eval_every:
            reached = self._evaluate_if_due()
        save = now - self._saved_time >= 60 * args.checkpoint_minutes
        agreed_signal, *decisions = _largest(self._signal, late, reached, save)
        late, reached, save = map(bool, decisions)
        if agreed_signal:
            self._save()
            self._exit_on_signal(agreed_signal)
        if reached or (late and not over):
            self._stop_reason = "stop_at_return" if reached else "max_minutes"
        elif save and not over:
            self._save()
        return not (over or late or reached)

    def due(self, interval: float) -> int:
        """How often an event that comes every `interval` steps falls in the step being taken."""
        after = self.step + self.envs.num_envs * _process_count()
        return math.floor(after / interval + 1e-9) - math.floor(self.step / interval + 1e-9)

    def record(self, step: Step) -> None:
        """Count one step of every env, and log the episodes that it ended."""
        before = self.step
        self.step += self.envs.num_envs * _process_count()
        if self._leader:
            for env in step.done.nonzero()[0].tolist():
                score, length = float(step.episode_return[env]), float(step.episode_length[env])
                self._recent.append(score)
                values = {"charts/episodic_return": score, "charts/episodic_length": length}
                self._logs.write(before + env + 1, self._seconds(), values)
            self._bar.update(max(0, min(self.step, self.args.total_timesteps) - before))

    def log(self, metrics: Mapping[str, Tensor | float]) -> None:
        """Note the latest values. They are read every 1,000 steps, so this waits for no device."""
        self._metrics.update(metrics)

    def warn(self, message: str) -> None:
        """Print a warning, once."""
        if self._leader and message not in self._warned:
            self._warned.add(message)
            _say(f"warning: {message}")

    def finish(self) -> dict[str, Any]:
        """Save, evaluate the last agent, and return what result.json holds."""
        self._save()
        result: dict[str, Any] = _deal(lambda: [self._write_result()] * _process_count())
        if not result:
            self._exit_on_signal(self._signal or signal.SIGINT)
        return result

    def _set_up(self, args: _ArgsT, presets: _Presets, actions: str) -> None:
        resume, algo = args.resume, args.algo
        self._saved = _deal(lambda: _resumed(resume, algo)) if resume else {}
        config = self._saved.get("config", {})
        if self._saved:
            args = _apply_saved(args, config["args"] | config["requested"], presets)
        else:
            spec = _probe(args.env_id, args.env_kwargs)
            _check_actions(args.algo, spec, actions)
            args = _apply_preset(args, presets, spec)
        _validate(args)
        if "total_timesteps" in _given(args) and args.total_timesteps < self._saved.get("step", 0):
            raise UserError(f"the run is at step {self._saved['step']}: raise --total-timesteps")
        protocol = _atari_protocol(args.env_id, args.env_kwargs)
        args.only_if(protocol is not None, "outside Atari", "terminal_on_life_loss")
        self._config = {
            "id": config.get("id", uuid.uuid4().hex[:12]),
            "protocol": protocol,
            "processes": _process_count(),
            "given": sorted(_given(args).union(config.get("given", []))),
            "requested": {name: getattr(args, name) for name in _HARDWARE},
        }

        self.args, self.device = args, _pick_device(args.device)
        pixels = args.network != "mlp"
        if args.precision == "auto":
            args.precision = "bfloat16" if pixels and _has_bfloat16(self.device) else "float32"
        args.device = str(self.device)
        args.threads = args.threads or (min(_cores(), 8) if pixels else 1)
        args.exp_name = args.exp_name or _script(args).stem
        args.terminal_on_life_loss &= protocol is not None
        _tune_process(self.device, args.threads)
        _seed_everything(args.seed, _LEARNER)
        self.envs = self._make_envs(args.num_envs)
        if self._saved and Spec(**self._saved["spec"]) != self.envs.spec:
            raise UserError(f"{args.env_id}'s spaces differ from the saved run's: start a new run")

    def _make_envs(self, count: int) -> Envs:
        envs = Envs(
            self.args.env_id,
            num_envs=count,
            env_kwargs=self.args.env_kwargs,
            terminal_on_life_loss=self.args.terminal_on_life_loss,
            device=self.device,
            threads=self.args.threads if self.device.type == "cpu" else None,
        )
        return self._cleanup.enter_context(closing(envs))

    def _open_folder(self) -> Path:
        args = self.args
        folder = _run_folder(args.resume) if args.resume else _make_folder(args)
        self._logs = self._cleanup.enter_context(closing(_Logs(folder, self.step)))
        args.run_dir = str(folder)
        config = _describe_run(args, self.device) | self._config
        _write_json(folder / "config.json", config)
        if self.step < args.total_timesteps:
            (folder / "result.json").unlink(missing_ok=True)
        try:
            self._best = _read_checkpoint(folder / "best.pt")["eval_return"]
        except UserError:
            self._best = -math.inf
        _say(
            f"{args.algo} on {args.env_id}: preset {args.preset}, {args.device}, {args.precision}, "
            f"{args.threads} thread(s), {_process_count()} process(es), in {folder}"
        )
        if protocol := config["protocol"]:
            _say(_describe_protocol(protocol))
        if args.track:
            self._logs.track(config)
        self._bar = tqdm(
            total=args.total_timesteps,
            initial=self.step,
            unit="step",
            unit_scale=True,
            smoothing=0.05,
            miniters=1,
            mininterval=0.5 if sys.stderr.isatty() else 10,
            maxinterval=math.inf,
            dynamic_ncols=True,
        )
        self._cleanup.callback(self._bar.close)
        return folder

    def _seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._began

    def _write_metrics(self) -> None:
        values = {name: torch.as_tensor(x).item() for name, x in self._metrics.items()}
        self._metrics = {}
        for name, value in values.items():
            if not math.isfinite(value):
                raise RunError(
                    f"{name} is {value} at step {self.step}: try a lower --learning-rate. "
                    "The last checkpoint is untouched"
                )
        self.logged |= values
        now = time.monotonic()
        if self._leader and self.step > self._logged_at:
            values["charts/SPS"] = (self.step - self._logged_at) / (now - self._logged_time + 1e-9)
            if self.envs.protocol:
                values["charts/frames"] = self.step * self.envs.protocol["frameskip"]
            self._logs.write(self.step, self._seconds(), values)
            self._logs.flush()
            if self._recent:
                self._bar.set_postfix_str(f"score {fmean(self._recent):.1f}", refresh=False)
            if self._logged_at == self._first_step:
                self._bar.refresh()  # in a log file the next line would be ten seconds off
        self._logged_at, self._logged_time = self.step, now

    def _check_health(self) -> None:
        self._write_metrics()
        if not all(weight.isfinite().all() for weight in self._agent.parameters()):
            raise RunError(
                f"an update made the weights NaN or infinite by step {self.step}: "
                "try a lower --learning-rate. The last checkpoint is untouched"
            )

    def _evaluate_if_due(self) -> bool:
        """Return whether an evaluation has reached the score to stop at."""
        args, before, goal = self.args, self._checked_at, self.args.stop_at_return
        self._checked_at = self.step
        if self.step // args.eval_every == before // args.eval_every:
            # Training scores lag the agent and evaluations are slow, so one episode decides
            # whether an early evaluation is worth its time.
            every = math.ceil(args.eval_every / _TRIALS)
            if goal is None or self.step // every == before // every:
                return False
            trial = self._evaluate(1, (args.seed, _TRIAL, self.step))
            if not trial or trial[0] < goal:
                return False
        if not (returns := self._evaluate(args.eval_episodes, (args.seed, _EVALUATION, self.step))):
            return False
        if goal is not None and fmean(returns) >= goal:
            return True  # not logged: it was picked for being high, and a fresh one follows
        self._report(fmean(returns))
        return False

    def _evaluate(self, episodes: int, seed: int | tuple[int, ...]) -> list[float]:
        """The scores, or none if a signal cut the evaluation short. Training is not disturbed."""
        self._check_health()

        def act(obs: Tensor) -> Tensor:
            if self._signal:
                raise _Interrupted
            return cast(Any, self._agent).act(obs)

        random_state, count = _random_state(self.device), min(episodes, _MAX_EVAL_ENVS)
        if count not in self._eval_envs:
            self._eval_envs[count] = self._make_envs(count)
        epsilon = getattr(self.args, "eval_epsilon", 0.0)
        self._agent.eval()
        try:
            return evaluate(
                act, self._eval_envs[count], episodes=episodes, seed=seed, epsilon=epsilon
            )
        except _Interrupted:
            return []
        finally:
            self._agent.train()
            _set_random_state(random_state, self.device)
            self._logged_time = time.monotonic()  # charts/SPS is the speed of training alone

    def _report(self, score: float) -> None:
        self._logs.write(self.step, self._seconds(), {"eval/episodic_return": score})
        self._logs.flush()
        _say(f"step {self.step:,}: evaluation {score:.1f} over {self.args.eval_episodes} episodes")
        if score >= self._best:
            self._best = score
            self._write("best.pt", parts={"agent": self._agent.state_dict()}, eval_return=score)
        self._logged_time = time.monotonic()

    def _write_result(self) -> dict[str, Any]:
        if not (returns := self._evaluate(self.args.eval_episodes, self.args.seed)):
            return {}
        self._bar.close()
        if self.step > self._first_step and "losses/loss" not in self.logged:
            self.warn("the run ended before its first update: raise --total-timesteps")
        self._report(fmean(returns))
        seconds = self._seconds()
        result = {
            "steps": self.step,
            "seconds": seconds,
            "steps_per_second": self.step / seconds,
            "stop_reason": self._stop_reason,
            "eval_return": fmean(returns),
            "eval_returns": returns,
            "eval_seeds": _env_seeds(self.args.seed, len(returns)),
        }
        _write_json(self.folder / "result.json", result)
        return result

    def _states(self, per_process: bool) -> dict[str, Any]:
        return {
            name: part.state_dict()
            for name, part in self._parts.items()
            if getattr(part, "per_process", False) == per_process
        }

    def _save(self) -> None:
        self._check_health()
        processes = _gather({"own": self._states(True), "random": _random_state(self.device)})
        if self._leader:
            self._logs.flush()
            self._write("checkpoint.pt", parts=self._states(False), processes=processes)
        self._saved_time = self._logged_time = time.monotonic()

    def _write(self, name: str, **content: Any) -> None:
        header = {
            "format": _FORMAT,
            "algo": self.args.algo,
            "args": dataclasses.asdict(self.args),
            "spec": dataclasses.asdict(self.envs.spec),
            "step": self.step,
            "seconds": self._seconds(),
        }
        with _replacing(self.folder / name) as file:
            torch.save(_on_cpu(header | content), file)

    def _on_signal(self, number: int, _: object) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C doesn't wait for the checkpoint
        self._signal = number

    def _exit_on_signal(self, number: int) -> None:
        if self._leader:
            self._bar.close()
            _say(
                f"Saved at step {self.step:,}. To go on: {_resume_command(self.args, self.folder)}"
            )
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
