"""Write a copy of a script for you to edit, which runs in any folder.

    python tools/fork.py dqn mine.py
    python mine.py --env-id CartPole-v1

The copy imports plainrl, from the install or the checkout that made it. For a file that needs
neither, use export.
"""

import importlib.util
import re
import sys
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from common.errors import UserError, plain_errors
from tools.scripts import ROOT, script_path
from tools.scripts.options import parse_options
from tools.scripts.package import IS_CHECKOUT
from tools.scripts.source import FINDS_COMMON, read_python

import tyro


@dataclass
class Options:
    algo: tyro.conf.Positional[str]  # a script's name, or the path of your own copy
    out: tyro.conf.Positional[Path]  # the new .py file


def fork(algo: str, name: str) -> str:
    path = script_path(algo)
    finding = f"sys.path.append({str(ROOT)!r})  # plainrl's checkout\n\n" if IS_CHECKOUT else ""
    text = FINDS_COMMON.sub(lambda _: finding, read_python(path))
    if "sys." not in text:
        text = text.replace("import sys\n", "")
    if re.fullmatch(r"[\w.-]+", name):  # any other would need quoting in the docstring's commands
        text = text.replace(f"python algos/{path.name}", f"python {name}")
    return re.sub(r"(?m)^from common\.", "from plainrl.common.", text)


def hides_a_module(name: str) -> bool:
    """Whether a script of this name would be imported in place of a library."""
    found = importlib.util.find_spec(name) if name.isidentifier() else None
    installed = found is not None and "-packages" in str(found.origin)
    return installed or name in {*sys.stdlib_module_names, "plainrl", "common"}


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, __doc__)
    out, text = options.out, fork(options.algo, options.out.name)
    if out.suffix != ".py":
        raise UserError(f"the new file's name must end in .py, not {out}")
    if hides_a_module(out.stem):
        raise UserError(f"{out} would hide the module {out.stem}: choose another name")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UserError(f"can't write {out} ({error.strerror}): choose another name") from None
    print(f"Wrote {out}", file=sys.stderr)


if __name__ == "__main__":
    with plain_errors():
        main(sys.argv[1:])
