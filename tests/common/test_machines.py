"""Other people's machines, as far as stand-ins for their hardware and systems can show."""

import copy
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

from algos import dqn
from common import device, distributed, replay
from common.errors import UserError
from tools import sweep

import numpy as np
import pytest
import torch
from helpers import (
    BOX_VECTORS,
    PIXELS,
    ROOT,
    VECTORS,
    checkpoint,
    make_agent,
    needs_box,
    python,
    scripts,
    train,
)
from torch import nn, optim

CPU, MPS, CUDA = map(torch.device, ("cpu", "mps", "cuda"))


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return pretend


@pytest.mark.parametrize(
    "wanted, size, expected", [(MPS, 304_000, "mps"), (MPS, 304_400, "cpu"), (CUDA, 10**6, "cuda")]
)
def test_a_replay_past_two_billion_elements_stays_off_mps(wanted, size, expected):
    assert replay._storage(wanted, size, (84, 84)).type == expected


@scripts("dqn", "ppo", "vqn")
def test_no_weight_is_channels_last_on_mps(script):
    agent, _ = make_agent(script, PIXELS)
    for where, plain in ((CUDA, False), (MPS, True)):
        device.suit_device({"agent": agent}, where)
        assert all(weight.is_contiguous() for weight in agent.parameters()) == plain


@pytest.mark.parametrize("saved_on, resumed_on", [(CPU, MPS), (MPS, CPU), (MPS, CUDA)], ids=str)
@pytest.mark.parametrize(
    "kind, options", [(optim.Adam, {"fused": True}), (optim.RMSprop, {"centered": True})]
)
def test_a_restored_optimiser_takes_its_weights_layout(saved_on, resumed_on, kind, options):
    """The tensors stay on the CPU, in the layout that each device would give them."""

    def learner(where, saved=None):
        layer = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        parts = {"optimizer": kind(layer.parameters(), 0.1, **options), "agent": layer}
        for name, part in (saved or {}).items():
            parts[name].load_state_dict(copy.deepcopy(part.state_dict()))
        device.suit_device(parts, where)
        return parts

    def step(parts):
        parts["agent"](images).square().mean().backward()
        parts["optimizer"].step(), parts["optimizer"].zero_grad()
        return parts["agent"].weight

    images, first = torch.randn(2, 3, 5, 5), learner(saved_on)
    step(first)
    second = learner(resumed_on, first)
    weight = second["agent"].weight
    moments = [x for x in second["optimizer"].state[weight].values() if x.ndim]
    assert [x.stride() for x in moments] == [weight.stride()] * 2
    assert weight.stride() != first["agent"].weight.stride()
    torch.testing.assert_close(step(second), step(first))


@scripts("dqn", "ppo", "vqn", "sac")
def test_adam_is_fused_on_mps(script, monkeypatch):
    agent, args = make_agent(script, BOX_VECTORS if needs_box(script) else VECTORS)
    monkeypatch.setattr(torch.Tensor, "device", MPS)
    assert script.make_optimizers(agent, args)["optimizer"].defaults["fused"]


def test_a_gpu_that_torch_cannot_see_is_not_passed_over_in_silence(gpus, monkeypatch, capsys):
    gpus(0)
    Path("nvidia-smi").write_text("#!/bin/sh\necho GPU 0: Tesla"), Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    assert device.pick_device("auto").type == "cpu"
    assert "using the CPU, as this torch has no CUDA" in capsys.readouterr().err
    assert device.pick_device("cpu").type == "cpu" and not capsys.readouterr().err
    with pytest.raises(UserError, match="needs a newer driver"):
        device.pick_device("cuda:0")


def test_a_gpu_that_torch_has_no_kernels_for_is_not_used(gpus, monkeypatch, capsys):
    gpus(1)
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError("no kernel image")))
    assert device.pick_device("auto").type == "cpu" and "no kernel image" in capsys.readouterr().err
    with pytest.raises(UserError, match="no kernel image.*install"):
        device.pick_device("cuda")


