"""torchrun, on two hosts that are network namespaces with an address each and no other link."""

import copy
import os
import signal
import sys
from pathlib import Path

from algos import dqn
from common.errors import UserError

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
    random_batch,
    same_weights,
    start,
    wait_for,
    words,
)
from hosts import ADDRESSES, network, processes_on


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
def test_processes_agree_on_everything_but_their_experience(hosts):
    finish(torchrun(hosts, 0, 1, ROOT / "tests/rank.py"))
    first, second = (torch.load(f"rank{rank}.pt") for rank in (0, 1))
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
    assert [replay["adds"] for replay in replays] == [320 // 8] * 2  # steps count over both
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
def test_no_gloo_thread_outlives_a_run_to_abort_its_exit(hosts):
    Path("program.py").write_text(f"""
import pathlib, sys
sys.path.insert(1, {str(ROOT)!r})
from algos import dqn
dqn.train(dqn.Args(run_dir="run", **{brief("dqn")!r}))
print("threads:", [file.read_text() for file in pathlib.Path("/proc/self/task").glob("*/comm")])
""")
    output = finish(torchrun(hosts, 0, 1, "program.py"))
    assert output.count("threads:") == 2 and "gloo_" not in output


@pytest.mark.slow
def test_two_hosts_stop_together_survive_a_kill_and_resume(hosts):
    def launch(*flags):
        return [torchrun(hosts, node, 2, ROOT / "algos/dqn.py", *flags) for node in (0, 1)]

    nodes = launch("--run-dir=run", *words(brief("dqn")), "--total-timesteps=1e9")
    wait_for(is_learning, nodes[0])
    nodes[1].send_signal(signal.SIGINT)  # Ctrl-C on the host that writes nothing
    assert "To go on: start torchrun on each host" in finish(nodes[0], None)
    assert "dqn on" not in finish(nodes[1], None)
    step = checkpoint()["step"]
    assert step >= 1000 and len(checkpoint()["processes"]) == 2

    nodes = launch("--resume=run")
    size = Path("run/metrics.csv").stat().st_size
    wait_for(lambda: Path("run/metrics.csv").stat().st_size > size, nodes[0])
    [worker] = set(processes_on(hosts[1])) - {nodes[1].pid}
    os.kill(worker, signal.SIGKILL)
    assert "lost contact with another process" in finish(nodes[0], 1)
    finish(nodes[1], 1)
    assert checkpoint()["step"] > step and len(checkpoint()["processes"]) == 2
    step = checkpoint()["step"]

    for node in launch("--resume=run", f"--total-timesteps={step + 64}"):
        finish(node)
    assert checkpoint()["step"] == step + 64 and not list(Path("second").iterdir())
