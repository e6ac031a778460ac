"""torchrun, on two hosts that are network namespaces with an address each and no other link."""

import copy
import os
import signal
import sys
from pathlib import Path
from unittest.mock import Mock

from algos import dqn
from common import device
from common.errors import UserError
from common.extras.torchrun import process_group

import pytest
import torch
from helpers import (
    ALL,
    ROOT,
    VECTORS,
    brief,
    checkpoint,
    close,
    finish,
    is_learning,
    make_agent,
    metric,
    random_batch,
    same_weights,
    start,
    wait_for,
    words,
)
from hosts import (
    ADDRESSES,
    addresses,
    commands,
    listening,
    needs_strace,
    network,
    pretend_gpus,
    processes_on,
    shell,
)


@pytest.fixture
def hosts():
    with network(2) as names:
        yield names


def torchrun(hosts, node, nodes, *command):
    """Two processes in all, on `nodes` hosts. The second host has a disk of its own."""
    Path("second").mkdir(exist_ok=True)
    flags = {"nnodes": nodes, "node_rank": node, "nproc_per_node": 2 // nodes}
    flags |= {"master_addr": ADDRESSES[0], "master_port": 29500, "local_addr": ADDRESSES[node]}
    launcher = ["ip", "netns", "exec", hosts[node], "env", "-C", "second" if node else "."]
    launcher += [sys.executable, "-m", "torch.distributed.run", *words(flags)]
    return start(*launcher, *command, GLOO_SOCKET_IFNAME="net", CUDA_VISIBLE_DEVICES="")


@pytest.mark.slow
def test_processes_agree_on_everything_but_their_experience_and_leave_no_thread(hosts):
    finish(torchrun(hosts, 0, 1, ROOT / "tests/rank.py"))
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
    assert "gloo" not in first["threads"] + second["threads"], "which can abort a process's exit"
    for name in (*ALL, "vectors", "compiled"):
        assert same_weights(first[name]["agent"], second[name]["agent"]), name
        assert same_weights(first[name]["agent"], checkpoint(name)["parts"]["agent"]), name
        streams = {obs.numpy().tobytes() for found in (first, second) for obs in found[name]["obs"]}
        assert len(streams) == 8 and first[name]["draw"] != second[name]["draw"], name
    torch.testing.assert_close(
        *(first[x]["agent"] for x in ("compiled", "vectors")), atol=1e-4, rtol=0
    )
    assert first["dqn"]["result"] == second["dqn"]["result"]
    replays = [each["own"]["replay"] for each in checkpoint("dqn")["processes"]]
    assert [replay["adds"] for replay in replays] == [96 // 8] * 2  # steps count over both
    for name, reason in (("score", "stop_at_return"), ("time", "max_minutes")):
        assert first[name] == second[name] and first[name]["stop_reason"] == reason
        assert checkpoint(name)["step"] == first[name]["steps"]
    assert "not empty" in first["refusal"] and first["refusal"] == second["refusal"]
    with pytest.raises(UserError, match="resume it with 2"):
        dqn.train(dqn.Args(resume="dqn"))

    torch.manual_seed(0)  # the same update, in one process on the joined batch
    (agent, args), batch = make_agent(dqn), random_batch(VECTORS, 10)
    optimizers = {"sgd": torch.optim.SGD(agent.parameters(), 1)}
    dqn.update(agent, copy.deepcopy(agent), optimizers, batch, args)
    torch.testing.assert_close(second["update"], agent.state_dict())
    close(
        second["moments"]["variance"][0], batch.obs.var(0, correction=0), "variances are averaged"
    )


@pytest.mark.slow
def test_two_hosts_survive_a_kill_resume_and_stop_together(hosts):
    def launch(*flags):
        return [torchrun(hosts, node, 2, ROOT / "algos/dqn.py", *flags) for node in (0, 1)]

    nodes = launch("--run-dir=run", *words(brief("dqn")), "--total-timesteps=1e9")
    wait_for(is_learning, nodes[0])
    [worker] = set(processes_on(hosts[1])) - {nodes[1].pid}
    os.kill(worker, signal.SIGKILL)
    assert "lost contact with another process" in finish(nodes[0], 1)
    finish(nodes[1], 1)
    assert (step := checkpoint()["step"]) >= 1000 and len(checkpoint()["processes"]) == 2

    nodes = launch("--resume=run")
    wait_for(lambda: metric("losses/loss")[-1][0] > step, nodes[0])
    nodes[1].send_signal(signal.SIGINT)  # Ctrl-C on the host that writes nothing
    assert "To go on: start torchrun on each host" in finish(nodes[0], None)
    assert "dqn on" not in finish(nodes[1], None)
    assert checkpoint()["step"] > step and len(checkpoint()["processes"]) == 2
    assert not list(Path("second").iterdir())


@pytest.mark.slow
@needs_strace
def test_the_docs_command_for_one_host_keeps_to_loopback():
    [command] = commands("scaling.md", "torchrun")
    Path("algos").symlink_to(ROOT / "algos")
    flags = words(brief("ppo") | {"total_timesteps": 10**9, "run_dir": "run"})
    with network(2) as [host, _]:  # a host with another interface to listen on
        script = " ".join(["exec env", command, *flags])
        process = shell(host, script, trace="trace", CUDA_VISIBLE_DEVICES="")
        wait_for(is_learning, process)
        sockets = listening(host)
        process.send_signal(signal.SIGINT)
        output = finish(process, None)
    assert sockets and all(line.split()[3].startswith("127.0.0.1:") for line in sockets), sockets
    used = addresses("trace", "bind", "connect", "sendto", "sendmmsg")
    assert {address for address, _ in used} <= {"127.0.0.1", "::1"}, used
    assert len(checkpoint()["processes"]) == 2
    launcher = " ".join(command.split(" algos/")[0].split())
    assert f"To go on: {launcher} algos/ppo.py --resume run" in output


@pytest.mark.parametrize(
    "count, asked, nccl", [(2, "auto", True), (2, "cpu", False), (1, "auto", False)]
)
def test_nccl_is_asked_for_only_with_a_gpu_for_each_process(count, asked, nccl, monkeypatch):
    pretend_gpus(monkeypatch, count)
    for name, value in {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("common.extras.torchrun.dist", dist := Mock(is_initialized=lambda: False))
    with process_group(asked):
        assert ("nccl" in dist.init_process_group.call_args.args[0]) == nccl
    if count == 1:
        with pytest.raises(UserError, match="--nproc-per-node 1, or --device cpu"):
            device.pick_device(asked)
