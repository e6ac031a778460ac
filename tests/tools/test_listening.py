"""The docs' own commands for torchrun and Ray: what they listen on, and whom they contact."""

import os
import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import ROOT, brief, checkpoint, finish, is_learning, start, wait_for, words
from hosts import ADDRESSES, network

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("strace"), reason="needs strace"),
]
# Ray connects a UDP socket to these to learn its own address, which sends nothing.
ROUTE_LOOKUPS = {("8.8.8.8", 53), ("2001:4860:4860::8888", 53)}


def commands(page, word):
    """The lines of the first block of commands on `page` that has `word`, without comments."""
    blocks = re.findall(r"```(?:ba)?sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    block = next(block for block in blocks if word in block).replace("\\\n", " ")
    return [line.split(" # ")[0].strip() for line in block.splitlines()]


def shell(host, script, *, trace=None, **env):
    """Run `script` on `host`. The file `trace` gets the addresses that its processes use."""
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    calls = "trace=bind,connect,sendto,sendmmsg"
    watch = (
        ["strace", "-D", "-f", "-qq", "--seccomp-bpf", "-e", calls, "-o", trace] if trace else []
    )
    return start("ip", "netns", "exec", host, *watch, "bash", "-ec", script, **env)


def listening(host):
    return finish(start("ip", "netns", "exec", host, "ss", "-Hltnp")).splitlines()


def addresses(trace, *calls):
    """Each (address, port) that those system calls were given."""
    lines = [x for x in Path(trace).read_text().splitlines() if any(f" {c}(" in x for c in calls)]
    found = re.findall(r'_port=htons\((\d+)\)[^"]*"(?:::ffff:)?([^"]+)"', "\n".join(lines))
    return {(address, int(port)) for port, address in found}


def test_torchrun_on_one_host_keeps_to_loopback():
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


def test_a_ray_cluster_asks_for_its_token_and_contacts_only_its_hosts():
    lines = [x.replace("10.0.0.", "10.77.0.") for x in commands("actors.md", "ray start")]
    first = next(index for index, line in enumerate(lines) if line.startswith("ray start"))
    setup, (head, other, _) = "\n".join(lines[:first]), lines[first:]
    (home := Path("home").resolve()).mkdir()
    small = "--num-cpus=1 --object-store-memory=100000000"
    with tempfile.TemporaryDirectory() as scratch, network(2) as hosts:
        env = {"HOME": str(home), "RAY_TMPDIR": scratch}
        variables = finish(shell(hosts[0], f"{setup}\nenv", **env)).splitlines()
        # Ray is never started without these.
        assert (home / "ray_bootstrap_config.yaml").exists()
        assert {"RAY_USAGE_STATS_ENABLED=0", "RAY_USAGE_STATS_REPORT_URL="} <= set(variables)
        for host, command in zip(hosts, (head, other), strict=True):
            assert shell(host, f"{setup}\n{command} {small}", trace=host, **env).wait() == 0

        flags = [f"--address={ADDRESSES[0]}:6379", "--run-dir=run", *words(brief("dqn"))]
        tool = " ".join([f"python {ROOT}/tools/actors.py dqn --num-actors=2", *flags])
        stranger = f"{setup}\nRAY_AUTH_TOKEN=another {tool}"
        assert "token" in finish(shell(hosts[0], stranger, **env), 2)
        finish(shell(hosts[0], f"{setup}\n{tool}", trace="tool", **env))
        assert checkpoint()["step"] == 256
        sockets = [line.split()[3] for host in hosts for line in listening(host)]
    assert any(x.endswith(":6379") for x in sockets)
    assert not any(x.endswith(":8265") for x in sockets)  # the dashboard's
    for trace in (*hosts, "tool"):
        used = addresses(trace, "connect") - ROUTE_LOOKUPS | addresses(trace, "sendto", "sendmmsg")
        assert {address for address, _ in used} <= {"127.0.0.1", "::1", *ADDRESSES}, used
