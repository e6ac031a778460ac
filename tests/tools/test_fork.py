"""A script runs as a copy with common/ beside it, and as a fork."""

import json
import re
import shutil
import sys
from pathlib import Path

from common.errors import UserError
from tools import fork

import pytest
from helpers import ROOT, brief, checkpoint, finish, python, start, words

FLAGS = ["--run-dir=run", *words(brief("dqn") | {"total_timesteps": 64})]
HIDDEN = "raise ImportError('this file hides the real module')"


@pytest.fixture
def project():
    """A folder of the user's, in a home with a file that is named as a standard module."""
    Path("home/proj").mkdir(parents=True)
    Path("home/statistics.py").write_text(HIDDEN)
    return Path("home/proj")


def test_a_copy_with_common_beside_it_hides_nothing_and_finds_an_env_in_the_working_folder(project):
    shutil.copytree(ROOT / "common", project / "common")
    shutil.copy(ROOT / "algos/dqn.py", project)
    shutil.copy(ROOT / "tests/toy_envs.py", "my_envs.py")
    python(project / "dqn.py", "--env-id=my_envs:Counter-v0", *FLAGS, PYTHONPATH="")
    assert json.loads(Path("run/result.json").read_text())["eval_return"] == 2


@pytest.mark.slow
def test_a_fork_hides_nothing_and_runs_beside_a_common_of_the_users(project):
    fork.main(["dqn", str(project / "dqn.py")])
    (project / "common.py").write_text(HIDDEN)
    python(project / "dqn.py", *FLAGS)
    assert checkpoint()["step"] == 64


def test_a_fork_is_as_short_as_its_script_and_overwrites_nothing():
    fork.main(["dqn", "a folder/mine.py"])
    text, original = Path("a folder/mine.py").read_text(), (ROOT / "algos/dqn.py").read_text()
    assert text.count("\n") <= original.count("\n") and "python mine.py --env-id" in text
    with pytest.raises(UserError, match="File exists"):
        fork.main(["ppo", "a folder/mine.py"])
    assert Path("a folder/mine.py").read_text() == text


@pytest.mark.parametrize("name", ["random.py", "torch.py", "common.py"])
def test_a_name_that_would_hide_a_module_is_refused(name):
    with pytest.raises(UserError, match="would hide the module"):
        fork.main(["dqn", name])
    assert not Path(name).exists()


@pytest.mark.slow
def test_the_known_answers_catch_a_mistake_in_a_fork():
    text, test = fork.fork("qr_dqn", "mine.py"), "test_quantile_loss_sums_over_predictions"
    Path("mine.py").write_text(text.replace("huber).sum(1).mean(1)", "huber).mean(1).sum(1)"))
    command = ["-m", "pytest", ROOT / "tests/algos/test_dqn_family.py", "--script=mine.py"]
    command += ["-p", "no:cacheprovider", "-m", "not slow"]
    output = finish(start(sys.executable, *command), status=1)
    assert "Likely mistake: axes swapped" in output and "[dqn" not in output
    assert {name[: len(test)] for name in re.findall(r"FAILED .*::(\w+)", output)} == {test}
