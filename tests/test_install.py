"""Installed from a wheel, from git or in place, plainrl is one command and one package."""

import re
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

from tools.export import export
from tools.scripts.package import project

import pytest
from helpers import RELEASE, ROOT, brief, checkpoint, finish, metric, python, start, words

pytestmark = pytest.mark.slow
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
PYTHON, PLAINRL = "env/bin/python", "env/bin/plainrl"


@pytest.fixture
def source():
    folder, ignore = Path("source").resolve(), shutil.ignore_patterns("__pycache__")
    for name in ("algos", "common", "tools"):
        shutil.copytree(ROOT / name, folder / name, ignore=ignore)
    for name in ("pyproject.toml", "hatch_build.py", "plainrl.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


def run(*command):
    return finish(start(*command, PYTHONUTF8="1"))


def install(*what):
    """In a new environment, which borrows the dependencies from this one."""
    venv.create("env")
    site = next(Path("env/lib").glob("*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(PYTHON, "-m", "pip", "install", "--ignore-installed", "--no-compile", *OFFLINE, *what)
    assert {re.split("[-.]", path.name)[0] for path in site.iterdir()} == {"borrowed", "plainrl"}
    assert run(PLAINRL, "--version") == f"plainrl {project()['version']}\n"


def assert_trains_on_pong():
    few = brief("fqf") | {"total_timesteps": 48, "num_envs": 1, "eval_episodes": 1}
    flags = [*words(few), "--eval-max-steps=10", "--run-dir=run"]
    run(PLAINRL, "fqf", "--env-id", "Pong", "--n-step", "3", "--per", *flags)
    assert checkpoint()["step"] == 48 and metric("losses/loss")


def test_a_wheel_trains_forks_and_exports_in_a_program_with_a_common_of_its_own(source):
    python("-m", "pip", "wheel", *OFFLINE, source)
    shutil.rmtree(source)
    install(*Path().glob("*.whl"))
    assert_trains_on_pong()

    Path("common.py").write_text("mine = True")
    program = """
import common, pathlib, plainrl
from plainrl.tools import export, fork, play
from plainrl.tools.results import tables
from plainrl.tools.scripts import import_script

assert common.mine and not plainrl.load("run").training
assert tables.human_normalised("pong", 14.6) == 1
pathlib.Path("exported.py").write_text(export.export("fqf"))
fork.main(["fqf", "mine/forked.py"])
forked = import_script("mine/forked.py")
forked.train(forked.Args(resume="run", total_timesteps=56))
play.main(["run", "--script=mine/forked.py", "--no-window"])
"""
    assert "over 1 episode(s)" in run(PYTHON, "-c", program)
    assert checkpoint()["step"] == 56 and "sys.path" not in Path("mine/forked.py").read_text()
    exported = Path("exported.py").read_text(encoding="utf-8")
    assert exported.split('"""', 1)[1] == export("fqf").split('"""', 1)[1]


def test_an_install_from_git_trains(source):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    install(f"git+{source.as_uri()}")
    shutil.rmtree(source)
    assert_trains_on_pong()


def test_an_editable_install_loads_an_agent_by_the_checkouts_script(source):
    install("-e", source)
    program = (
        "import inspect, plainrl, sys; print(inspect.getfile(type(plainrl.load(sys.argv[1]))))"
    )
    assert run(PYTHON, "-c", program, RELEASE / "dqn-vectors") == f"{source}/algos/dqn.py\n"
