"""Print one Python file that holds a script and what it needs of common/, or write a run as ONNX.

    python tools/export.py fqf > my_fqf.py
    python tools/export.py RUN --onnx policy.onnx

The Python file lists its dependencies in a PEP 723 header, and runs without plainrl.
"""

import ast
import graphlib
import sys
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from common.command_line import parse_options
from common.errors import UserError, plain_errors
from tools.deployment.onnx import write_onnx
from tools.scripts import ROOT, load_run, script_path
from tools.scripts.package import project
from tools.scripts.source import Piece, Source, module_of, read_source, renamed

import tyro


@dataclass
class Options:
    algo: tyro.conf.Positional[str]  # a script's name, the path of your own copy, or a run
    onnx: Path | None = None  # write the run's policy to this file
    script: str | None = None  # the .py file that trained the run, if it is your own copy


def import_lines(sources: list[Source], used: set[str], *, standard: bool) -> str:
    """The sources' imports that are used, merged: the standard library's, or all the others."""
    plain: set[str] = set()
    members: dict[str, set[str]] = {}
    for node in (node for source in sources for node in source.imports):
        for alias in node.names:
            module = module_of(node) if isinstance(node, ast.ImportFrom) else alias.name
            bound = alias.asname or alias.name.split(".")[0]
            wanted = bound in used or node in sources[-1].imports
            if wanted and (module.split(".")[0] in sys.stdlib_module_names) == standard:
                if isinstance(node, ast.ImportFrom):
                    members.setdefault(module, set()).add(ast.unparse(alias))
                else:
                    plain.add(f"import {ast.unparse(alias)}\n")
    lines = [f"from {key} import {', '.join(sorted(members[key]))}\n" for key in sorted(members)]
    return "".join(sorted([*sorted(plain), *lines], key=lambda line: "__future__" not in line))


def header() -> str:
    lines = [
        "/// script",
        f'requires-python = "{project()["requires-python"]}"',
        "dependencies = [",
    ]
    lines += [*(f'    "{package}",' for package in project()["dependencies"]), "]", "///"]
    return "".join(f"# {line}\n" for line in lines)


def read_common() -> dict[str, Source]:
    """The modules of common/, each after those that it imports from."""
    files = sorted((ROOT / "common").rglob("*.py"))
    modules = {file.relative_to(ROOT).as_posix(): read_source(file) for file in files}
    homes = {name: key for key, source in modules.items() for name in defined(source.pieces)}
    graph = {key: sorted(homes[name] for name in source.needs) for key, source in modules.items()}
    return {key: modules[key] for key in graphlib.TopologicalSorter(graph).static_order()}


def defined(pieces: list[Piece]) -> set[str]:
    return set[str]().union(*(piece.defines for piece in pieces))


def export(algo: str) -> str:
    path, common = script_path(algo), read_common()
    script, start_up = read_source(path), common.pop("common/__init__.py")
    pieces = [piece for source in common.values() for piece in source.pieces]
    if missing := script.needs - defined(pieces):
        raise UserError(f"{path} imports {min(missing)}, which plainrl's common/ doesn't have")
    used, kept = set(script.needs), list[Piece]()
    while len(found := [piece for piece in pieces if piece.defines & used]) > len(kept):
        kept = found
        used = used.union(*(piece.uses for piece in kept))
    clashes = defined(script.pieces) & defined(kept)
    if clashes & script.needs:
        raise UserError(f"{path} both imports and defines {min(clashes & script.needs)}: rename it")

    sources = [start_up, *common.values(), script]
    used = used.union(*(piece.uses for piece in start_up.pieces))
    parts = [header(), script.docstring, "\n", import_lines(sources, used, standard=True)]
    parts += [*(piece.text for piece in start_up.pieces), "\n"]
    parts.append(import_lines(sources, used, standard=False))
    for module, source in common.items():
        if text := "".join(piece.text for piece in source.pieces if piece in kept):
            text = renamed(text, {name: f"common_{name}" for name in clashes})
            parts.append(f"\n\n# ---- {module} ----\n{text}")
    above = "".join(parts) + "\n\n"
    line = above.count("\n") + 3
    return "".join(
        [
            f"# The algorithm starts at line {line}. Above it are the envs, logs and files.\n",
            "# Exported from plainrl (MIT licence).\n",
            f"{above}# ---- The algorithm ----\n",
            *(piece.text for piece in script.pieces),
        ]
    )


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, __doc__)
    if options.onnx:
        paths = write_onnx(load_run(Path(options.algo), options.script), options.onnx)
        print("Wrote", *paths, file=sys.stderr)
    elif options.script or Path(options.algo, "config.json").exists():
        raise UserError("a run is exported as ONNX: add --onnx FILE")
    else:
        sys.stdout.buffer.write(export(options.algo).encode())


if __name__ == "__main__":
    with plain_errors():
        main(sys.argv[1:])
