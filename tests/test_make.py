"""The Makefile's environment: it makes a missing one, and never deletes one that it finds."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from helpers import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")
KEPT = Path(".venv/mine.txt")


def make(python=sys.executable, **programs):
    """`make pong`, with nothing to install. The only uv that it finds is one in `programs`."""
    Path("requirements.txt").write_text("")
    Path("algos").mkdir(exist_ok=True)
    Path("algos/fqf.py").write_text("import sys; print('trained in', sys.prefix)")
    Path("bin").mkdir(exist_ok=True)
    for name in ("touch", "make"):
        if not Path("bin", name).exists():
            Path("bin", name).symlink_to(shutil.which(name))
    for name, text in programs.items():
        write_program(Path("bin", name), text)
    env = os.environ | {"PATH": str(Path("bin").resolve()), "PIP_NO_INDEX": "1"}
    command = ["make", "-s", "-f", ROOT / "Makefile", f"PYTHON={python}", "pong"]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def test_an_environment_without_pip_is_filled_by_uv_if_there_is_one():
    venv.create(".venv", symlinks=True)
    KEPT.touch()
    result = make(uv='echo "$@" > asked')
    assert KEPT.exists() and f"trained in {Path('.venv').resolve()}" in result.stdout
    assert (
        Path("asked").read_text() == "pip install --python .venv/bin/python -r requirements.txt\n"
    )


@pytest.mark.slow
def test_an_environment_without_pip_or_uv_is_kept_and_the_way_out_works():
    venv.create(".venv", symlinks=True)
    KEPT.touch()
    result = make()
    assert KEPT.exists() and result.returncode and "has no pip" in result.stderr
    way_out = result.stderr.splitlines()[0].split("run ")[-1]
    subprocess.run(way_out.split(), check=True, capture_output=True)
    assert f"trained in {Path('.venv').resolve()}" in make().stdout and KEPT.exists()


@pytest.mark.parametrize("python", ["too old", "a broken link", "missing"])
def test_an_environment_that_cannot_be_used_is_named_and_kept(python):
    Path(".venv/bin").mkdir(parents=True)
    KEPT.touch()
    if python == "too old":
        write_program(Path(".venv/bin/python"), "exit 1")
    elif python == "a broken link":
        Path(".venv/bin/python").symlink_to("gone")
    before = sorted(Path(".venv").rglob("*"))
    result = make()
    assert sorted(Path(".venv").rglob("*")) == before
    assert result.returncode and ".venv has no working Python 3.11" in result.stderr


@pytest.mark.slow
def test_a_missing_environment_is_made_but_not_with_a_python_that_is_too_old():
    assert "needs Python 3.11" in make("old", old="exit 1").stderr and not Path(".venv").exists()
    assert f"trained in {Path('.venv').resolve()}" in make().stdout
