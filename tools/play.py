"""Evaluate a run's agent, and watch it in a window or record it.

    python tools/play.py RUN
    python tools/play.py RUN --best --video pong.gif --seconds 10

Beside the game, value agents show each action's Q-value or return distribution.
"""

import importlib.util
import os
import sys
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from common.checkpoints import read_checkpoint, read_config
from common.command_line import parse_options
from common.envs import MAX_EVAL_ENVS, Envs, evaluate
from common.errors import UserError, missing_extra, plain_errors
from common.run import describe_protocol
from common.spaces import Spec
from tools.display.watched import SeenEnough, Watched
from tools.scripts import ALGOS, import_script

import numpy as np
import torch
import tyro


@dataclass
class Options:
    run: tyro.conf.Positional[Path]  # a run's folder, or a .pt file in one
    best: bool = False  # play the agent of the best evaluation, not the last one
    video: Path | None = None  # record to an .mp4 or .gif file, and open no window
    window: bool = True  # show the game, if there is a display
    seconds: float | None = None  # stop watching or recording after this much play
    episodes: int | None = None  # by default 1 when watching, and otherwise as many as the run's
    seed: int | None = None  # by default the run's, which repeats its final evaluation
    epsilon: float | None = None  # the chance of a random action; by default the run's
    env_id: str | None = None  # another env with the same spaces, such as ALE/Pong-v5
    env_kwargs: dict[str, Any] | None = None  # JSON; by default the run's
    script: str | None = None  # the .py file that trained the run, if it is your own copy


def check(options: Options) -> None:
    for flag, value, low, high in [
        ("--episodes", options.episodes, 1, np.inf),
        ("--seed", options.seed, 0, np.inf),
        ("--epsilon", options.epsilon, 0, 1),
        ("--seconds", options.seconds, 0.01, np.inf),
    ]:
        if value is not None and not low <= value <= high:
            raise UserError(f"{flag} must be from {low} to {high}, not {value}")
    if options.video and options.video.suffix.lower() not in (".mp4", ".gif"):
        raise UserError(f"--video must end in .mp4 or .gif, not {options.video}")
    if options.best and options.run.is_file():
        raise UserError("--best picks a file in a run's folder: give the folder")


def load(path: Path, algo: str, script: str | None) -> Any:
    folder = path if path.is_dir() else path.parent
    made_by = read_config(folder)["script"] if (folder / "config.json").exists() else algo
    if script is None and made_by not in ALGOS:
        raise UserError(f"this run was made by {made_by}.py: give that file with --script")
    module = import_script(script or made_by)
    if not hasattr(module, "load"):
        raise UserError(f"{script} has no load(path): give a copy of one of the scripts")
    try:
        return module.load(path)
    except Exception as error:
        if type(error).__name__ == "UserError":  # an exported file has a class of its own
            raise UserError(str(error)) from None
        raise


def wants_pictures(options: Options) -> bool:
    has_extra = all(map(importlib.util.find_spec, ("PIL", "imageio_ffmpeg", "pygame")))
    display = any(
        os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
    )
    if not options.video and options.window and not display and sys.platform == "linux":
        print("There is no display, so this only evaluates. --video records.", file=sys.stderr)
        options.window = False
    if (watching := bool(options.video or options.window)) and not has_extra:
        raise missing_extra("watching", "video", "pillow imageio-ffmpeg pygame-ce")
    if options.video:  # or pygame, which draws many envs, would look for a display
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    if options.seconds is not None and not watching:
        raise UserError("--seconds has no effect without a window or --video: leave it out")
    return watching


def play(options: Options) -> list[float]:
    """The episodes' scores, or none if --seconds cut them short."""
    check(options)
    path = options.run / "best.pt" if options.best else options.run
    saved = read_checkpoint(path)
    args, spec, step = saved["args"], Spec(**saved["spec"]), saved["step"]
    agent = load(path, saved.pop("algo"), options.script)
    watching = wants_pictures(options)
    env_id = options.env_id or args["env_id"]
    env_kwargs = args["env_kwargs"] if options.env_kwargs is None else options.env_kwargs
    seed = args["seed"] if options.seed is None else options.seed
    epsilon = args.get("eval_epsilon", 0.0) if options.epsilon is None else options.epsilon
    episodes = options.episodes or (1 if watching else args["eval_episodes"])
    if epsilon and not spec.discrete:
        raise UserError("--epsilon has no effect on Box actions: leave it out")
    torch.set_num_threads(1)

    with ExitStack() as stack:
        envs = (
            Watched(env_id, env_kwargs)
            if watching
            else Envs(env_id, num_envs=min(episodes, MAX_EVAL_ENVS), env_kwargs=env_kwargs)
        )
        stack.callback(envs.close)
        if envs.spec != spec:
            raise UserError(f"{env_id}'s spaces differ from the agent's: play {args['env_id']}")
        if isinstance(envs, Watched):
            from tools.display.screens import Video, Window

            screen = Video(options.video, envs.rate) if options.video else Window(env_id, envs.rate)
            envs.connect(agent, stack.enter_context(closing(screen)), options.seconds)
        print(f"{args['exp_name']} at step {step:,} on {env_id}: seed {seed}, epsilon {epsilon}")
        print(describe_protocol(envs.protocol) if envs.protocol else f"env kwargs: {env_kwargs}")
        try:
            return evaluate(agent.act, envs, episodes=episodes, seed=seed, epsilon=epsilon)
        except SeenEnough:
            return []


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, __doc__)
    if scores := play(options):
        print("scores:", *(f"{score:g}" for score in scores))
        print(f"mean {fmean(scores):.2f} over {len(scores)} episode(s)")
    if options.video:
        print(f"Wrote {options.video}", file=sys.stderr)


if __name__ == "__main__":
    with plain_errors():
        main(sys.argv[1:])
