"""Reading a script's source, and the names that its statements define and use."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from common.errors import UserError, first_line

# The line by which a script, or a fork of one, finds common/.
FINDS_COMMON = re.compile(r"^sys\.path\.append\(.*  # .*checkout.*\n\n?", re.M)


def read_python(path: Path) -> str:
    try:
        ast.parse(text := path.read_text(encoding="utf-8-sig"))
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{path} is not valid Python: {first_line(error)}") from None
    return text


def global_names(root: ast.AST) -> Iterator[ast.Name]:
    """Every use of a name that no enclosing function binds."""
    waiting = [(root, frozenset[str]())]
    while waiting:
        node, local = waiting.pop()
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            parts = list(ast.walk(node))
            local |= {x.arg for x in parts if isinstance(x, ast.arg)}
            local |= {x.id for x in parts if isinstance(x, ast.Name) and type(x.ctx) is ast.Store}
        if not isinstance(node, ast.Name):
            waiting += [(child, local) for child in ast.iter_child_nodes(node)]
        elif node.id not in local:
            yield node


def uses(*nodes: ast.AST) -> set[str]:
    return {name.id for node in nodes for name in global_names(node)}


def defines(*nodes: ast.stmt) -> set[str]:
    """The names that these statements bind, other than by importing."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        else:
            names |= {x.id for x in global_names(node) if isinstance(x.ctx, ast.Store)}
    return names


def run_at_once(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of a statement that Python runs on reaching it: no function body or annotation."""
    yield node
    later = "annotation", "returns", "body" * isinstance(node, ast.FunctionDef | ast.Lambda)
    for name, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and name not in later:
                yield from run_at_once(child)


def lines_of(node: ast.stmt) -> range:
    """From 0, with any decorators."""
    first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
    return range(first - 1, node.end_lineno or first)


def without(text: str, *nodes: ast.stmt) -> str:
    """`text` less these statements of it, and the blank line before each method among them."""
    lines, gone = text.split("\n"), {line for node in nodes for line in lines_of(node)}
    methods = [x for x in nodes if isinstance(x, ast.FunctionDef) and x.col_offset]
    gone |= {above for x in methods if not lines[above := lines_of(x)[0] - 1]}
    return "\n".join(line for number, line in enumerate(lines) if number not in gone)


def renamed(text: str, names: dict[str, str]) -> str:
    """The same code, with new names for some of its top-level definitions."""
    lines = text.encode().split(b"\n")  # ast counts columns in bytes
    found = [use for use in global_names(ast.parse(text)) if use.id in names]
    for use in sorted(found, key=lambda use: -use.col_offset):
        line, new = lines[use.lineno - 1], names[use.id].encode()
        lines[use.lineno - 1] = line[: use.col_offset] + new + line[use.end_col_offset :]
    text = b"\n".join(lines).decode()
    return re.sub(r"(?m)^(def|class) (\w+)", lambda m: f"{m[1]} {names.get(m[2], m[2])}", text)
