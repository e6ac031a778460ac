"""The scripts run from anywhere: by path, copied, installed, or exported as one file."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

from common.errors import UserError
from tools import fork, play, record
from tools.export import export
from tools.scripts import import_script
from tools.scripts.package import project

import pytest
from helpers import ALL, ROOT, brief, checkpoint, finish, python, start, train, words

FLAGS = ["--run-dir=run", *words(brief("fqf"))]


def test_a_script_runs_by_its_path_from_another_folder():
    output = python(ROOT / "algos/fqf.py", *FLAGS)
    assert "fqf on CartPole-v1" in output and checkpoint()["step"] == 256


@pytest.mark.slow
def test_a_copy_runs_with_common_beside_it_and_finds_an_env_in_the_working_folder():
    shutil.copytree(ROOT / "common", "mine/common")
    shutil.copy(ROOT / "algos/fqf.py", "mine/my_fqf.py")
    shutil.copy(ROOT / "tests/toy_envs.py", "my_envs.py")
    python("mine/my_fqf.py", "--env-id=my_envs:Counter-v0", *FLAGS, PYTHONPATH="")
    assert "give that file with --script" in python(ROOT / "tools/play.py", "run", status=2)
    output = python(ROOT / "tools/play.py", "run", "--script=mine/my_fqf.py", PYTHONPATH="")
    assert "mean 2.00" in output


def test_a_plain_copy_that_cannot_find_common_says_what_to_do():
    Path("mine").mkdir(), Path("mine/common.py").touch()
    shutil.copy(ROOT / "algos/dqn.py", "mine/dqn.py")
    [line] = python("mine/dqn.py", status=2).splitlines()
    assert "common/ beside" in line and "tools/fork.py" in line


@pytest.mark.slow
def test_a_fork_is_as_short_as_its_script_and_runs_beside_a_common_of_the_users():
    fork.main(["dqn", "a folder/mine.py"])
    text, original = Path("a folder/mine.py").read_text(), (ROOT / "algos/dqn.py").read_text()
    assert text.count("\n") <= original.count("\n") and "python mine.py --env-id" in text
    with pytest.raises(UserError, match="File exists"):
        fork.main(["ppo", "a folder/mine.py"])
    assert Path("a folder/mine.py").read_text() == text

    Path("a folder/common.py").write_text("raise ImportError")
    python("a folder/mine.py", "--run-dir=run", *words(brief("dqn")))
    Path("a folder/common.py").unlink()
    scores = play.play(play.Options(Path("run"), script="a folder/mine.py"))
    assert scores == json.loads(Path("run/result.json").read_text())["eval_returns"]
    assert "plainrl's checkout" not in export("a folder/mine.py")


@pytest.mark.slow
def test_a_file_dropped_into_algos_is_found_with_no_other_edit():
    source = repository()
    shutil.copytree(ROOT / "tests", source / "tests", ignore=shutil.ignore_patterns("*-*"))
    text = (ROOT / "algos/ddpg.py").read_text().replace('algo = "ddpg"', 'algo = "newcomer"')
    (source / "algos/newcomer.py").write_text(text)
    Path("commands.py").write_text(f"""
import contextlib, sys
sys.path.insert(0, {str(source)!r})
from tools import cli
for command in [
    "--help", "newcomer --run-dir=run {" ".join(words(brief("ddpg")))}", "play run",
    "sweep --algos newcomer --seeds 1 --dry-run", "export newcomer", "dqn --env-id Pendulum-v1",
]:
    sys.argv[1:] = command.split()
    with contextlib.suppress(SystemExit):
        cli.main()
