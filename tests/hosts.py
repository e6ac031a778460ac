"""Machines for tests: network namespaces that are joined only to each other, GPUs and disks."""

import os
import re
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from helpers import ROOT, finish, start

ADDRESSES = ("10.77.0.1", "10.77.0.2", "10.77.0.3")
CAN_TRACE = bool(shutil.which("strace"))
needs_strace = pytest.mark.skipif(not CAN_TRACE, reason="needs strace")


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


def processes_on(host):
    return [int(pid) for pid in ip("netns", "pids", host).split()]


def power_off(host):
    for pid in processes_on(host):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@contextmanager
def network(count):
    """The hosts' names. Each has its address on the link `net`; a lone one has only loopback."""
    names = [f"plainrl-{uuid.uuid4().hex[:8]}" for _ in range(count)]
    try:
        try:
            for name in names:
                ip("netns", "add", name)
                ip("-n", name, "link", "set", "lo", "up")
            if count > 1:
                join(names)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs ip(8) and the right to make network namespaces")
        yield names
    finally:
        for name in names:
            with suppress(OSError, subprocess.CalledProcessError):
                power_off(name)
                ip("netns", "delete", name)


def join(names):
    first, *others = names
    ip("-n", first, "link", "add", "net", "type", "bridge")
    for number, name in enumerate(others):
        port = f"port{number}"
        ip("-n", first, "link", "add", port, "type", "veth", "peer", "net", "netns", name)
        ip("-n", first, "link", "set", port, "master", "net", "up")
    for name, address in zip(names, ADDRESSES, strict=False):
        ip("-n", name, "address", "add", f"{address}/24", "dev", "net")
        ip("-n", name, "link", "set", "net", "up")


def pretend_gpus(monkeypatch, count):
    """Make this host seem to have so many CUDA GPUs, and no other."""
    monkeypatch.setattr("torch.cuda.is_available", lambda: count > 0)
    monkeypatch.setattr("torch.cuda.device_count", lambda: count)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def commands(page, word):
    """The lines of the first block of commands on `page` that has `word`, without comments."""
    blocks = re.findall(r"```(?:ba)?sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    block = next(block for block in blocks if word in block).replace("\\\n", " ")
    return [line.split(" # ")[0].strip() for line in block.splitlines()]


def shell(host, script, *, trace=None, **env):
    """Run `script` on `host`. The file `trace` gets the addresses that its processes use."""
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    calls = "trace=bind,connect,sendto,sendmmsg"
    watch = ["strace", "-D", "-f", "-qq", "--seccomp-bpf", "-e", calls, "-o", trace]
    watch = watch if trace and CAN_TRACE else []
    return start("ip", "netns", "exec", host, *watch, "bash", "-ec", script, **env)


def listening(host):
    return finish(start("ip", "netns", "exec", host, "ss", "-Hltnp")).splitlines()


def addresses(trace, *calls):
    """Each (address, port) that those system calls were given."""
    lines = [x for x in Path(trace).read_text().splitlines() if any(f" {c}(" in x for c in calls)]
    found = re.findall(r'_port=htons\((\d+)\)[^"]*"(?:::ffff:)?([^"]+)"', "\n".join(lines))
    return {(address, int(port)) for port, address in found}


@contextmanager
def small_disk(folder, kilobytes):
    Path(folder).mkdir(exist_ok=True)
    mount = ["mount", "-t", "tmpfs", "-o", f"size={kilobytes}k", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    try:
        yield Path(folder)
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
