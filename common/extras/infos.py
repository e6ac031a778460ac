"""What is logged of an episode's last info: `is_success`, and the keys of --log-info."""

from collections.abc import Callable
from contextlib import suppress
from statistics import fmean
from typing import Any

import numpy as np


def figures(
    infos: list[Any], group: str, keys: list[str], warn: Callable[[str], None]
) -> dict[str, float]:
    """The mean of each wanted KEY, and of each KEY/PART, over the infos that have it."""
    found, wanted = {}, ("is_success", "episodic_return", *keys)
    for key in dict.fromkeys(key for info in infos for key in info or ()):
        if key in wanted or str(key).split("/")[0] in wanted:
            with suppress(TypeError, ValueError):  # it is not one number
                values = (np.asarray(info[key]).item() for info in infos if key in (info or ()))
                found[f"{group}/{key}"] = fmean(map(float, values))
    for key in keys:
        if f"{group}/{key}" not in found:
            warn(f"--log-info: an episode's last info has no number under {key!r}")
    return found
