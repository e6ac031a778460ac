"""Reading a run's folder to go on with it, and holding new flags to what it can change."""

import json
from typing import Any

from ..checkpoints import read_checkpoint, read_config
from ..distributed import process_count
from ..errors import UserError
from ..flags import ArgsT, Presets, apply_saved, build_args, flag_name, flag_values, given_flags
from ..text import say
from ..trust import TRACKING_FLAGS, check_received, is_own
from ._folder import run_folder
from ._logs import check_unlocked

_OF_ONE_COMMAND = ("run_dir", "resume", "origin", "max_minutes", "trust", "config", "on_evaluation")


def read_resumed(path: str, algo: str) -> list[dict[str, Any]]:
    """What each process needs to go on with a saved run."""
    folder = run_folder(path)
    check_unlocked(folder)  # a process that is still saving would outdate what is read here
    config = read_config(folder, algo)
    if not (folder / "checkpoint.pt").exists():
        raise UserError(f"{folder} has no checkpoint.pt: start it again, with its first command")
    saved = read_checkpoint(folder, algo)
    if "processes" not in saved:
        raise UserError(f"{folder}/checkpoint.pt holds only an agent: start a new run")
    if len(processes := saved.pop("processes")) != process_count():
        raise UserError(
            f"{folder} holds the envs' streams and replay of {len(processes)} process(es), which "
            f"can't be shared among {process_count()}: resume it with {len(processes)}"
        )
    shared = {"config": config, "is_own": is_own(folder, saved["args"])}
    return [saved | own | shared for own in processes]


def resumed_args(args: ArgsT, saved: dict[str, Any], presets: Presets) -> ArgsT:
    """The checkpoint's flags, then edits to config.json as if they were typed, then those typed."""
    cls, config, typed = type(args), saved["config"], given_flags(args)
    flags = flag_values(apply_saved(cls(), saved["args"], presets))
    as_written = json.loads(json.dumps(saved["args"] | flags))
    edits = {}
    for name, value in config["args"].items():
        if name not in as_written:
            raise UserError(f"config.json has {name!r}, which is not a flag of {cls.algo}")
        if value != as_written[name] and name not in _OF_ONE_COMMAND + TRACKING_FLAGS:
            edits[name] = value
    flags |= config.get("requested", {}) | ({} if config["args"].get("track") else {"track": False})
    if not saved["is_own"]:
        check_received(args.resume, flags, typed, trust=args.trust)
        flags |= {name: getattr(cls, name) for name in TRACKING_FLAGS}
        config.pop("id", None)
    if config["args"].get("track") and not flags["track"] and "track" not in typed:
        say(f"Nothing goes to W&B on the folder's word: add {flag_name('track')} for that")
    try:
        apply_saved(build_args(cls, edits, set(edits)), flags, presets)
    except UserError as error:
        raise UserError(f"config.json was edited, but {error}") from None
    values = edits | {name: getattr(args, name) for name in typed}
    return apply_saved(build_args(cls, values, set(values)), flags, presets)
