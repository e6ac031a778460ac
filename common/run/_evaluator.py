"""When a run evaluates, on which envs and seeds, and what follows from the score."""

import math
from contextlib import ExitStack, closing
from statistics import fmean
from typing import Any

from torch import Tensor

from ..envs import Envs, Episode, Step, play_episodes
from ..randomness import EVALUATION, TRIAL
from ._folder import Folder
from ._meter import Meter
from ._saver import Saver
from ._setup import Setup, eval_env_count
from ._stop import Stop

_TRIALS = 10  # single episodes per --eval-every, in a run with a score to stop at


class _CutShort(Exception):
    """The run was asked to stop during an evaluation."""


class Evaluator:
    """The first process's. Training is never disturbed."""

    def __init__(
        self, setup: Setup[Any], agent: Any, meter: Meter, stop: Stop, saver: Saver, folder: Folder
    ) -> None:
        self._setup, self._args, self._agent = setup, setup.args, agent
        self._meter, self._stop, self._saver, self._folder = meter, stop, saver, folder
        self._before = self._step = meter.step
        self._envs: dict[int, Envs] = {1: setup.envs} if setup.lends_env else {}  # by their count
        if setup.in_editor:
            count = eval_env_count(self._args.eval_episodes, self._args.num_envs, atari=False)
            self._envs[count] = setup.envs

    def between_steps(self) -> None:
        if not self._setup.lends_env:
            if self._is_due():
                self._periodic()
        elif 0 < 2 * self._args.eval_every < self._meter.step - self._step:
            self._meter.warn("a lone env evaluates between its episodes, and this one hasn't ended")

    def after(self, step: Step) -> None:
        """A run with one env evaluates on it, between two episodes."""
        if self._setup.lends_env and step.done[0] and self._is_due():
            with self._setup.envs.lent(step):
                self._periodic()

    def final(self) -> dict[str, Any]:
        """What result.json holds, or nothing if a signal cut the evaluation short."""
        if not self._envs:
            self._setup.envs.close()
        self._must_end = lambda: bool(self._stop.signal)
        if not (episodes := self._play(self._args.eval_episodes, self._args.seed, film=True)):
            return {}
        self._meter.close()
        if self._meter.step > self._meter.first_step and "losses/loss" not in self._meter.logged:
            self._meter.warn("the run ended before its first update: raise --total-timesteps")
        reason = self._stop.reason or "total_timesteps"
        self._report(episodes)
        return self._folder.write_result([episode.score for episode in episodes], reason)

    def _is_due(self) -> bool:
        args, self._before, self._step = self._args, self._step, self._meter.step
        if self._step >= args.total_timesteps or self._stop.is_wanted:
            return False
        trial = args.stop_at_return is not None and self._passed(
            math.ceil(args.eval_every / _TRIALS)
        )
        return trial or self._passed(args.eval_every)

    def _passed(self, every: int) -> bool:
        return every > 0 and self._step // every > self._before // every

    def _periodic(self) -> None:
        args, goal = self._args, self._args.stop_at_return
        self._saver.check_health()
        self._must_end = lambda: self._stop.is_wanted
        if not self._passed(args.eval_every):
            # Training scores lag the agent and evaluations are slow, so one episode decides
            # whether an early evaluation is worth its time.
            trial = self._play(1, (args.seed, TRIAL, self._step), film=False)
            if not trial or trial[0].score < goal:
                return
        episodes = self._play(args.eval_episodes, (args.seed, EVALUATION, self._step), film=True)
        if episodes and goal is not None and fmean(x.score for x in episodes) >= goal:
            self._stop.reason = "stop_at_return"  # not logged: it was picked for being high
        elif episodes and self._report(episodes):
            self._stop.reason = "on_evaluation"

    def _report(self, episodes: list[Episode]) -> bool:
        """Returns whether the user's hook asks to stop."""
        with self._meter.paused("checkpoints"):
            metrics = self._meter.report(episodes)
            self._folder.keep_if_best(self._agent, metrics["eval/episodic_return"])
            return bool(self._setup.hook and self._setup.hook(self._meter.step, metrics))

    def _act(self, obs: Tensor) -> Tensor:
        if self._must_end():
            raise _CutShort
        return self._agent.act(obs)

    def _play(self, episodes: int, seed: int | tuple[int, ...], *, film: bool) -> list[Episode]:
        args, setup = self._args, self._setup
        count = eval_env_count(episodes, args.num_envs, atari=bool(setup.envs.protocol))
        with self._meter.paused("evaluation"), ExitStack() as stack:
            if not setup.envs.protocol and count not in self._envs:
                count = eval_env_count(args.eval_episodes, args.num_envs, atari=False)
            if count not in self._envs:
                self._envs[count] = setup.make_envs(count, render=args.capture_video)
            envs, video = self._envs[count], None
            if film and args.capture_video:
                from ..extras.video import Video

                path = self._folder.path / f"videos/step-{self._meter.step}.mp4"
                video = stack.enter_context(closing(Video(path, envs.backend.facts.frame_rate)))
            stack.callback(self._agent.train)
            self._agent.eval()
            try:
                return play_episodes(
                    self._act,
                    envs,
                    episodes=episodes,
                    seed=seed,
                    epsilon=getattr(args, "eval_epsilon", 0.0),
                    max_steps=args.eval_max_steps,
                    film=video.show if video else None,
                )
            except _CutShort:
                return []
