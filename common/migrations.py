"""All that knows of older formats. tests/release/ has runs of each.

Format 1 kept statistics inside each network, under one of two sets of names. Format 2 has them in
the agent's scalers. Those that format 1 had stopped or never kept are frozen.
"""

import math
import re
from typing import Any

import torch
from torch import Tensor, nn

from .spaces import RewardScaler, Scaler, Spec

# What a run did before each of these flags existed.
LATER_FLAGS: dict[str, Any] = {
    **dict.fromkeys(["stop_at_train_return", "init_from", "eval_max_steps"]),
    **dict.fromkeys(["time_feature", "action_mask", "capture_video"], False),
    **dict.fromkeys(["norm_head", "agreement"], False),
    **dict.fromkeys(["env_workers", "far_share", "recency"], 0),
    **{name: [] for name in ("wrappers", "log_info")},
    "channel_order": "auto",
}
_STATISTIC = r"(.*moments|.*torso)\.(mean|variance|epsilon|batches|zoom|offset|watched)"


def migrate(saved: dict[str, Any], parts: dict[str, Any] | None = None) -> dict[str, Any]:
    """A file's content in today's format. Given `parts`, its saved states as those take them."""
    if parts is not None:
        states = {x: _state(state, parts[x], parts["agent"]) for x, state in saved["parts"].items()}
        return saved | {"parts": states}
    if saved["format"] == 1:
        flags = LATER_FLAGS | saved["args"]
        origin = str(flags.pop("origin", ""))[:32]
        saved = {"scores": []} | saved | {"args": flags, "origin": origin}
        if spec := saved.get("spec"):
            extras = {x: spec.pop(x) for x in [*spec] if x not in Spec.__dataclass_fields__}
            spec["extras"] = {name: value for name, value in extras.items() if value}
    return saved


def _state(state: dict[str, Any], part: Any, agent: nn.Module) -> dict[str, Any]:
    if isinstance(part, torch.optim.Optimizer):
        if len(state["param_groups"]) == 1 < len(groups := part.param_groups):  # since split
            held = {id(weight) for group in groups for weight in group["params"]}
            order = [id(weight) for weight in agent.parameters() if id(weight) in held]
            places = [{"params": [order.index(id(x)) for x in group["params"]]} for group in groups]
            state = state | {"param_groups": [state["param_groups"][0] | x for x in places]}
        for group, fresh in zip(state["param_groups"], part.param_groups, strict=True):
            group.setdefault("initial_lr", fresh["lr"])  # where its schedule starts
    if not isinstance(part, nn.Module) or state.keys() == (own := part.state_dict()).keys():
        return state
    scalers = {key: x for key, x in part.named_modules() if isinstance(x, Scaler | RewardScaler)}
    statistics: dict[bool, dict[str, Tensor]] = {False: {}, True: {}}  # of returns, or not
    weights = {}
    for key, tensor in state.items():
        if found := re.fullmatch(_STATISTIC, key):
            statistics["return" in found[1]][found[2]] = tensor
        elif key != "atoms":  # which now follow from the flags
            weights[key] = tensor
    if not (scalers and statistics[False]):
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
    if old.get("watched") == 0:  # it was saved before its first step
        return fresh
    new = {"batches": old.get("batches", torch.tensor(math.inf)), "level": torch.tensor(4)}
    if old:
        new["mean"] = mean = old["mean"] if "mean" in old else -64 * old["offset"]
    if "variance" in old:
        new["variance"] = variance = old["variance"] + old.get("epsilon", 1e-8)
        if "watched" in old:
            new |= {
                "gain": (old["variance"] + 0.01).rsqrt(),
                "clipped_gain": old.get("zoom", 0 * mean),
            }
        elif "scale" in fresh:
            new |= {
                "scale": (std := variance.sqrt()),
                "means": torch.tensor([mean, variance + mean**2, std, 1]),
            }
        elif "clipped_gain" in fresh:
            new["clipped_gain"] = variance.rsqrt() * (fresh["clipped_gain"] > 0)
    return {key: new.get(key, x).reshape(x.shape).to(x) for key, x in fresh.items()}
