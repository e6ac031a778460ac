"""Reading a command line with tyro: a tool's options, or a script's flags in their groups."""

import dataclasses
import difflib
import inspect
import io
import json
import re
import sys
from contextlib import suppress
from dataclasses import field, make_dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import tyro

from .errors import UserError
from .flags import PRESET, UNLESS_PRESET, ArgsT, Presets, build_args, check_types, flag_name


def _read_value(text: str, kind: Any) -> Any:
    """What can't be read stays text, for `check_types` to refuse by its flag's name."""
    with suppress(ValueError, ArithmeticError):
        if kind is int:  # 1e6 and 1_000_000 too
            whole = abs(number := Decimal(text)) < 2**63 and number == int(number)
            return int(number) if whole else text
        if get_origin(kind) is Literal:
            return {str(choice): choice for choice in get_args(kind)}.get(text, text)
        return float(text) if kind is float else json.loads(text)
    return text


def _value_rule(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
    kind = dict if info.type == dict[str, Any] | None else info.type  # which tyro would take apart
    metavar = {int: "INT", float: "FLOAT", dict: "JSON"}.get(get_origin(kind) or kind)
    if get_origin(info.type) is Literal:
        metavar = "{" + ",".join(map(str, get_args(info.type))) + "}"
    return metavar and tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar=metavar,
        instance_from_str=lambda words: _read_value(words[0], info.type),
        is_instance=lambda value: value is not None or kind is dict,
        str_from_instance=lambda value: [str(value)],
    )


def _run_tyro(form: Any, argv: list[str], description: str | None, flags: Any) -> Any:
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(_value_rule)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the help has Greek, which a pipe may not take
    parsed, unknown = tyro.cli(
        form,
        args=argv,
        description=description,
        registry=registry,
        config=(tyro.conf.OmitArgPrefixes,),
        return_unknown_args=True,
    )
    if unknown:
        known = [flag_name(entry.name) for entry in dataclasses.fields(flags)]
        close = difflib.get_close_matches(unknown[0].split("=")[0], known, n=1, cutoff=0.7)
        hint = f"did you mean {close[0]}?" if close else "see --help"
        raise UserError(f"unknown argument {unknown[0]}: {hint}")
    return parsed


def parse_options(cls: Any, argv: list[str], description: str | None) -> Any:
    """An instance of the dataclass `cls`, with each field held to its type."""
    check_types(options := _run_tyro(cls, argv, description, cls))
    return options


def _read_comments(cls: type) -> dict[str, tuple[str, str | None]]:
    """Each flag's group and help: the heading above it in the source, and the comment beside it.

    The script's own flags come first.
    """
    found: dict[str, tuple[str, str | None]] = {}
    pattern = r"^    (?:# ([A-Z][\w ]{0,24})$|(\w+): .*?(?:  # (.*))?$)"
    for base in reversed(cls.__mro__):
        group, own = "algorithm", {}
        with suppress(OSError, TypeError):  # `object` has no source
            for heading, name, comment in re.findall(pattern, inspect.getsource(base), re.M):
                group = heading.lower() or group
                if name in found:  # a shared flag with a default of the script's own
                    found[name] = found[name][0], comment or found[name][1]
                elif name:
                    own[name] = group, comment
        found = own | found
    return found


def _shown(entry: dataclasses.Field[Any], kind: Any, comment: str | None, presets: Presets) -> Any:
    """A flag as tyro shows it, with each preset's value in place of a default."""
    name, hint = entry.name, None
    default = field(default=entry.default, default_factory=entry.default_factory)
    if values := {key: preset[name] for key, preset in presets.items() if name in preset}:
        listed = ", ".join(f"{key}: {value}" for key, value in values.items())
        usual = UNLESS_PRESET.get(name, entry.default)
        everywhere = usual is PRESET or len(values) == len(presets)
        hint = f"({listed})" if everywhere else f"({listed}; else {usual})"
        default = field(default=next(iter(values.values())))
    elif name in UNLESS_PRESET:
        default = field(default=UNLESS_PRESET[name])
    options = tyro.conf.arg(help=comment, help_behavior_hint=hint)
    return name, Annotated[kind, options], default


def parse_args(cls: type[ArgsT], presets: Presets, argv: list[str]) -> ArgsT:
    """A script's `Args`, which remember the flags that were typed."""
    entries, comments = (
        {entry.name: entry for entry in dataclasses.fields(cls)},
        _read_comments(cls),
    )
    kinds = get_type_hints(cls, include_extras=True)
    groups: dict[str, list[Any]] = {}
    for name in filter(entries.get, comments | entries):
        group, comment = comments.get(name, ("algorithm", None))
        groups.setdefault(group, []).append(_shown(entries[name], kinds[name], comment, presets))
    groups.pop("not on the command line", None)
    parts: list[Any] = []
    for title, flags in groups.items():
        part = make_dataclass("Group", flags, kw_only=True, namespace={"__doc__": " "})
        parts.append((f"group{len(parts)}", Annotated[part, tyro.conf.arg(name=title)]))
    description = getattr(sys.modules.get(cls.__module__), "__doc__", None)
    parsed = _run_tyro(make_dataclass("Flags", parts), argv, description, cls)
    values = {name: x for part in vars(parsed).values() for name, x in vars(part).items()}
    typed = {word[2:].split("=")[0].replace("-", "_") for word in argv if word.startswith("--")}
    given = {name for name in values if name in typed or f"no_{name}" in typed}
    check_types(args := build_args(cls, {name: values[name] for name in given}, given), given)
    return args
