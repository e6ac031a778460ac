"""actors and sweep on Ray, which runs only on the test's own hosts, with a home of its own."""

import json
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from algos import dqn
from common.errors import UserError
from common.replay import Replay
from common.spaces import Spec
from tools import fork, sweep
from tools.cluster import sweeping

import pytest
from helpers import (
    ROOT,
    brief,
    checkpoint,
    finish,
    is_learning,
    metric,
    same_weights,
    start,
    wait_for,
    words,
)
from hosts import ADDRESSES, network, power_off, processes_on
from stand_in_actors import train_with_actors

HEAD = f"{ADDRESSES[0]}:6379"
BRIEF = words(brief("dqn") | {"num_steps": 8})
ACTORS, SWEEP = ROOT / "tools/actors.py", ROOT / "tools/sweep.py"


def on(host, *command, alone=False, **env):
    home = Path("home").resolve()
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    env |= {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "TEST_HOST": host}
    env |= {} if alone else {"RAY_USAGE_STATS_REPORT_URL": ""}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a token for tests"}
    env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"} if alone else {}
    return start("ip", "netns", "exec", host, sys.executable, *command, **env)


def start_ray(hosts, scratch, *resources):
    """`resources` has each host's flags. The first is the head, whose cores are the learner's."""
    for number, (host, own) in enumerate(zip(hosts, resources, strict=True)):
        head = ["--head", "--include-dashboard=false", f"--temp-dir={scratch}"]
        flags = [f"--address={HEAD}"] if number else head
        flags += [f"--node-ip-address={ADDRESSES[number]}", "--object-store-memory=100000000"]
        assert on(host, "-m", "ray.scripts.scripts", "start", *flags, *own.split()).wait() == 0


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory() as folder:  # short, as Ray's sockets go in it
        yield folder


@pytest.fixture
def hosts(scratch):
    with network(3) as names:
        yield names


@pytest.fixture
def host():
    with network(1) as [name]:
        yield name


def witnessed():
    Path("notes").mkdir(exist_ok=True)
    kwargs = json.dumps({"folder": str(Path("notes").resolve())})
    return [f"--env-kwargs={kwargs}"]


def notes():
    return {int(x.stem): json.loads(x.read_text() or "{}") for x in Path("notes").glob("*.json")}


def wait_for_steps(process, more=1000):
    def step():
        return [(0, 0), *metric("charts/SPS")][-1][0] if is_learning() else 0

    goal = step() + more
    wait_for(lambda: step() > goal, process)


def assert_nothing_runs_on(host):
    deadline = time.monotonic() + 60
    while (left := processes_on(host)) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not left