def test_each_torchrun_process_takes_its_own_gpu(gpus, monkeypatch):
    gpus(2)
    monkeypatch.setattr(torch, "ones", Mock())
    monkeypatch.setattr(torch.cuda, "set_device", chosen := Mock())
    assert device.pick_device("auto") == CUDA and not chosen.called
    with pytest.raises(UserError, match="no --device cuda:2 here: choose from cpu, cuda:0, cuda:1"):
        device.pick_device("cuda:2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert str(device.pick_device("auto")) == "cuda:1" == chosen.call_args.args[0]
    with pytest.raises(UserError, match="its own GPU"):
        device.pick_device("cuda:0")


@pytest.mark.parametrize("name", ["cuda", "cuda:x", "mps", "tpu"])
def test_a_device_that_is_not_here_is_refused(name, gpus, monkeypatch):
    gpus(0)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match=f"no --device {name} here: choose from cpu$"):
        device.pick_device(name)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_run_on_a_machine_without_a_gpu_imports_nothing_for_one():
    code = "from algos import vqn; vqn.train(vqn.Args(total_timesteps=32, eval_episodes=1))"
    code += "; import sys; print(*sys.modules)"
    modules = python("-c", code, PYTHONPATH=str(ROOT), PATH="").split()
    assert "common.device" in modules
    assert not {"common.extras.cuda", "common.extras.compiling"}.intersection(modules)


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: np.zeros(10**17),
        lambda: np.zeros((10**12, 10**12)),
        lambda: np.zeros(10**30),
        lambda: np.arange(10**30),
        lambda: torch.zeros(10**17),
        lambda: torch.zeros(10**12, 10**12),
        lambda: torch.zeros(1).expand(10**12, 10**12),
        lambda: torch.linspace(0, 1, 10**30),
        lambda: torch.arange(10**30),
        lambda: torch.arange(1e30),
        lambda: nn.Linear(3, 10**30),
        lambda: [0] * 10**30,
    ],
)
def test_a_size_that_is_refused_gets_a_plain_message(allocate):
    with pytest.raises(Exception) as refusal:
        allocate()
    refusal.value.add_note("how to resume")
    with pytest.raises(UserError, match="out of memory") as plain:
        device.explain_no_memory(refusal.value)
    assert plain.value.__notes__ == ["how to resume"]


@pytest.mark.parametrize("error", [None, ValueError("bad"), OverflowError("math range error")])
def test_other_errors_are_not_blamed_on_memory(error):
    device.explain_no_memory(error)


def test_tensors_come_to_the_cpu_from_any_nest():
    tensor = Mock(spec=torch.Tensor, cpu=lambda: "moved")
    assert device.on_cpu({"a": [tensor, (tensor, 1)]}) == {"a": ["moved", ("moved", 1)]}


@pytest.mark.parametrize("file", ["memory.max", "memory/memory.limit_in_bytes"])
def test_processes_share_a_containers_memory_limit(file, monkeypatch):
    Path("memory").mkdir(), Path(file).write_text("4096\n")
    monkeypatch.setattr(device, "_CGROUP", Path())
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert device.memory_bytes(CPU) == 2048


def test_memory_that_torch_has_cached_counts_as_free(monkeypatch):
    free = [1]
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: free.append(9))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free[-1], 10))
    assert device.memory_bytes(CUDA) == 9


def test_a_save_waits_for_a_reader_on_windows(monkeypatch):
    busy, replace = [True] * 2, os.replace

    def as_on_windows(source, target):
        if busy and Path(target).name == "checkpoint.pt" and Path(target).exists():
            raise PermissionError(13, busy.pop())
        replace(source, target)

    monkeypatch.setattr(os, "replace", as_on_windows)
    train(dqn)
    assert not busy and checkpoint()["step"] == 256


def test_wandb_never_prompts(monkeypatch, capsys):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock(login=Mock(return_value=False)))
    assert train(dqn, track=True)["steps"] == 256 and not wandb.init.called
    assert wandb.login.call_args.kwargs["prompt"] is False
    assert "run wandb login" in capsys.readouterr().err


