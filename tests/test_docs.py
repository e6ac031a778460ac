"""Every command and program in the README and docs runs, shortened, and every link is good."""

import importlib.util
import re
import shlex
import subprocess
from contextlib import redirect_stdout
from pathlib import Path

from common import run
from common.flags import _cli, _parse
from tools import bench, sweep
from tools.scripts import import_ours, import_script

import pytest
from helpers import ALL, ROOT, brief, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOT_OURS = ("git", "cd", "pip", "source", "sbatch", "srun", "python3", "#SBATCH", "#!/bin/bash")


def shorten(set_up):
    def shortened(self, args, presets, actions):
        flags = {"total_timesteps": 96}
        if not args.resume:
            flags |= brief(args.algo) | {"total_timesteps": 96, "num_envs": 2, "eval_episodes": 1}
            if args.env_id[0].isupper() and "-v" not in args.env_id:
                flags["env_kwargs"] = {"max_num_frames_per_episode": 200}
        vars(args).update(flags)
        vars(args).get("_given", set()).update(flags)
        set_up(self, args, presets, actions)

    return shortened


def run_program(path, *flags):
    name = Path(path).stem
    if name == "bench":
        assert set(_cli(bench.Options, list(flags), "").cases) <= set(bench.ALL_CASES)
    elif path.startswith("tools/"):
        import_ours(f"tools.{name}").main(list(flags))
    else:
        script = import_script(name if Path(path).parent.name == "algos" else path)
        script.train(_parse(script.Args, script.PRESETS, list(flags)))


def run_two_jobs(jobs, _):
    for job in jobs[:2]:
        run_program(*job.command()[1:], "--total-timesteps=96")
    for job in jobs[2:]:
        script = import_script(job.script.stem if job.script.stem in ALL else str(job.script))
        _parse(script.Args, script.PRESETS, job.flags)
    return []


def run_command(line):
    command, _, output = line.partition(" > ")
    first, *rest = shlex.split(command, comments=not line.startswith("#"))
    if first == "make":
        subprocess.run(["make", "-n", "-C", ROOT, *rest], check=True, capture_output=True)
    elif first == "torchrun":  # test_distributed.py covers the launcher
        run_program(*rest[[word.endswith(".py") for word in rest].index(True) :])
    elif rest[:2] == ["-m", "pytest"]:
        quick = [ROOT / "tests/test_value_losses.py", "-k", "quantile_loss", "-pno:cacheprovider"]
        assert " passed" in python(*rest, *quick)
    elif first == "python":
        with open(output or "printed.txt", "w") as file, redirect_stdout(file):
            run_program(*rest)
    else:
        assert first in NOT_OURS, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_and_programs_run(page, monkeypatch):
    monkeypatch.setattr(run.Run, "_set_up", shorten(run.Run._set_up))
    monkeypatch.setattr(sweep, "run_jobs", run_two_jobs)
    monkeypatch.setattr(sweep.signal, "signal", lambda *_: None)
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.S):
        if language == "sh":
            for line in filter(None, block.replace("\\\n", " ").splitlines()):
                if line.startswith("python my_"):  # an exported file has a Run of its own
                    python(*line.split()[1:], "--total-timesteps=96", "--eval-episodes=1")
                else:
                    run_command(line)
        elif name := re.match(r"# (\w+\.py)\n", block):
            Path(name[1]).write_text(block)
        elif "AtariPreprocessing" not in block or importlib.util.find_spec("cv2"):
            exec(block.replace("from plainrl.", "from "), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles]


def test_the_docs_list_every_public_name_of_common():
    listed = (ROOT / "docs/own-code.md").read_text()
    for path in (ROOT / "common").glob("*.py"):
        for name in re.findall(
            r"^(?:def |class |(?=\w+(?: =|: )))([A-Za-z]\w*)", path.read_text(), re.M
        ):
            assert f"`{name}`" in listed, name
