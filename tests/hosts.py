"""Hosts for tests: network namespaces that are joined to each other, and to nothing else."""

import os
import signal
import subprocess
import uuid
from contextlib import contextmanager, suppress

import pytest

ADDRESSES = ("10.77.0.1", "10.77.0.2", "10.77.0.3")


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
