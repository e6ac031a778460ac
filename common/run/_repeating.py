"""Flags from a file: --config, or a run's saved flags given to `Args` whole."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoints import read_config, read_json
from ..command_line import parse_args
from ..errors import UserError
from ..flags import Presets, RunArgs, flag_values, given_flags
from ..text import say
from ..trust import TRACKING_FLAGS, check_received, is_own

_NEVER_REPEATED = ("run_dir", "resume", "origin", "trust", "config", "on_evaluation")


class Repeated(NamedTuple):
    values: dict[str, Any]  # every flag that beats the preset
    typed: set[str]  # those that must have an effect
    labels: set[str]  # those that the first run's user typed


def _read_flags(path: Path, args: RunArgs, presets: Presets) -> tuple[dict[str, Any], Any]:
    """The file's flags, and all of its content if it is a run's config.json."""
    if path.suffix.lower() != ".json":
        try:
            lexer = shlex.shlex(path.read_text(encoding="utf-8-sig"), posix=True)
            lexer.whitespace_split, lexer.escape = True, ""  # a backslash may be in a Windows path
            words = [word for word in lexer if word != "\\"]  # or join two lines
            parsed = parse_args(type(args), presets, words)
        except (OSError, ValueError, UserError) as error:
            raise UserError(f"--config {path} must be JSON, or flags as typed: {error}") from None
        return {name: getattr(parsed, name) for name in given_flags(parsed)}, None
    if "format" not in (content := read_json(path)):
        return {key.lstrip("-").replace("-", "_"): value for key, value in content.items()}, None
    config = read_config(path, args.algo)
    device = config.get("requested", {}).get("device", "auto")
    return config["args"] | {"device": device}, config


def _own_record(args: RunArgs) -> tuple[bool, set[str]]:
    """Whether `Args(**config["args"])` come from a run of the user's, and which were added."""
    folder = Path(str(args.origin)[33:] if args.origin else args.run_dir or "")
    own = False
    with suppress(UserError):
        saved = read_config(folder)["args"]
        own = saved.get("origin") == args.origin and is_own(folder, saved)
    in_place = Path(args.run_dir or "") == folder and (
        args.origin or (folder / "config.json").exists()
    )
    added = {"trust", "on_evaluation"} | (set() if in_place else {"run_dir"})
    if args.resume and (in_place or not args.run_dir):
        added.add("resume")
    return own, added & given_flags(args)


def repeat(args: RunArgs, presets: Presets) -> Repeated:
    """A file is trusted no more than a received folder, unless it lies in a run of the user's."""
    known, typed = flag_values(args), given_flags(args)
    if args.config:
        path = Path(args.config, "config.json") if Path(args.config).is_dir() else Path(args.config)
        source, (flags, config) = str(path), _read_flags(path, args, presets)
        own = config is not None and is_own(path.parent, flags)
    else:
        source, flags, config = "the run that these Args come from", known, {}
        own, typed = _own_record(args)
    if unknown := flags.keys() - known.keys():
        raise UserError(f"{source} has {min(unknown)!r}, which is not a flag of {args.algo}")

    if not own:
        check_received(source, flags, typed, trust=args.trust)
    # --trust can vouch for a file of flags, but not for another run's account on W&B.
    dropped = () if own or (config is None and args.trust) else TRACKING_FLAGS
    if dropped and flags.get("track") and "track" not in typed:
        say(f"Nothing goes to W&B on the word of {source}: use --config with --track for that")
    if config is None and (wrong := flags.keys() & _NEVER_REPEATED):
        raise UserError(f"{source} can't set {min(wrong)}: type that flag yourself")
    flags = {name: x for name, x in flags.items() if name not in (*_NEVER_REPEATED, *dropped)}
    labels = set(flags) if config is None else set(config.get("given", [])) & flags.keys()
    if config and "preset" in typed and args.preset != flags.get("preset"):
        flags = {name: flags[name] for name in labels}  # the rest came from the old preset
    values = flags | {name: known[name] for name in typed - {"config"}}
    return Repeated(values, typed | (labels if config is None else set()), labels)
