"""Whether a run's saved flags are the user's own word, or only a received file's."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import UserError, say
from ..flags import Flags, RunArgs
from ..run.folder import seal
from ..traits import CODE, TRACKING, flag_name, flags_with


def is_own(folder: Path, saved: dict[str, Any]) -> bool:
    """Whether this user made the run, in this very folder, with the flags in `saved`."""
    with suppress(OSError, ValueError, TypeError):
        owned = not hasattr(os, "getuid") or folder.stat().st_uid == os.getuid()
        return owned and saved.get("origin") == seal(folder, saved["args"])
    return False


def vouched(source: object, flags: Flags, typed: Flags, *, may_track: bool = False) -> Flags:
    """A received file's flags, which send nothing, and name no code that the user hasn't."""
    for name in flags_with(RunArgs, CODE):
        if _may_run_code(name, flags.get(name)) and name not in typed and not typed.get("trust"):
            raise UserError(
                f"{source} was not made here, and its {flag_name(name)} {flags[name]} can run "
                "code: type that flag yourself, or add --trust (in Python, trust=True)"
            )
    if may_track:
        return flags
    if flags.get("track") and "track" not in typed:
        say(f"Nothing goes to W&B on the word of {source}: add --track for that")
    return {name: x for name, x in flags.items() if name not in flags_with(RunArgs, TRACKING)}


def _may_run_code(name: str, value: Any) -> bool:
    if isinstance(value, dict):  # the env may import a module or open a file that it is given
        return bool(re.search(r"[:/\\]|\.[A-Za-z_]", " ".join(_texts(value))))
    return ":" in str(value) if name == "env_id" else bool(value)


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _texts(item)]
    return [value] if isinstance(value, str) else []
