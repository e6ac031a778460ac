"""Print one Python file that holds a script and all that it needs of common/.

    python tools/export.py fqf > my_fqf.py

The file lists its dependencies in a PEP 723 header, and runs without plainrl.
"""

import ast
import graphlib
import importlib.metadata
import re
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from common.errors import UserError, _first_line, _plain_errors
from common.flags import _cli
from tools.scripts import ROOT, script_path

import tyro


@dataclass
class Options:
    algo: tyro.conf.Positional[str]  # a script's name, or the path of your own copy


class Piece(NamedTuple):
    """One top-level statement, with the comments and blank lines above it."""

    text: str
    defines: set[str]
    uses: set[str]


class Source(NamedTuple):
    docstring: str
    imports: list[ast.Import | ast.ImportFrom]  # of other packages
    needs: dict[str, set[str]]  # the names that it takes from each module of common/
    pieces: list[Piece]


def names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def read_source(path: Path) -> Source:
    try:
        text = path.read_text(encoding="utf-8-sig")
        tree = ast.parse(text)
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{path} is not valid Python: {_first_line(error)}") from None
    lines, start = text.split("\n"), 0
    source = Source("", [], {}, [])
    for node in tree.body:
        text, start = "\n".join(lines[start : node.end_lineno]) + "\n", node.end_lineno or 0
        if node is tree.body[0] and ast.get_docstring(tree):
            source = source._replace(docstring=text)
        elif isinstance(node, ast.ImportFrom) and (
            ours := re.fullmatch(r"(\.|common\.|plainrl\.common\.)(\w+)", module_of(node))
        ):
            source.needs.setdefault(ours[2], set()).update(alias.name for alias in node.names)
            for alias in node.names:
                if alias.asname:
                    binding = f"{alias.asname} = {alias.name}\n"
                    source.pieces.append(Piece(binding, {alias.asname}, {alias.name}))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            if re.match(r"(from|import) (\.|common\b|plainrl\b)", ast.unparse(node)):
                raise UserError(f"{path}, line {node.lineno}: write `from common.NAME import ...`")
            source.imports.append(node)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            source.pieces.append(Piece(text, {node.name}, names(node)))
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            source.pieces.append(Piece(text, names(target), names(node)))
        elif not ast.unparse(node).startswith("sys.path.insert(1, str(Path(__file__)"):
            source.pieces.append(Piece(text, set(), names(node)))
    return source


def module_of(node: ast.ImportFrom) -> str:
    return "." * node.level + (node.module or "")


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
    if (ROOT / "pyproject.toml").exists():
        project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        python, packages = project["requires-python"], project["dependencies"]
    else:
        python = importlib.metadata.metadata("plainrl")["Requires-Python"]
        packages = [p for p in importlib.metadata.requires("plainrl") or [] if "extra ==" not in p]
    lines = ["/// script", f'requires-python = "{python}"', "dependencies = ["]
    lines += [*(f'    "{package}",' for package in packages), "]", "///"]
    return "".join(f"# {line}\n" for line in [*lines, "Exported from plainrl (MIT licence)."])


def export(algo: str) -> str:
    path = script_path(algo)
    script = read_source(path)
    common = {file.stem: read_source(file) for file in sorted((ROOT / "common").glob("*.py"))}
    start_up = common.pop("__init__")
    graph = graphlib.TopologicalSorter({name: sorted(common[name].needs) for name in common})
    pieces = [(name, piece) for name in graph.static_order() for piece in common[name].pieces]

    used = set[str]().union(*script.needs.values())
    if missing := used.difference(*(piece.defines for _, piece in pieces)):
        raise UserError(f"{path} imports {min(missing)}, which plainrl's common/ doesn't have")
    kept: list[tuple[str, Piece]] = []
    while len(found := [entry for entry in pieces if entry[1].defines & used]) > len(kept):
        kept = found
        used = used.union(*(piece.uses for _, piece in kept))
    own = set[str]().union(*(piece.defines for piece in script.pieces))
    if clashes := own & set[str]().union(*(piece.defines for _, piece in kept)):
        raise UserError(f"{path} and common/ both define {min(clashes)}: rename it in the script")

    sources = [start_up, *common.values(), script]
    used = used.union(*(piece.uses for piece in start_up.pieces))
    parts = [header(), script.docstring, "\n", import_lines(sources, used, standard=True)]
    parts += [*(piece.text for piece in start_up.pieces), "\n"]
    parts.append(import_lines(sources, used, standard=False))
    for module in dict.fromkeys(name for name, _ in kept):
        parts.append(f"\n\n# ---- common/{module}.py ----\n")
        parts += [piece.text for name, piece in kept if name == module]
    parts += ["\n\n# ---- The algorithm ----\n", *(piece.text for piece in script.pieces)]
    return "".join(parts)


def main(argv: list[str]) -> None:
    sys.stdout.buffer.write(export(_cli(Options, argv, __doc__).algo).encode())


if __name__ == "__main__":
    with _plain_errors():
        main(sys.argv[1:])
