"""--compile, and the check that compares a device with the CPU."""

import importlib
import shutil
import sys

from common.errors import RunError
from common.extras import compiling
from common.replay import Replay
from tools import gpu_check

import pytest
import torch
from helpers import ALL, RELEASE, TWINS, checkpoint, flags_of, import_script, metric, scripts, train

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
MOVING = {"per": True, "n_step": 3, "noisy": True, "lr_schedule": "linear", "anneal_clip": True}


@pytest.fixture
def graphs(monkeypatch):
    """Each graph that is compiled. It then runs as recorded, without the slow C++ step."""
    made = []

    def as_recorded(record, state):
        made.append(record)
        return lambda: record(*state)

    monkeypatch.setattr(compiling, "_compiled", as_recorded)
    importlib.import_module("torch._inductor.config")  # which keeps the first CXX that it sees
    monkeypatch.setenv("CXX", sys.executable)  # any program will do, as none is run
    return made


def assert_learns_the_same(script, **flags):
    train(script, "plain", **flags), train(script, "compiled", compile=True, **flags)
    weights = [checkpoint(name)["parts"]["agent"] for name in ("plain", "compiled")]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
    losses = [[x for _, x in metric("losses/loss", name)] for name in ("plain", "compiled")]
    assert losses[0] and losses[1] == pytest.approx(losses[0], rel=1e-3, abs=1e-4)


@pytest.mark.slow
@scripts(*ALL)
def test_one_graph_holds_the_whole_update_while_the_schedules_move(script, graphs, monkeypatch):
    monkeypatch.setattr(compiling, "_CHECKED_CALL", 5)
    assert_learns_the_same(script, **flags_of(script, **MOVING))
    assert len(graphs) == 1 + (script.Args.algo in TWINS), "with the actor's step, and without"
    graph, last_step = graphs[-1], "sub_" if script.Args.algo == "acktr" else "addcdiv_"
    assert "_backward" in graph.code and last_step in graph.code, "backward pass and optimiser"
    assert "_local_scalar_dense" not in graph.code, "which would wait for the device"
    if hasattr(script.Args, "per"):
        assert "searchsorted" in graph.code and "scatter_reduce_" in graph.code


@scripts("dqn", "a2c")
def test_rmsprop_compiles_too(script, graphs):
    assert_learns_the_same(script, optimizer="rmsprop", learning_rate=1e-4)
    assert len(graphs) == 1


@scripts("pqn")
def test_radam_compiles_too(script, graphs):
    assert_learns_the_same(script, optimizer="radam")
    assert len(graphs) == 1


@scripts("ppo")
def test_uneven_minibatches_get_a_graph_for_each_size(script, graphs):
    assert_learns_the_same(script, num_minibatches=3)
    assert len(graphs) == 2


@scripts("dqn")
def test_a_run_resumes_with_and_without_compiling(script, graphs):
    for name, first in (("a", True), ("b", False)):
        train(script, name, compile=first, per=True)
        script.train(script.Args(resume=name, total_timesteps=400, compile=not first))
    torch.testing.assert_close(*(checkpoint(x)["parts"]["agent"] for x in "ab"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_value_that_moves_outside_the_graph_is_noticed(kind, graphs, monkeypatch):
    monkeypatch.setattr(compiling, "_CHECKED_CALL", 4)
    total, state = torch.zeros(()), {}
    add = compiling.CompiledUpdate(lambda: total.add_(state["rate"]), torch.device("cpu"), [])
    with pytest.raises(RunError, match="pass each number that moves"):
        for step in range(5):
            state["rate"] = kind(step + 0.5)
            add()


@pytest.mark.slow
@needs_compiler
@scripts("dqn", "sac", "acktr")
def test_a_run_through_the_real_compiler_learns_the_same(script):
    assert_learns_the_same(script, **flags_of(script, **MOVING))


def test_a_released_script_still_compiles_its_loss(graphs, monkeypatch):
    compile, losses = torch.compile, []
    monkeypatch.setattr(
        torch, "compile", lambda f, **kw: losses.append(f) or compile(f, backend="eager", **kw)
    )
    assert_learns_the_same(import_script(str(RELEASE / "scripts/ppo.py")))
    assert [function.__name__ for function in losses] == ["compute_loss"]


def check(*flags):
    gpu_check.main(["--device=cpu", "--seconds=0", *flags])


@pytest.mark.slow
@scripts(*ALL)
def test_the_device_check_passes_on_the_cpu(script, graphs, capsys):
    check(f"--scripts={script.__file__}", "--replay-gigabytes=0")
    assert capsys.readouterr().out.count("| right |") == 2 and len(graphs) == 1


def test_the_device_check_catches_a_wrong_gradient_in_compiled_code(graphs, monkeypatch, capsys):
    def without_relus_backward(record, state):
        for node in record.graph.nodes:
            if "threshold_backward" in str(node.target):
                node.replace_all_uses_with(node.args[0])
        record.recompile()
        return lambda: record(*state)

    monkeypatch.setattr(compiling, "_compiled", without_relus_backward)
    with pytest.raises(RunError, match="1 check"):
        check("--scripts=dqn", "--replay-gigabytes=0")
    printed = capsys.readouterr().out
    assert "| dqn | plain | right |" in printed and "| dqn | compiled | WRONG |" in printed


def test_the_device_check_catches_blank_frames_late_in_the_replay(graphs, monkeypatch, capsys):
    check("--scripts", "--replay-gigabytes=0.05")
    assert capsys.readouterr().out.count("| right |") == 2
    made, fill = [], gpu_check.filled_replay

    def blank_after_the_first(size, device) -> Replay:
        made.append(replay := fill(size, device))
        if len(made) > 1:  # as MPS did past 2**31 bytes: the last 7% of the default size
            frames = replay.tables()["frames"]
            frames[int(0.93 * len(frames)) :] = 0
        return replay

    monkeypatch.setattr(gpu_check, "filled_replay", blank_after_the_first)
    with pytest.raises(RunError, match="2 check"):
        check("--scripts", "--replay-gigabytes=0.05")


def test_the_device_checks_replay_is_past_32_bit_indices():
    assert gpu_check.Options().replay_gigabytes * 1e9 > 1.05 * 2**31
