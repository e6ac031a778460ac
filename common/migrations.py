"""All that knows of older formats. tests/release/ has runs of each.

Format 1 kept statistics inside each network, under one of two sets of names. Format 2 has them in
the agent's scalers, and has moved a run's origin out of its flags.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn

from .spaces import RewardScaler, Scaler, Spec

# What a run did before each of these flags existed.
_LATER_FLAGS: dict[str, Any] = {
    **dict.fromkeys(["stop_at_train_return", "init_from", "eval_max_steps"]),
    **dict.fromkeys(["time_feature", "action_mask", "capture_video"], False),
    "wrappers": [],
    "log_info": [],
    "env_workers": 0,
    "channel_order": "auto",
}
_STATISTIC = r"(.*moments|.*torso)\.(mean|variance|epsilon|batches|zoom|offset|watched)"


def migrate(saved: dict[str, Any], parts: dict[str, Any] | None = None) -> dict[str, Any]:
    """A file's content in today's format. Given `parts`, its saved states as those take them."""
    if parts is not None:
        states = saved["parts"].items()
        return saved | {"parts": {name: _state(state, parts[name]) for name, state in states}}
    if saved["format"] == 1:
        flags = _LATER_FLAGS | saved["args"]
        origin = str(flags.pop("origin", ""))[:32]
        saved = {"scores": []} | saved | {"args": flags, "origin": origin}
        if spec := saved.get("spec"):
            extras = {x: spec.pop(x) for x in [*spec] if x not in Spec.__dataclass_fields__}
            spec["extras"] = {name: value for name, value in extras.items() if value}
    return saved


def _state(state: dict[str, Any], part: Any) -> dict[str, Any]:
    if isinstance(part, torch.optim.Optimizer):  # a schedule starts from each group's own rate
        for group, fresh in zip(state["param_groups"], part.param_groups, strict=True):
            group.setdefault("initial_lr", fresh["lr"])
    if not isinstance(part, nn.Module) or state.keys() == (own := part.state_dict()).keys():
        return state
    scalers = {key: x for key, x in part.named_modules() if isinstance(x, Scaler | RewardScaler)}
    if not scalers:  # its own statistics may have gained these since, which start with no effect
        return {key: x for key, x in own.items() if key.endswith((".zoom", ".epsilon"))} | state

    statistics: dict[bool, dict[str, Tensor]] = {False: {}, True: {}}  # of returns, or not
    weights = {}
    for key, tensor in state.items():
        if found := re.fullmatch(_STATISTIC, key):
            statistics["return" in found[1]][found[2]] = tensor
        else:
            weights[key] = tensor
    if not statistics[False]:
        return state
    # The networks have new names, but the same weights in the same order.
    names = [key for key in own if key.rpartition(".")[0] not in scalers]
    migrated = dict(zip([*names, *list(weights)[len(names) :]], weights.values(), strict=False))
    for name, scaler in scalers.items():
        buffers = _buffers(statistics[isinstance(scaler, RewardScaler)], scaler.state_dict())
        migrated |= {f"{name}.{key}": tensor for key, tensor in buffers.items()}
    return migrated


def _buffers(old: dict[str, Tensor], fresh: dict[str, Tensor]) -> dict[str, Tensor]:
    """A scaler's buffers, with which it computes what the old statistics did."""
    mean = old["mean"] if "mean" in old else -64 * old["offset"]
    new: dict[str, Any] = {
        "mean": mean,
        "batches": old.get("batches", old.get("watched")),
        "level": torch.tensor(4),
    }
    if "variance" in old and "watched" in old:
        new |= {"variance": old["variance"], "gain": (old["variance"] + 0.01).rsqrt()}
        new["clipped_gain"] = old.get("zoom", 0 * mean)
    elif "variance" in old and "clipped_gain" in fresh:
        gain = (old["variance"] + old.get("epsilon", 1e-8)).rsqrt()
        new |= {"variance": old["variance"], "clipped_gain": gain * (fresh["clipped_gain"] > 0)}
    return {key: new.get(key, x).reshape(x.shape).to(x) for key, x in fresh.items()}
