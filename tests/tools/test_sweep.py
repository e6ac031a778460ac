import json
import os
import shlex
import signal
import sys
from pathlib import Path

from common import device
from tools import sweep

import pytest
from helpers import ROOT, brief, checkpoint, finish, is_learning, python, start, wait_for, words
from hosts import pretend_gpus


def test_a_dry_run_lists_every_combination_with_text_kept_whole(capsys):
    note = json.dumps({"note": "a, 'b'; $(c)", "length": 3})
    command = ["--algos", "dqn --double", "mdqn", "--seeds", "1", "2", "--dry-run", "--vary"]
    sweep.main([*command, "per=false,true", f"env-kwargs={{}},{note}", "--", "--gamma", "0.5"])
    commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
    assert len({command[-1] for command in commands}) == len(commands) == 16
    assert commands[1][2:-1] == [
        *("--env-id=CartPole-v1", "--seed=1", "--threads=1", "--gamma", "0.5", "--double"),
        *("--no-per", f"--env-kwargs={note}"),
    ]
    assert {Path(command[-1].split("=", 1)[1]).parent for command in commands} == {
        Path("runs/sweep")
    }
    assert not list(Path().iterdir())


def test_an_edited_script_does_not_inherit_the_old_ones_runs():
    folders = set()
    for text in ("first", "first", "second"):
        Path("mine.py").write_text(text)
        folders.add(sweep.make_jobs(sweep.Options(["mine.py"]), [])[0].folder)
    assert len(folders) == 2


@pytest.mark.slow
def test_a_sweep_is_stopped_resumed_and_not_held_up_by_a_failure(capsys):
    flags = words(brief("dqn") | {"total_timesteps": 3000, "train_frequency": 32})
    command = [ROOT / "tools/sweep.py", "--algos", "dqn", "--seeds", "1", "--jobs", "1", "--out=s"]
    command += ["--vary", "gamma=0.9,7", "--", *flags]
    process = start(sys.executable, *command)
    wait_for(lambda: any(map(is_learning, Path().glob("s/*/"))), process)
    process.send_signal(signal.SIGTERM)
    assert "The same command goes on" in finish(process, 143)
    [folder] = Path().glob("s/*/")
    first_id = json.loads((folder / "config.json").read_text())["id"]
    assert 0 < checkpoint(folder)["step"] < 3000

    output = python(*command, status=1)
    assert "FAILED with status 2 (error: --gamma must be" in output
    assert checkpoint(folder)["step"] == 3000
    assert json.loads((folder / "config.json").read_text())["id"] == first_id
    assert "| CartPole-v1 | dqn |" in Path("s/table.md").read_text() and Path("s/plot.png").exists()
    sweep.main(["--dry-run", *command[1:]])
    [left] = capsys.readouterr().out.splitlines()
    assert "--gamma=7" in left


@pytest.mark.parametrize(
    "count, flags, cores, devices",
    [
        (0, [], [{core} for core in range(4)], [None] * 4),
        (0, ["--threads", "2"], [{0, 1}, {2, 3}], [None] * 2),
        (1, [], [set()], ["0"]),
        (2, [], [set()] * 2, ["0", "1"]),
        (2, ["--device=cpu", "--threads=4"], [{0, 1, 2, 3}], [None]),
    ],
)
def test_a_sweep_fits_its_runs_to_the_cores_and_gpus(count, flags, cores, devices, monkeypatch):
    pretend_gpus(monkeypatch, count)
    monkeypatch.setattr(device, "_CGROUP", Path())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(4)), raising=False)
    slots = sweep.make_slots(sweep.make_jobs(sweep.Options(["dqn"]), flags), None)
    assert [slot.cores for slot in slots] == cores
    assert [slot.env.get("CUDA_VISIBLE_DEVICES") for slot in slots] == devices
