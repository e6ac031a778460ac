"""Choosing and setting up a GPU, as far as stand-ins for one can show."""

import os
from pathlib import Path
from unittest.mock import Mock

from common import device
from common.errors import UserError

import pytest
import torch
from hosts import pretend_gpus

CUDA = torch.device("cuda")


def test_a_gpu_that_torch_cannot_see_is_not_passed_over_in_silence(monkeypatch, capsys):
    pretend_gpus(monkeypatch, 0)
    Path("nvidia-smi").write_text("#!/bin/sh\necho GPU 0: Tesla"), Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    assert device.pick_device("auto").type == "cpu"
    assert "using the CPU, as this torch has no CUDA" in capsys.readouterr().err
    assert device.pick_device("cpu").type == "cpu" and not capsys.readouterr().err
    with pytest.raises(UserError, match="needs a newer driver"):
        device.pick_device("cuda:0")


def test_a_gpu_that_torch_has_no_kernels_for_is_not_used(monkeypatch, capsys):
    pretend_gpus(monkeypatch, 1)
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError("no kernel image")))
    assert device.pick_device("auto").type == "cpu" and "no kernel image" in capsys.readouterr().err
    with pytest.raises(UserError, match="no kernel image.*install"):
        device.pick_device("cuda")


def test_each_torchrun_process_takes_its_own_gpu(monkeypatch):
    pretend_gpus(monkeypatch, 2)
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
def test_a_device_that_is_not_here_is_refused(name, monkeypatch):
    pretend_gpus(monkeypatch, 0)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match=f"no --device {name} here: choose from cpu$"):
        device.pick_device(name)


def test_memory_that_torch_has_cached_counts_as_free(monkeypatch):
    free = [1]
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: free.append(9))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free[-1], 10))
    assert device.memory_bytes(CUDA) == 9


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
