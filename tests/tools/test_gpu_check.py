"""The check that compares a device with the CPU, and the faults that it must catch."""

from common.errors import RunError
from common.extras import compiling
from tools import gpu_check
from tools.checking.replay import filled_replay
from tools.checking.updates import first_update

import pytest
import torch
from helpers import scripts


@pytest.fixture(autouse=True)
def without_the_compiler(monkeypatch):
    """Each graph runs as recorded, without the slow C++ step."""
    monkeypatch.setattr(compiling, "_compiled", lambda record, state: lambda: record(*state))
    monkeypatch.setattr(gpu_check, "require_compiler", lambda device: None)


def check(*flags):
    gpu_check.main(["--device=cpu", "--seconds=0", "--replay-gigabytes=0", *flags])


def verdicts(printed):
    """Each row's verdict, by what was checked and how."""
    rows = [line.strip("| ").split(" | ") for line in printed.splitlines() if line.startswith("|")]
    return {(what, how): verdict for what, how, verdict, _ in rows[2:]}


def test_the_last_line_says_what_it_left_out(capsys):
    check("--scripts", "--no-compile")
    last = capsys.readouterr().out.strip().splitlines()[-1]
    assert last.startswith("1 check(s) passed on cpu. Not checked: other scripts, --compile")


@pytest.mark.slow
def test_it_catches_a_wrong_gradient_in_compiled_code(monkeypatch, capsys):
    def without_relus_backward(record, state):
        for node in record.graph.nodes:
            if "threshold_backward" in str(node.target):
                node.replace_all_uses_with(node.args[0])
        record.recompile()
        return lambda: record(*state)

    monkeypatch.setattr(compiling, "_compiled", without_relus_backward)
    with pytest.raises(RunError, match="3 check"):
        check("--scripts=dqn", "--precision=bfloat16")
    found = verdicts(printed := capsys.readouterr().out)
    for setting in (
        "default network, float32",
        "default network, bfloat16",
        "Nature network, bfloat16",
    ):
        assert [found[f"dqn, {setting}", how] for how in ("plain", "compiled")] == [
            "right",
            "WRONG",
        ]
    assert printed.count("gradients 0.0e+00") == 1, "the plain bfloat16 rows do round"


@scripts("gail", "her", "maddpg")
def test_it_supplies_demonstrations_goals_and_a_team(script):
    assert first_update(script, skipped=0)


def test_it_catches_a_graph_that_replays_one_batch(monkeypatch, capsys):
    def with_frozen_generator(record, state):
        return lambda: torch.manual_seed(0) and record(*state)

    monkeypatch.setattr(compiling, "_compiled", with_frozen_generator)
    with pytest.raises(RunError, match="1 check"):
        check("--scripts")
    found = verdicts(capsys.readouterr().out)
    assert found == {("fresh samples", "plain"): "right", ("fresh samples", "compiled"): "WRONG"}


def test_it_catches_blank_frames_late_in_the_replay(monkeypatch, capsys):
    def blank_in_the_third(size, device):
        made.append(replay := filled_replay(size, device))
        if len(made) > 2:  # as MPS reads them past 2**31 bytes: the last 7% of the default size
            frames = replay.tables()["frames"]
            frames[int(0.93 * len(frames)) :] = 0
        return replay

    made = []
    monkeypatch.setattr(gpu_check, "filled_replay", blank_in_the_third)
    with pytest.raises(RunError, match="1 check"):
        check("--scripts", "--replay-gigabytes=0.05")
    found = verdicts(capsys.readouterr().out)
    assert [found["replay of 0.05 GB", how] for how in ("plain", "compiled")] == ["right", "WRONG"]
    assert found["fresh samples", "compiled"] == "right"
