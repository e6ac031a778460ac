"""A flag's type says all that `common/` knows of it: its range, its limit and its traits."""

import dataclasses
import functools
import json
import math
import os
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np

from .errors import UserError


class Range(NamedTuple):
    low: float
    high: float = math.inf
    includes_low: bool = True


class Group(NamedTuple):
    title: str  # in --help, for this flag and those after it in its class


class Sets(NamedTuple):
    tensor: str  # whose first value the flag is, so that --init-from leaves it alone when typed


class Inherited(NamedTuple):
    default: Any  # in a run that starts from another's agent, with --init-from


RESUMABLE = "may change on --resume"
UNSAVED = "belongs to one command, and is never taken from a run or a file"
CODE = "can name code to run, so is not taken on a received file's word"
TRACKING = "sends data elsewhere, so is not taken on a received file's word"
PATH = "is saved as an absolute path, for a resume from another folder"
OBSERVATIONS = "counts observations that are in memory at once"
PER_ENV = "counts within each env"
_hints: Any = functools.cache(functools.partial(get_type_hints, include_extras=True))


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def kinds_of(cls: type) -> dict[str, Any]:
    """The type of each field of a dataclass that is a flag."""
    return {x.name: _hints(cls)[x.name] for x in dataclasses.fields(cls) if x.name != "passed"}


def traits_of(cls: type, name: str) -> list[Any]:
    """A flag that a script declares again keeps the traits that it inherits."""
    kinds = [_hints(base).get(name) for base in cls.__mro__]
    return [trait for kind in kinds for trait in getattr(kind, "__metadata__", ())]


def flags_with(cls: type, trait: str) -> list[str]:
    return [name for name in kinds_of(cls) if trait in traits_of(cls, name)]


def each_of(cls: type, kind: type) -> list[tuple[str, Any]]:
    """Each trait of that class, after its flag's name."""
    return [(name, x) for name in kinds_of(cls) for x in traits_of(cls, name) if type(x) is kind]


def check_values(cls: type, values: dict[str, Any]) -> dict[str, Any]:
    """The same values, held to their fields' types. A whole float such as 1e6 becomes an int."""
    return {name: _checked(flag_name(name), x, kinds_of(cls)[name]) for name, x in values.items()}


def _checked(flag: str, value: Any, kind: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        value = _checked(flag, value, parts[0])
        for limits in (part for part in parts if isinstance(part, Range)):
            _check_range(flag, value, *limits)
        return os.path.abspath(os.path.expanduser(value)) if PATH in parts and value else value
    if origin is Literal:
        wanted, valid = " or ".join(map(str, parts)), value in parts
    elif type(None) in parts:
        return value if value is None else _checked(flag, value, parts[0])
    elif origin is list:
        items = value if isinstance(value, list | tuple) else [value]
        return [_checked(flag, item, parts[0]) for item in items]
    elif origin is dict:
        wanted, valid = """a JSON object such as '{"gravity": -5.0}'""", False
        with suppress(TypeError, ValueError):  # it is saved with the run
            valid = isinstance(value, dict) and bool(json.dumps(value))
    elif kind in (int, float):
        wanted = "a whole number" if kind is int else "a finite number"
        value = value.item() if isinstance(value, np.generic) else value
        if valid := isinstance(value, int | float) and abs(value) < 1e308 and kind(value) == value:
            value = kind(value)
    elif kind is bool:
        wanted, valid = "true or false", not isinstance(value, str | list | dict)
    elif kind is str:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        wanted, valid = "text", isinstance(value, str)
    else:
        return value
    if not valid:
        raise UserError(f"{flag} must be {wanted}, not {value!r}")
    return value


def _check_range(flag: str, value: float, low: float, high: float, includes_low: bool) -> None:
    if value > high:
        raise UserError(f"{flag} must be at most {high:,}, not {value:,}")
    if value < low or (value == low and not includes_low):
        raise UserError(
            f"{flag} must be {'at least' if includes_low else 'above'} {low}, not {value}"
        )
