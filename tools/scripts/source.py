"""A Python file as top-level statements, each with the names that it defines and uses."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from common.errors import UserError, first_line

# The line by which a script, or a fork of one, finds common/.
FINDS_COMMON = re.compile(r"^sys\.path\.append\(.*  # .*checkout.*\n\n?", re.M)
Import = ast.Import | ast.ImportFrom


class Piece(NamedTuple):
    """One top-level statement, with the comments and blank lines above it."""

    text: str
    defines: set[str]
    uses: set[str]


class Source(NamedTuple):
    docstring: str
    imports: list[Import]  # of other packages
    needs: set[str]  # the names that it takes from common/
    pieces: list[Piece]


def read_python(path: Path) -> str:
    try:
        ast.parse(text := path.read_text(encoding="utf-8-sig"))
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{path} is not valid Python: {first_line(error)}") from None
    return text


def global_names(node: ast.AST, local: frozenset[str] = frozenset()) -> Iterator[ast.Name]:
    """Every use of a name that no enclosing function binds."""
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        for part in ast.walk(node):
            if isinstance(part, ast.arg):
                local |= {part.arg}
            elif isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                local |= {part.id}
    if isinstance(node, ast.Name) and node.id not in local:
        yield node
    for child in ast.iter_child_nodes(node):
        yield from global_names(child, local)


def renamed(text: str, names: dict[str, str]) -> str:
    """The same code, with new names for some of its top-level definitions."""
    lines = text.encode().split(b"\n")  # ast counts columns in bytes
    uses = [use for use in global_names(ast.parse(text)) if use.id in names]
    for use in sorted(uses, key=lambda use: -use.col_offset):
        line, new = lines[use.lineno - 1], names[use.id].encode()
        lines[use.lineno - 1] = line[: use.col_offset] + new + line[use.end_col_offset :]
    text = b"\n".join(lines).decode()
    return re.sub(r"(?m)^(def|class) (\w+)", lambda m: f"{m[1]} {names.get(m[2], m[2])}", text)


def module_of(node: ast.ImportFrom) -> str:
    return "." * node.level + (node.module or "")


def read_source(path: Path) -> Source:
    text = FINDS_COMMON.sub("", read_python(path))
    # common/ imports a backend where it is used. In one file, the name is there already.
    text = re.sub(r"(?m)^ +from \.[\w.]* import .*\n\n?", "", text)
    tree, lines, start = ast.parse(text), text.split("\n"), 0
    source = Source("", [], set(), [])
    for node in tree.body:
        text, start = "\n".join(lines[start : node.end_lineno]) + "\n", node.end_lineno or 0
        uses = {use.id for use in global_names(node)}
        if node is tree.body[0] and ast.get_docstring(tree):
            source = source._replace(docstring=text)
        elif isinstance(node, ast.ImportFrom) and re.match(
            r"(\.+|common\.|plainrl\.common\.)\w", module_of(node)
        ):
            source.needs.update(alias.name for alias in node.names)
            for alias in node.names:
                if alias.asname:
                    binding = f"{alias.asname} = {alias.name}\n"
                    source.pieces.append(Piece(binding, {alias.asname}, {alias.name}))
        elif isinstance(node, Import):
            if re.match(r"(from|import) (\.|common\b|plainrl\b)", line := ast.unparse(node)):
                raise UserError(f"{path}: write `from common.NAME import ...`, not `{line}`")
            source.imports.append(node)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            source.pieces.append(Piece(text, {node.name}, uses))
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            source.pieces.append(Piece(text, {name.id for name in global_names(target)}, uses))
        else:
            source.pieces.append(Piece(text, set(), uses))
    return source
