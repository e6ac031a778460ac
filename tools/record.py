"""Save a run's play as a Minari data set, for gail.py or any other program to learn from.

    python tools/record.py RUN --out demos/pendulum --episodes 10

Observations are saved as the agent reads them: one flat vector, or an image with its planes first.
"""

import io
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from common.checkpoints import explaining_writes
from common.envs import Envs, Step, play_episodes
from common.envs.evaluation import CUT_WARNING
from common.errors import UserError, plain_errors, say, show_number
from common.extras.demos import require_minari
from common.flags import Range, Whole
from common.loading import read_checkpoint
from common.randomness import RECORDING
from common.run.setup import open_envs
from common.spaces import Reading, Spec
from tools.scripts import load_run, run_flags
from tools.scripts.options import parse_options

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor


@dataclass
class Options:
    run: tyro.conf.Positional[Path]  # a run's folder, or a .pt file in one, such as best.pt
    out: Path  # a new folder for the data set
    episodes: Annotated[int, Range(1, 10**6)] = 10  # whole episodes to save
    seed: Whole | None = None  # by default the run's; its evaluations' episodes are never repeated
    script: str | None = None  # the .py file that trained the run, if it is your own copy
    trust: bool = False  # let a run that wasn't made here name the env's code to import


def spaces_of(spec: Spec) -> tuple[gym.Space[Any], gym.Space[Any]]:
    """Without the time feature and the mask, which a reader adds for itself."""
    size = spec.obs_shape[0] - spec.time_feature - spec.mask_size
    seen: gym.Space[Any] = gym.spaces.Box(-np.inf, np.inf, (size,))
    if spec.pixels:
        seen = gym.spaces.Box(0, 255, spec.obs_shape, np.uint8)
    if spec.discrete and not spec.branches:
        return seen, gym.spaces.Discrete(spec.num_actions, start=spec.first_action)
    low = np.array(spec.action_low, np.float32).reshape(spec.action_shape)
    if spec.branches:
        sizes = np.reshape(spec.branches, spec.action_shape)
        return seen, gym.spaces.MultiDiscrete(sizes, start=low.astype(int))
    return seen, gym.spaces.Box(low, np.array(spec.action_high, np.float32).reshape(low.shape))


def recorded(agent: Any, envs: Envs, flags: dict[str, Any], count: int) -> Iterator[dict[str, Any]]:
    """Minari's arrays, by their paths within an episode, for `count` episodes of the first env."""
    spec, size = envs.spec, (spaces_of(envs.spec)[0].shape or ())[0]
    rows: list[tuple[Any, ...]] = []  # of the episode so far

    def watch(obs: Tensor, actions: Tensor, step: Step) -> None:
        ends = step.done[0] and step.terminal[0]  # a lost life ends nothing
        arrays = (x[0].numpy() for x in (obs, actions, step.next_obs))
        rows.append((*arrays, step.episode_return[0], ends))

    for index in range(count):
        rows.clear()
        [episode] = play_episodes(
            agent.act,
            envs,
            episodes=1,
            seed=(flags["seed"], RECORDING, index),
            epsilon=flags.get("eval_epsilon", 0.0),
            max_steps=flags["eval_max_steps"],
            watch=watch,
        )
        if episode.cut == "steps":
            say(f"warning: {CUT_WARNING.format(episode.length)}")
        before, actions, after, scores, ends = map(np.array, zip(*rows, strict=True))
        obs = np.concatenate([before, after[-1:]])
        masks = {"infos/action_mask": obs[:, -spec.mask_size :] > 0} if spec.mask_size else {}
        yield masks | {
            "observations": obs[:, :size],
            "actions": actions,
            "rewards": np.diff(scores, prepend=0),
            "terminations": ends,
            "truncations": (np.arange(len(ends)) == len(ends) - 1) & ~ends,
        }


class GuardedFile(io.FileIO):
    """Keeps the first error from writing until `check`, because HDF5 crashes if it meets one."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self.error: BaseException | None = None

    def write(self, data: Any) -> int:
        left = whole = memoryview(data).cast("B")
        with self._keeping_error():
            while left:
                left = left[super().write(left) :]
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        with self._keeping_error():
            return super().truncate(size)
        return 0

    def check(self) -> None:
        if self.error:
            raise self.error

    @contextmanager
    def _keeping_error(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyboardInterrupt) as error:
            self.error = self.error or error


def write_episodes(storage: Any, episodes: Iterable[dict[str, Any]], out: Path) -> list[float]:
    """Fill a new Minari storage, as its own writer would. Returns the episodes' scores."""
    import h5py

    scores, steps = [], 0
    with explaining_writes(out):
        file = GuardedFile(storage.data_path / "main_data.hdf5")
    with file:
        with h5py.File(file, "w", track_order=True) as groups:
            for index, episode in enumerate(episodes):
                with explaining_writes(out):
                    group = groups.create_group(f"episode_{index}")
                    group.attrs.update(id=index, total_steps=len(episode["rewards"]))
                    group.create_group("infos")
                    group.update(episode)
                    groups.flush()
                    file.check()
                scores.append(float(episode["rewards"].sum()))
                steps += len(episode["rewards"])
        with explaining_writes(out):
            file.check()
            os.fsync(file.fileno())
            totals = {"total_episodes": len(scores), "total_steps": steps}
            storage.update_metadata(totals | {"dataset_size": storage.get_size()})
    return scores


def record(options: Options) -> list[float]:
    """The episodes' scores. The data set appears whole, or not at all."""
    minari, out = require_minari("record"), options.out
    if out.exists() or out.is_symlink():
        raise UserError(f"{out} exists already: give --out a new folder")
    saved = read_checkpoint(options.run)
    typed = {} if options.seed is None else {"seed": options.seed}
    flags = run_flags(options.run, saved, typed, trust=options.trust)
    agent, spec = load_run(options.run, options.script, saved=saved), Spec(**saved["spec"])
    torch.set_num_threads(1)
    with closing(open_envs(flags, 1, reading=Reading.of(spec))) as envs:
        if envs.spec != spec:
            raise UserError(f"{flags['env_id']}'s spaces differ from the agent's: train it again")
        with explaining_writes(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(dir=out.parent.resolve())
        with scratch as folder:
            with explaining_writes(out):
                (whole := Path(folder, "set")).mkdir()
                storage = minari.dataset.minari_storage.MinariStorage.new(
                    whole / "data", *spaces_of(spec), jpeg_encoding=False
                )
                storage.update_metadata(
                    {
                        "dataset_id": f"{saved['algo']}-v0",
                        "algorithm_name": saved["algo"],
                        "minari_version": minari.__version__,
                        "description": f"Played on {flags['env_id']}, after {saved['step']} steps",
                    }
                )
            scores = write_episodes(storage, recorded(agent, envs, flags, options.episodes), out)
            with explaining_writes(out):
                whole.rename(out)
    return scores


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, __doc__)
    scores = record(options)
    say(f"Wrote {options.out}: {len(scores)} episode(s), mean {show_number(fmean(scores))}")


if __name__ == "__main__":
    with plain_errors():
        main(sys.argv[1:])