""")
    output = python("commands.py")
    for expected in [
        r"Train with: .*newcomer",
        "newcomer at step 256 on Pendulum-v1",
        r"algos/newcomer\.py --env-id",
        'algo = "newcomer"',
        "Box actions: use .*newcomer",
    ]:
        assert re.search(expected, output), expected
    generic = [source / "tests/test_run.py", "-k", "newcomer", "-pno:cacheprovider"]
    assert re.search(r"\b[5-9] passed", python("-m", "pytest", *generic))


def repository():
    source = Path("source").resolve()
    for folder in ("algos", "common", "tools"):
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "hatch_build.py", "plainrl.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    return source


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git", "editable"])
def test_an_install_gives_the_command_and_one_package(way):
    source, offline = repository(), ["--no-deps", "--no-build-isolation", "--no-index"]
    venv.create("env")  # it borrows the dependencies from this one
    site, command = next(Path("env/lib").glob("*/site-packages")), "env/bin/plainrl"
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    what = {"git": [f"git+{source.as_uri()}"], "editable": ["-e", source]}.get(way)
    if way == "wheel":
        python("-m", "pip", "wheel", *offline, source)
        what = list(Path().glob("*.whl"))
    finish(start("env/bin/python", "-m", "pip", "install", "--ignore-installed", *offline, *what))
    if way != "editable":
        shutil.rmtree(source)
    added = {re.split("[-.]", path.name)[0] for path in site.iterdir()}
    assert added == {"borrowed", "plainrl"}

    finish(start(command, "fqf", *FLAGS))
    assert checkpoint()["step"] == 256
    assert finish(start(command, "--version")) == f"plainrl {project()['version']}\n"
    if way == "wheel":
        Path("common.py").write_text("mine = True")
        program = "import common; from plainrl.algos import fqf; from plainrl.tools import export; "
        program += "from plainrl.tools.results import tables; "
        program += (
            "import plainrl; plainrl.load('run'); assert common.mine; print(export.export('fqf'))"
        )
        program += "; assert tables.human_normalised('pong', 14.6) == 1"
        exported = finish(start("env/bin/python", "-X", "utf8", "-c", program))
        assert exported.split('"""', 1)[1].strip() == export("fqf").split('"""', 1)[1].strip()
        assert '#     "torch' in exported and "matplotlib" not in exported
        finish(start(command, "fork", "fqf", "mine/fork.py"))
        assert "sys.path" not in Path("mine/fork.py").read_text()
        finish(start("env/bin/python", "mine/fork.py", "--resume=run", "--total-timesteps=300"))
        assert "mean" in finish(start(command, "play", "run", "--script=mine/fork.py"))


@pytest.mark.slow
def test_each_exported_file_trains_resumes_and_loads_alone():
    for algo in ALL:
        Path(f"my_{algo}.py").write_text(export(algo), encoding="utf-8")
    shutil.copy(ROOT / "tests/toy_envs.py", ".")
    train(import_script("dqn"), "expert")
    record.main(["expert", "--out=blank", "--episodes=1"])
    program = f"""
import importlib.util, runpy, sys
assert not importlib.util.find_spec("common")
for algo, flags in { ({algo: words(brief(algo)) for algo in ALL})!r}.items():
    for argv in (["--run-dir", algo, *flags], ["--resume", algo, "--total-timesteps", "320"]):
        sys.argv[1:] = argv
        runpy.run_path(f"my_{{algo}}.py", run_name="__main__")
    assert not importlib.import_module(f"my_{{algo}}").load(algo).training
assert not [name for name in sys.modules if name.startswith(("plainrl", "common"))]
"""
    python("-c", program, PYTHONPATH="")
    assert [checkpoint(algo)["step"] for algo in ALL] == [320] * len(ALL)
    if importlib.util.find_spec("ruff"):  # no name is undefined, on any path
        python("-m", "ruff", "check", "--isolated", "--select=F", ".")


def test_an_export_lists_its_dependencies_and_leaves_out_what_it_does_not_use():
    text = export("ppo")
    block = re.search(r"# /// script\n(.*?)# ///\n", text, re.S)[1]
    assert tomllib.loads(re.sub("(?m)^# ", "", block))["dependencies"] == project()["dependencies"]
    assert "class Replay" not in text and "class Replay" in export("dqn")


def test_an_exports_first_line_says_where_the_algorithm_starts():
    lines = export("dqn").splitlines()
    number = int(re.fullmatch(r"# The algorithm starts at line (\d+)\..*", lines[0])[1])
    assert lines[number - 1] == "# ---- The algorithm ----"
    assert "class Args(RunArgs):" in lines[number : number + 12]


def test_a_copy_may_reuse_a_name_that_common_has():
    own = "\ndef evaluate(): return 'mine'\ndef process_count(): return 7\n"
    Path("mine.py").write_text((ROOT / "algos/dqn.py").read_text() + own)
    Path("exported.py").write_text(export("mine.py"))
    script = import_script("exported.py")
    assert script.evaluate() == "mine" and train(script)["steps"] == 256


@pytest.mark.slow
def test_the_known_answers_catch_a_mistake_in_a_users_copy():
    text = fork.fork("qr_dqn", "mine.py")
    Path("mine.py").write_text(text.replace("huber).sum(1).mean(1)", "huber).mean(1).sum(1)"))
    command = ["-m", "pytest", ROOT / "tests/test_value_losses.py", "--script=mine.py"]
    output = finish(start(sys.executable, *command, "-p", "no:cacheprovider"), status=1)
    assert "Likely mistake: axes swapped" in output and "[dqn" not in output
    assert set(re.findall(r"FAILED .*::(\w+)", output)) == {
        "test_quantile_loss_sums_over_predictions_and_averages_targets"
    }
