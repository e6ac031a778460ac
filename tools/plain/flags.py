"""The flags: their types, the presets, and the command line."""

from __future__ import annotations

import argparse
import json
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

PRESET: Any = object()  # a flag's default when its value comes from the table PRESETS


@dataclass(kw_only=True)
class RunArgs:
    env_id: str = "CartPole-v1"  # a Gymnasium id, or my_module:NAME for your own
    env_kwargs: dict[str, Any] | None = None  # JSON, for its constructor
    num_envs: Count = PRESET  # envs that step together
    terminal_on_life_loss: bool = PRESET  # Atari: stop bootstrapping when a life is lost
    preset: str | None = None  # by default the one that suits the env
    seed: Whole = 1
    total_timesteps: Count = PRESET  # steps to train for, over all envs
    network: Literal["mlp", "tiny", "small", "nature"] = PRESET  # all but mlp are for Atari
    hidden_size: Count = PRESET  # units in a hidden layer
    eval_every: Whole = PRESET  # steps between evaluations; 0 evaluates only at the end
    eval_episodes: Count = 16  # episodes in each evaluation
    run_dir: str | None = None  # a new folder; by default runs/<env>__<algo>__<seed>__<time>
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = PRESET  # auto may be bfloat16 for images
    threads: Count | None = None  # torch's; by default 1 for vectors
    init_from = None  # an export always starts afresh

    def only_if(self, condition: bool, otherwise: str, *names: str) -> None:
        for name in () if condition else vars(self)["given"].intersection(names):
            raise UserError(f"--{name.replace('_', '-')} has no effect {otherwise}: leave it out")


def preset_table(*, preset: tuple[str, ...], **rows: tuple[Any, ...]) -> dict[str, dict[str, Any]]:
    return {key: {name: row[i] for name, row in rows.items()} for i, key in enumerate(preset)}


ArgsT = TypeVar("ArgsT", bound=RunArgs)
Count = Annotated[int, ("at least 1", lambda x: x >= 1)]
Whole = Annotated[int, ("at least 0", lambda x: x >= 0)]
Few = BatchSize = RolloutSteps = Exploring = Count
Interval = Annotated[float, ("at least 0.001", lambda x: x >= 0.001)]
Positive = Annotated[float, ("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, ("at least 0", lambda x: x >= 0)]
Share = Annotated[float, ("from 0 to 1", lambda x: 0 <= x <= 1)]
KindT = TypeVar("KindT")
Resumable = Annotated[KindT, "matters only where a run can resume"]
Sets = Inherited = str  # which matter only to --init-from


def Range(low: float, high: float = math.inf, includes_low: bool = True) -> tuple[str, Any]:
    rule = f"{'at least' if includes_low else 'above'} {low} and at most {high}"
    return rule, lambda x: low < x <= high or (includes_low and x == low)


class UserError(Exception):
    """A mistake in what was asked for. The message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def checked(name: str, value: Any, kind: Any) -> Any:
    """A flag's value, or the text that was typed for it, as its type `kind`."""
    flag, origin, parts = "--" + name.replace("_", "-"), get_origin(kind), get_args(kind)
    if type(None) in parts:
        return None if value in (None, "None") else checked(name, value, parts[0])
    if origin is Annotated:
        value = checked(name, value, parts[0])
        for rule, holds in (part for part in parts if isinstance(part, tuple)):
            require(holds(value), f"{flag} must be {rule}, not {value}")
    elif origin is Literal:
        require(value in parts, f"{flag} must be one of {parts}, not {value}")
    elif kind in (int, float) or (isinstance(value, str) and kind is not str):
        with suppress(TypeError, ValueError):  # what can't be read is refused below
            read = float(value) if kind in (int, float) else json.loads(value)
            value = int(read) if kind is int and read.is_integer() else read
        valid = isinstance(value, origin or kind) and (kind is not float or math.isfinite(value))
        require(valid, f"{flag} must be a valid {kind.__name__}, not {value}")
    return str(value) if kind is str else value


def apply_preset(args: ArgsT, presets: dict[str, Any], spec: Any) -> ArgsT:
    """`args`, with the preset's value for each flag that is still PRESET."""
    kind = "pixels" if spec.pixels else "control" if spec.discrete else "continuous"
    column = presets.get(f"{args.preset}/{kind}") or presets.get(args.preset or kind, {})
    suits = column and (column.get("network", args.network) != "mlp") == spec.pixels
    require(suits, f"there is no --preset {args.preset or kind} for this env: see PRESETS")
    column = {"terminal_on_life_loss": False, "precision": "auto"} | column  # if it has no row
    values = {name: column.get(name) if x is PRESET else x for name, x in vars(args).items()}
    kinds = get_type_hints(type(args), include_extras=True)
    filled = replace(args, **{name: checked(name, x, kinds[name]) for name, x in values.items()})
    require((filled.network != "mlp") == spec.pixels, f"--network {filled.network} can't read this")
    if spec.pixels and filled.network == "tiny":
        require(any("tiny" in x.values() for x in presets.values()), "there is no --network tiny")
    vars(filled)["given"] = {x for x in values if vars(args)[x] != getattr(type(args), x, None)}
    return filled


def main(train: Any, args_class: Any, presets: dict[str, Any]) -> None:
    """Read the command line and train. A mistake in it ends with a message, not a traceback."""
    parser = argparse.ArgumentParser(usage="%(prog)s [flags of Args]", allow_abbrev=False)
    kinds = get_type_hints(args_class, include_extras=True)
    for name, default in vars(args_class()).items():
        action: Any = argparse.BooleanOptionalAction if kinds[name] is bool else "store"
        shown = {key: x.get(name) for key, x in presets.items()} if default is PRESET else default
        parser.add_argument("--" + name.replace("_", "-"), action=action, help=f"default: {shown}")
    parsed, unknown = parser.parse_known_args()
    try:
        require(not unknown, f"this file has no {' '.join(unknown)}: see --help, or plainrl fork")
        typed = {name: text for name, text in vars(parsed).items() if text is not None}
        train(args_class(**{name: checked(name, x, kinds[name]) for name, x in typed.items()}))
    except UserError as error:
        parser.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130)
