"""When a run evaluates, and on which envs and seeds. Training is never disturbed."""

import math
from typing import Any

from torch import Tensor

from ..envs import MAX_EVAL_ENVS, Envs, evaluate
from ._setup import Setup
from ._signals import Signals
from ._state import EVALUATION, TRIAL, random_state, set_random_state

_TRIALS = 10  # single episodes per --eval-every, in a run with a score to stop at


class _CutShort(Exception):
    """A signal arrived during an evaluation."""


class Evaluator:
    """Scores come as a list of episodes, which is empty if there is no whole evaluation."""

    def __init__(self, setup: Setup[Any], agent: Any, signals: Signals, step: int) -> None:
        self._setup, self._args, self._agent, self._signals = setup, setup.args, agent, signals
        self._before = self._step = step
        self._envs: dict[int, Envs] = {}  # by their count

    def is_due(self, step: int) -> bool:
        """Whether `periodic` has anything to play, now that the run has got to `step`."""
        self._before, self._step = self._step, step
        every, trials = self._args.eval_every, self._args.stop_at_return is not None
        return self._passed(every) or (trials and self._passed(math.ceil(every / _TRIALS)))

    def periodic(self) -> list[float]:
        args = self._args
        if not self._passed(args.eval_every):
            # Training scores lag the agent and evaluations are slow, so one episode decides
            # whether an early evaluation is worth its time.
            trial = self._play(1, (args.seed, TRIAL, self._step))
            if not trial or trial[0] < args.stop_at_return:
                return []
        return self._play(args.eval_episodes, (args.seed, EVALUATION, self._step))

    def final(self) -> list[float]:
        return self._play(self._args.eval_episodes, self._args.seed)

    def close(self) -> None:
        for envs in self._envs.values():
            envs.close()

    def _passed(self, every: int) -> bool:
        return every > 0 and self._step // every > self._before // every

    def _act(self, obs: Tensor) -> Tensor:
        if self._signals.number:
            raise _CutShort
        return self._agent.act(obs)

    def _play(self, episodes: int, seed: int | tuple[int, ...]) -> list[float]:
        state, count = random_state(self._setup.device), min(episodes, MAX_EVAL_ENVS)
        if count not in self._envs:
            self._envs[count] = self._setup.make_envs(count)
        envs, epsilon = self._envs[count], getattr(self._args, "eval_epsilon", 0.0)
        self._agent.eval()
        try:
            return evaluate(self._act, envs, episodes=episodes, seed=seed, epsilon=epsilon)
        except _CutShort:
            return []
        finally:
            self._agent.train()
            set_random_state(state, self._setup.device)
