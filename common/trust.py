"""Whether a run's saved flags are the user's own word, or only a received file's."""

import glob
import hashlib
import json
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from .errors import UserError
from .flags import flag_name

TRACKING_FLAGS = ("track", "wandb_project_name", "wandb_entity")
_CODE_FLAGS = ("env_id", "env_kwargs", "wrappers")


def seal(folder: Path, flags: Mapping[str, Any]) -> str:
    """A run's `origin`. It depends on where the folder lies on this disk, which no sender knows."""
    status, sensitive = folder.stat(), [flags.get(name) for name in _CODE_FLAGS + TRACKING_FLAGS]
    facts = json.dumps([str(folder.resolve()), status.st_ino, status.st_uid, sensitive])
    return f"{hashlib.sha256(facts.encode()).hexdigest()[:32]}:{folder}"


def is_own(folder: Path, flags: Mapping[str, Any]) -> bool:
    """Whether this user made the run, in this very folder, with these flags."""
    with suppress(OSError, ValueError, TypeError):
        if hasattr(os, "getuid") and folder.stat().st_uid != os.getuid():
            return False
        if origin := flags.get("origin"):
            return str(origin)[:32] == seal(folder, flags)[:32]
        # Release 0.1 had no seal, but it named its events file by the time just before it wrote
        # config.json. A copy's ctime is the time of the copying, and can't be set.
        [events] = folder.glob("events.out.tfevents.*")
        delay = (folder / "config.json").stat().st_ctime - float(events.name.split(".", 3)[3])
        place = Path(flags.get("run_dir", ""))
        return -0.1 < delay < 2 and (
            folder.resolve().match(glob.escape(str(place))) or place.samefile(folder)
        )
    return False


def check_received(
    source: object, flags: Mapping[str, Any], typed: Collection[str], *, trust: bool
) -> None:
    """Refuse flags that would import a module or reach a file, unless the user typed them."""
    risky = {
        "env_id": ":" in str(flags.get("env_id")),
        "wrappers": flags.get("wrappers"),
        "env_kwargs": re.search(r"[:/\\]|\.[A-Za-z_]", " ".join(_texts(flags.get("env_kwargs")))),
    }
    for name, is_risky in risky.items():
        if is_risky and name not in typed and not trust:
            raise UserError(
                f"{source} was not made here, and its {flag_name(name)} {flags[name]} can run "
                "code: type that flag yourself, or add --trust (in Python, trust=True)"
            )


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _texts(item)]
    return [value] if isinstance(value, str) else []
