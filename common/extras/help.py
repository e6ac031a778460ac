"""--help: a script's flags in their groups, the algorithm's own first, with the presets' values."""

import sys
from dataclasses import field, make_dataclass
from typing import Annotated, Any, Literal

import tyro
from tyro._docstrings import get_field_docstring

from ..command_line import run_tyro
from ..flags import PRESET, Presets, RunArgs, flag_values, networks_of, resolve
from ..spaces import SERVED_BY
from ..traits import Group, kinds_of, traits_of


def show_help(cls: type[RunArgs], presets: Presets) -> None:
    """Print it and exit. It offers only what this script takes."""
    kinds = kinds_of(cls) | {"network": Literal[networks_of(presets)]}
    if cls.actions not in SERVED_BY["masked"]:
        del kinds["action_mask"]
    groups: dict[str, list[Any]] = {"algorithm": []}
    title = ""
    for name, kind in kinds.items():
        title = title if name in kinds_of(RunArgs) else "algorithm"
        title = next((x.title for x in traits_of(cls, name) if isinstance(x, Group)), title)
        if title:
            groups.setdefault(title, []).append(_shown(cls, name, kind, presets))
    parts: list[Any] = []
    for title, flags in groups.items():
        part = make_dataclass("Group", flags, namespace={"__doc__": " "})
        parts.append((f"group{len(parts)}", Annotated[part, tyro.conf.arg(name=title)]))
    description = getattr(sys.modules.get(cls.__module__), "__doc__", None)
    run_tyro(make_dataclass("Flags", parts), ["--help"], description, cls)


def _shown(cls: type[RunArgs], name: str, kind: Any, presets: Presets) -> Any:
    """A field with the flag's comment, and each preset's value in place of a default."""
    default, hint = flag_values(cls())[name], None
    if default is PRESET:
        values = {key: resolve({name: PRESET}, row, {}, {})[name] for key, row in presets.items()}
        hint = "(" + ", ".join(f"{key}: {value}" for key, value in values.items()) + ")"
        default = next(iter(values.values()))
    options = tyro.conf.arg(help=get_field_docstring(cls, name, ()), help_behavior_hint=hint)
    return name, Annotated[kind, options], field(default_factory=lambda: default)