def test_wandb_hears_of_a_crash(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    train(dqn, "fine", track=True)
    with pytest.raises(ZeroDivisionError):
        train(dqn, env_id="odd_envs:Breaks", env_kwargs={"at": 9}, track=True)
    calls = wandb.init.return_value.finish.call_args_list
    assert [call.kwargs["exit_code"] for call in calls] == [0, 1]


@pytest.mark.parametrize(
    "files, cores",
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(files, cores, monkeypatch):
    Path("cpu").mkdir()
    for name, text in files.items():
        Path(name).write_text(text)
    monkeypatch.setattr(device, "_CGROUP", Path())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    assert device.core_count() == cores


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
def test_a_sweep_fits_its_runs_to_the_cores_and_gpus(
    count, flags, cores, devices, gpus, monkeypatch
):
    gpus(count)
    monkeypatch.setattr(device, "_CGROUP", Path())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(4)), raising=False)
    slots = sweep.make_slots(sweep.make_jobs(sweep.Options(["dqn"]), flags), None)
    assert [slot.cores for slot in slots] == cores
    assert [slot.env.get("CUDA_VISIBLE_DEVICES") for slot in slots] == devices


@pytest.mark.parametrize(
    "count, asked, nccl", [(2, "auto", True), (2, "cpu", False), (1, "auto", False)]
)
def test_nccl_is_asked_for_only_with_a_gpu_for_each_process(count, asked, nccl, gpus, monkeypatch):
    gpus(count)
    for name, value in {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(distributed, "dist", dist := Mock(is_initialized=lambda: False))
    with distributed.process_group(asked):
        assert ("nccl" in dist.init_process_group.call_args.args[0]) == nccl
    if count == 1:
        with pytest.raises(UserError, match="--nproc-per-node 1, or --device cpu"):
            device.pick_device(asked)


def test_a_run_puts_the_processs_settings_back(monkeypatch):
    def settings():
        return torch.get_num_threads(), (torch.tensor(1e-30) * 1e-10).item() == 0, dict(malloc)

    malloc, during = {}, []
    libc = Mock(mallopt=lambda option, value: malloc.update({option: value >> 20}) or 1)
    monkeypatch.setattr(device, "ctypes", Mock(CDLL=lambda _: libc))
    monkeypatch.setattr(device.platform, "libc_ver", lambda: ("glibc", "2.36"))
    train(dqn, threads=2, on_step=lambda run: during.append(settings()))
    assert during[-1] == (2, True, {-1: 1024, -3: 256})
    assert settings() == (1, False, {-1: 64, -3: 32}) and libc.malloc_trim.called


@pytest.mark.parametrize("callers", ["none", "tf32"])
@pytest.mark.parametrize("tf32, expected", [(False, "ieee"), (True, "tf32")])
def test_tf32_holds_on_cuda_for_the_run_alone(callers, tf32, expected, request):
    def settings():
        return [x.fp32_precision for x in (matmul, cudnn.conv, cudnn.rnn)], cudnn.benchmark

    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    usual, matmul.fp32_precision = matmul.fp32_precision, callers
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", usual))
    before = settings()
    with device.tuned_process(CUDA, 1, tf32):
        assert settings() == ([expected] * 3, True)
    assert settings() == before


@pytest.mark.slow
def test_make_refuses_a_python_that_is_too_old_and_replaces_the_venv_that_one_left():
    def make(python):
        command = ["make", "-f", ROOT / "Makefile", f"PYTHON={python}", ".venv/installed"]
        return subprocess.run(command, capture_output=True, text=True)

    Path("requirements.txt").touch(), Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/python").write_text("#!/bin/sh\nexit 1"), Path(".venv/bin/python").chmod(0o755)
    assert "needs Python 3.11" in make(".venv/bin/python").stderr
    assert make(sys.executable).returncode == 0 and Path(".venv/bin/python").is_symlink()
