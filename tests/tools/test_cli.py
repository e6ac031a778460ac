"""The `plainrl` command, and how it finds scripts."""

import re
import shutil
from pathlib import Path

from tools import cli

import pytest
from helpers import ROOT, brief, python, words


@pytest.mark.parametrize("tool", cli.TOOLS)
def test_each_tool_has_its_help(tool, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["plainrl", tool, "--help"])
    try:
        cli.main()
    except SystemExit as end:
        assert not end.code
    assert f"tools/{tool.replace('-', '_')}.py" in capsys.readouterr().out


def test_an_unknown_command_is_refused_with_the_known_ones(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["plainrl", "dqm"])
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert re.fullmatch(
        r"error: unknown command 'dqm': use .*dqn.*plot.*\n", capsys.readouterr().err
    )


@pytest.mark.slow
def test_a_file_dropped_into_algos_is_found_with_no_other_edit():
    source = Path("source").resolve()
    for name in ("algos", "common", "tools", "tests"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("release"))
    shutil.copy(ROOT / "pyproject.toml", source)
    text = (ROOT / "algos/ddpg.py").read_text(encoding="utf-8").replace('"ddpg"', '"newcomer"')
    (source / "algos/newcomer.py").write_text(text, encoding="utf-8")
    program = f"""
import contextlib, sys
sys.path.insert(0, {str(source)!r})
from tools import cli
for command in [
    "--help", "newcomer --run-dir=run {" ".join(words(brief("ddpg")))} --total-timesteps=64",
    "play run", "sweep --algos newcomer --seeds 1 --dry-run", "export newcomer",
    "dqn --env-id Pendulum-v1",
]:
    sys.argv[1:] = command.split()
    with contextlib.suppress(SystemExit):
        cli.main()
import pytest
pytest.main([{str(source / "tests/algos/test_every_script.py")!r}, "-q", "--collect-only"])
"""
    output = python("-c", program, PYTHONPATH="", PYTHONUTF8="1")
    for expected in [
        r"Train with: .*newcomer",
        "newcomer at step 64 on Pendulum-v1",
        r"algos/newcomer\.py --env-id",
        'algo.* = "newcomer"',
        "Box actions: use .*newcomer",
        r"::test_\w+\[newcomer\]",
    ]:
        assert re.search(expected, output), expected
