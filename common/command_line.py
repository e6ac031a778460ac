"""Reading a command line with tyro."""

import difflib
import io
import json
import sys
from contextlib import suppress
from dataclasses import make_dataclass
from decimal import Decimal
from typing import Any, Literal, get_args, get_origin

import tyro

from .errors import UserError
from .flags import ArgsT, Presets
from .traits import check_values, flag_name, kinds_of


def _read_value(text: str, kind: Any) -> Any:
    """What can't be read stays text, for `check_values` to refuse by its flag's name."""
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


def run_tyro(form: Any, argv: list[str], description: str | None, cls: type) -> Any:
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(_value_rule)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the help has Greek, which a pipe may not take
    options: Any = {"registry": registry, "config": (tyro.conf.OmitArgPrefixes,)}
    parsed, unknown = tyro.cli(
        form, args=argv, description=description, return_unknown_args=True, **options
    )
    if unknown:
        known = map(flag_name, kinds_of(cls))
        close = difflib.get_close_matches(unknown[0].split("=")[0], known, n=1, cutoff=0.7)
        hint = f"did you mean {close[0]}?" if close else "see --help"
        raise UserError(f"unknown argument {unknown[0]}: {hint}")
    return parsed


def parse_args(cls: type[ArgsT], presets: Presets, argv: list[str]) -> ArgsT:
    """A script's `Args`, with just the flags that were typed."""
    if {"-h", "--help"}.intersection(argv):
        from .extras.help import show_help

        show_help(cls, presets)
    typed = {word[2:].split("=")[0].replace("-", "_") for word in argv if word.startswith("--")}
    form = [  # a switch needs a default, which `--flag` or `--no-flag` then replaces
        (name, kind, False if bool in (kind, *get_args(kind)[:1]) else tyro.MISSING)
        for name, kind in kinds_of(cls).items()
        if {name, f"no_{name}"} & typed
    ]
    args = cls(**check_values(cls, vars(run_tyro(make_dataclass("Flags", form), argv, "", cls))))
    vars(args)["from_command_line"] = True
    return args