def command_of(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    return b""


def weights(folder):
    return checkpoint(folder)["parts"]["agent"]


@pytest.mark.slow
def test_a_private_ray_replaces_an_actor_and_ctrl_c_saves_and_leaves_nothing(host):
    flags = ["--env-id=cluster_envs:Witness", *witnessed(), "--n-step=3", "--run-dir=run", *BRIEF]
    flags += ["--total-timesteps=1e9", "--buffer-size=1e6"]
    process = on(host, ACTORS, "dqn", *flags, alone=True)
    wait_for_steps(process)
    listening = finish(start("ip", "netns", "exec", host, "ss", "-Hltn")).splitlines()
    assert listening and all("127.0.0.1" in line.split()[3] for line in listening), listening
    first, second = notes().keys() - {process.pid}
    assert notes()[first]["HOME"] == str(Path("home").resolve())
    os.kill(first, signal.SIGKILL)
    wait_for(lambda: len(notes()) == 4, process)
    wait_for_steps(process)
    process.send_signal(signal.SIGINT)
    output = finish(process, 130)
    assert "and is replaced" in output and f"python {ACTORS} dqn --resume run" in output
    assert_nothing_runs_on(host)

    replay = Replay(
        Spec(obs_shape=(1,), num_actions=3), capacity=10**6, num_envs=4, gamma=1, n_step=3
    )
    replay.load_state_dict(checkpoint()["processes"][0]["own"]["replay"])
    batch = replay.sample(200_000)  # each step counts up by one, and pays 1
    assert ((batch.next_obs - batch.obs)[:, 0] == batch.rewards).all()

    step = checkpoint()["step"] + 64
    flags = ["--resume=run", "--num-actors=1", f"--total-timesteps={step}"]
    finish(on(host, ACTORS, "dqn", *flags, alone=True))
    assert checkpoint()["step"] == step
    assert_nothing_runs_on(host)


@pytest.mark.slow
def test_three_hosts_learn_what_one_process_does_and_outlive_hosts_and_faults(hosts, scratch):
    def actors(script, *flags):
        return on(hosts[0], ACTORS, script, "--address", HEAD, *BRIEF, *flags)

    start_ray(hosts, scratch, "--num-cpus=0", "--num-cpus=2", "--num-cpus=2")
    fork.main(["dqn", "mine.py"])
    finish(actors("mine.py", "--num-actors=3", "--per", "--n-step=3", "--run-dir=spread"))
    train_with_actors(dqn, "here", num_actors=3, per=True, n_step=3)
    assert same_weights(weights("spread"), weights("here"))
    assert metric("charts/episodic_return", "spread") == metric("charts/episodic_return", "here")
    assert HEAD not in Path("spread/config.json").read_text()

    flags = ["--env-id=cluster_envs:Witness", *witnessed(), "--total-timesteps=1e9"]
    for fault, message in (
        ("refuse", "error: an actor can't start on its host"),
        ("raise", "ValueError: the simulator broke"),
        ("crash", "died 3 times in one round"),
    ):
        Path("notes", fault).touch()
        output = finish(actors("dqn", *flags, "--num-actors=1", f"--run-dir={fault}"), 1)
        assert message in output and f"--address {HEAD} --resume {fault}" in output
        Path("notes", fault).unlink()

    before = notes().keys()
    process = actors("dqn", *flags, "--run-dir=run")
    wait_for_steps(process)
    used = {note["TEST_HOST"] for pid, note in notes().items() if pid not in before} - {hosts[0]}
    power_off(used.pop())
    wait_for_steps(process, 3000)
    for pid in processes_on(hosts[0]):  # the head, and the learner's own node
        with suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text().strip() in ("gcs_server", "raylet"):
                os.kill(pid, signal.SIGKILL)
    output = finish(process, 1)
    assert "is replaced" in output and "lost the Ray cluster" in output
    assert "Saved at step" in output and checkpoint()["step"] > 4000
    assert not any(b"spawn_main" in command_of(pid) for pid in processes_on(hosts[0]))


@pytest.mark.slow
def test_a_sweep_keeps_to_the_gpus_is_stopped_and_outlives_a_host(hosts, scratch):
    start_ray(hosts, scratch, "--num-cpus=1", *["--num-cpus=2 --num-gpus=1"] * 2)
    fork.main(["dqn", "mine.py"])
    flags = words(brief("dqn") | {"total_timesteps": 6000, "checkpoint_minutes": 0.02})
    command = [SWEEP, "--address", HEAD, "--algos", "mine.py", "--env-ids", "cluster_envs:Witness"]
    command += ["--out=s", "--", *flags, *witnessed()]

    def steps():
        return {x.parent: checkpoint(x.parent)["step"] for x in Path("s").glob("*/checkpoint.pt")}

    Path("notes/slow").touch()
    process = on(hosts[0], *command)
    wait_for(lambda: len(steps()) == 2 and all(steps().values()), process)
    process.send_signal(signal.SIGINT)
    assert "The same command goes on" in finish(process, 130)
    places = sorted((x["TEST_HOST"], x["CUDA_VISIBLE_DEVICES"]) for x in notes().values())
    assert places == sorted((host, "0") for host in hosts[1:])  # the third run waited for a GPU
    stopped = steps()
    assert all(
        f"Saved at step {x:,}" in Path(f"{run}.log").read_text() for run, x in stopped.items()
    )

    process = on(hosts[0], *command)
    wait_for(lambda: len(notes()) == 4, process)
    power_off(hosts[2])
    Path("notes/slow").unlink()
    output = finish(process)
    assert "lost its host" in output and "[3/3]" in output and "FAILED" not in output
    assert list(steps().values()) == [6000] * 3 and Path("s/plot.png").exists()
    assert "| cluster_envs:Witness | mine |" in Path("s/table.md").read_text()
    for run in steps():
        logged = [step for step, _ in metric("charts/episodic_return", run)]
        assert len(set(logged)) == len(logged) and list(run.glob("events.*"))


def test_a_run_asks_for_its_threads_its_workers_and_a_gpu_if_there_are_any():
    def needs(flags, *hosts):
        [job] = sweep.make_jobs(sweep.Options(["dqn"], seeds=[1]), flags.split())
        return tuple(sweeping.needs(job, list(hosts)).values())

    small, large = {"CPU": 2, "GPU": 1}, {"CPU": 8}
    assert needs("", large) == (1, 0) and needs("", small, large) == (1, 1)
    assert needs("--device cpu --threads 2 --env-workers=4", small, large) == (6, 0)
    for flags, hosts in (("--device cuda", [large]), ("--threads 4", [small, large])):
        with pytest.raises(UserError, match="no host of the cluster has"):
            needs(flags, *hosts)


def test_a_folder_that_comes_home_deletes_no_file():
    Path("run").mkdir()
    Path("run/events.out.tfevents.1.mine").write_text("mine")
    sweeping.write_folder(Path("run"), {"events.out.tfevents.2.host": b"new"})
    assert sorted(file.read_text() for file in Path("run").iterdir()) == ["mine", "new"]
