"""--compile: one graph that learns what the plain update does, and the tools that it needs."""

import importlib
import shutil
import sys
import sysconfig
from pathlib import Path

from common.errors import RunError, UserError
from common.extras import compiling
from tools.scripts import import_script

import pytest
import torch
from helpers import checkpoint, flags_of, metric, scripts, train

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
    monkeypatch.setattr(compiling, "require_compiler", lambda device: None)
    return made


def assert_learns_the_same(script, **flags):
    flags = {"total_timesteps": 128} | flags_of(script, update_epochs=2) | flags
    train(script, "plain", **flags), train(script, "compiled", compile=True, **flags)
    weights = [checkpoint(name)["parts"]["agent"] for name in ("plain", "compiled")]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
    losses = [[x for _, x in metric("losses/loss", name)] for name in ("plain", "compiled")]
    assert losses[0] and losses[1] == pytest.approx(losses[0], rel=1e-3, abs=1e-4)


@pytest.mark.slow
@scripts("dqn", "ppo", "vqn", "td3", "acktr")  # each kind of loop, two graphs, and K-FAC
def test_one_graph_holds_the_whole_update_while_the_schedules_move(script, graphs, monkeypatch):
    monkeypatch.setattr(compiling, "_CHECKED_CALL", 5)
    assert_learns_the_same(script, **flags_of(script, **MOVING, num_minibatches=3))
    # One for each size of minibatch, or with the actor's step and without
    assert len(graphs) == 1 + (script.Args.algo in ("ppo", "td3"))
    graph, last_step = graphs[-1], "sub_" if script.Args.algo == "acktr" else "addcdiv_"
    assert "_backward" in graph.code and last_step in graph.code, "backward pass and optimiser"
    assert not graph.state_dict(), "the compiler would get each weight twice"
    assert "_local_scalar_dense" not in graph.code, "which would wait for the device"
    if hasattr(script.Args, "per"):
        assert "searchsorted" in graph.code and "scatter_reduce_" in graph.code


@pytest.mark.parametrize("algo, optimizer", [("dqn", "rmsprop"), ("pqn", "radam")])
def test_the_other_optimizers_compile_too(algo, optimizer, graphs):
    assert_learns_the_same(import_script(algo), optimizer=optimizer, learning_rate=1e-4)
    assert len(graphs) == 1


@pytest.mark.slow
@scripts("dqn")
def test_a_run_resumes_with_and_without_compiling(script, graphs):
    for name, first in (("a", True), ("b", False)):
        train(script, name, compile=first, per=True, total_timesteps=64)
        script.train(script.Args(resume=name, total_timesteps=128, compile=not first))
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
@scripts("dqn")
def test_a_run_through_the_real_compiler_learns_the_same(script):
    images = {"env_id": "toy_envs:Random-v0", "env_kwargs": {"kind": "image", "shape": [3, 40, 50]}}
    images["precision"] = "float32"  # a fused kernel skips roundings that bfloat16 layers make
    assert_learns_the_same(script, **images, per=True, n_step=3, lr_schedule="linear")


@pytest.fixture
def toolchain(monkeypatch):
    """A machine with all that compiling needs, in files that a test can take away."""
    for name in ("gcc", "g++", "Python.h", "triton.py"):
        Path(name).touch(0o755)
    for name in ("CC", "CXX", "CPATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    monkeypatch.setattr(sys, "path", [str(Path.cwd())])
    monkeypatch.setattr(sysconfig, "get_path", lambda name: ".")
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: ".")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))


@pytest.mark.parametrize(
    "device, file, words",
    [
        ("cpu", "g++", r"a C\+\+ compiler"),
        ("cpu", "Python.h", "Python's headers"),
        ("cuda", "gcc", "a C compiler"),
        ("cuda", "Python.h", "Python's headers"),
        ("cuda", "triton.py", "Triton"),
    ],
)
def test_compiling_is_refused_without_its_tools(device, file, words, toolchain):
    compiling.require_compiler(torch.device(device))
    Path(file).unlink()
    importlib.invalidate_caches()
    with pytest.raises(UserError, match=f"needs {words}.*--no-compile"):
        compiling.require_compiler(torch.device(device))


def test_compiling_is_refused_on_a_gpu_too_old_for_triton(toolchain, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 1))
    with pytest.raises(UserError, match="compute capability 7.*6.1.*--no-compile"):
        compiling.require_compiler(torch.device("cuda"))
