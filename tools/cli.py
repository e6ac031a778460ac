"""The `plainrl` command: `plainrl fqf ...` trains, and `plainrl plot ...` runs a tool."""

import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from common.errors import UserError, plain_errors
from tools.scripts import ALGOS, ROOT, import_ours
from tools.scripts.package import project

TOOLS = tuple(
    sorted({path.stem.replace("_", "-") for path in ROOT.glob("tools/[!_.]*.py")} - {"cli"})
)
USAGE = f"""usage: plainrl COMMAND [flags]

Train with:  {", ".join(ALGOS)}
Tools:       {", ".join(TOOLS)}

Each command has its own --help, and plainrl --version gives the version."""


def main() -> None:
    command, *flags = sys.argv[1:] or ["--help"]
    sys.argv = [f"plainrl {command}", *flags]
    with plain_errors():
        if command in ("-h", "--help"):
            print(USAGE)
        elif command == "--version":
            print(f"plainrl {project()['version']}")
        elif command in TOOLS:
            import_ours(f"tools.{command.replace('-', '_')}").main(flags)
        elif command in ALGOS:
            script = import_ours(f"algos.{command}")
            script.main(script.train, script.Args, script.PRESETS)
        else:
            raise UserError(f"unknown command {command!r}: use {', '.join(ALGOS + TOOLS)}")


if __name__ == "__main__":
    main()
