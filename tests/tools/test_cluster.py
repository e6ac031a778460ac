"""actors and sweep on Ray, which runs only on the test's own hosts, with a home of its own."""

import json
import os
import shlex
import signal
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
    power_off,
    processes_on,
    shell,
)
from stand_in_actors import train_with_actors

HEAD = f"{ADDRESSES[0]}:6379"
BRIEF = words(brief("dqn") | {"num_steps": 8})
ACTORS, SWEEP = ROOT / "tools/actors.py", ROOT / "tools/sweep.py"
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}
# Ray connects a UDP socket to these to learn its own address, which sends nothing.
ROUTE_LOOKUPS = {("8.8.8.8", 53), ("2001:4860:4860::8888", 53)}


def python_line(*command):
    return shlex.join(["exec", "python", *map(str, command)])


class Hosts:
    """A cluster that the docs' own commands start. The head has no core to give, and each other
    host two cores and a GPU. What its processes connect to is traced, in `folder`.
    """

    def __init__(self, names, folder):
        self.names, self.folder = names, folder
        lines = [x.replace("10.0.0.", "10.77.0.") for x in commands("actors.md", "ray start")]
        first = next(index for index, line in enumerate(lines) if line.startswith("ray start"))
        self.head, self.other = lines[first : first + 2]
        self.env = {"HOME": str(folder), "RAY_TMPDIR": str(folder)}
        setup = "\n".join([*lines[:first], "env"])
        variables = dict(x.partition("=")[::2] for x in finish(self.run(0, setup)).splitlines())
        # Ray is never started without these.
        assert (
            folder / "ray_bootstrap_config.yaml"
        ).exists() and QUIET.items() <= variables.items()
        self.env |= {name: value for name, value in variables.items() if name.startswith("RAY_")}
        self.env["RAY_health_check_period_ms"] = "300"  # a lost host is noticed ten times as soon

    def run(self, number, script, trace=None, **env):
        host = self.names[number]
        return shell(host, script, trace=trace, TEST_HOST=host, **self.env | env)

    def python(self, *command, **options):
        return self.run(0, python_line(*command), **options)

    def actors(self, script, *flags, **options):
        return self.python(ACTORS, script, "--address", HEAD, *BRIEF, *flags, **options)

    def servers(self, number):
        """The head's own process, and those of the host's node."""
        pids = processes_on(self.names[number])
        return [pid for pid in pids if read(pid, "comm") in ("gcs_server\n", "raylet\n")]

    def start_what_is_down(self):
        if not self.servers(0):
            for name in self.names:
                power_off(name)
            self.start(0, f"{self.head} --num-cpus=0")
        for number in (number for number in (1, 2) if not self.servers(number)):
            command = self.other.replace(ADDRESSES[1], ADDRESSES[number])
            self.start(number, f"{command} --num-cpus=2 --num-gpus=1")

    def start(self, number, command):
        log = self.folder / f"{time.monotonic_ns()}.log"
        command += f" --object-store-memory=100000000 &> {log}"
        assert self.run(number, command, log.with_suffix(".trace")).wait() == 0, log.read_text()


@pytest.fixture(scope="module")
def hosts():
    """The folder's path is short, as Ray's sockets go in it."""
    with tempfile.TemporaryDirectory() as folder, network(3) as names:
        yield Hosts(names, Path(folder))


@pytest.fixture
def cluster(hosts):
    hosts.start_what_is_down()
    return hosts


def read(pid, file):
    with suppress(OSError):
        return Path(f"/proc/{pid}/{file}").read_text()
    return ""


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


def weights(folder):
    return checkpoint(folder)["parts"]["agent"]


@pytest.fixture
def host():
    with network(1) as [name]:
        yield name


@pytest.mark.slow
def test_a_private_ray_replaces_an_actor_saves_when_stopped_and_leaves_nothing(host):
    def actors(*flags):
        env = QUIET | {"HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        return shell(host, python_line(ACTORS, "dqn", *flags), **env)

    (home := Path("home").resolve()).mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    flags = ["--env-id=cluster_envs:Witness", *witnessed(), "--n-step=3", "--run-dir=run", *BRIEF]
    process = actors(*flags, "--total-timesteps=1e9", "--buffer-size=1e6", "--train-frequency=64")
    wait_for_steps(process, 0)
    sockets = listening(host)
    assert sockets and all("127.0.0.1" in line.split()[3] for line in sockets), sockets
    first, second = notes().keys() - {process.pid}
    assert notes()[first]["HOME"] == str(home)
    os.kill(first, signal.SIGKILL)
    wait_for(lambda: len(notes()) == 4, process)
    wait_for_steps(process)
    process.send_signal(signal.SIGINT)
    output = finish(process, 130)
    assert "and is replaced" in output and f"python {ACTORS} dqn --resume run" in output
    assert_nothing_runs_on(host)

    spec = Spec(obs_shape=(1,), num_actions=3)
    replay = Replay(spec, capacity=10**6, num_envs=4, gamma=1, n_step=3)
    replay.load_state_dict(checkpoint()["processes"][0]["own"]["replay"])
    batch = replay.sample(50_000)  # each step counts up by one, and its reward is 1
    assert ((batch.next_obs - batch.obs)[:, 0] == batch.rewards).all()


@pytest.mark.slow
def test_three_hosts_learn_from_a_fork_what_one_process_does(cluster):
    fork.main(["dqn", "mine.py"])
    flags = ["--num-actors=2", "--per", "--n-step=3", "--run-dir=spread"]
    finish(cluster.actors("mine.py", *flags, trace=cluster.folder / "actors.trace"))
    train_with_actors(dqn, "here", num_actors=2, per=True, n_step=3)
    assert same_weights(weights("spread"), weights("here"))
    assert metric("charts/episodic_return", "spread") == metric("charts/episodic_return", "here")
    assert HEAD not in Path("spread/config.json").read_text()


@pytest.mark.slow
@needs_strace
def test_the_docs_cluster_asks_for_its_token_and_contacts_only_its_hosts(cluster):
    assert "token" in finish(cluster.actors("dqn", RAY_AUTH_TOKEN="another"), 2)
    sockets = [line.split()[3] for host in cluster.names for line in listening(host)]
    assert any(x.endswith(":6379") for x in sockets)
    assert not any(x.endswith(":8265") for x in sockets)  # the dashboard's
    assert len(traces := list(cluster.folder.glob("*.trace"))) >= 3
    for trace in traces:
        used = addresses(trace, "connect") - ROUTE_LOOKUPS | addresses(trace, "sendto", "sendmmsg")
        assert {address for address, _ in used} <= {"127.0.0.1", "::1", *ADDRESSES}, used


@pytest.mark.slow
def test_an_env_that_fails_on_an_actors_host_stops_the_run_with_the_cause(cluster):
    """One learner's process meets the three faults in turn, as it is slow to start."""
    flags = ["dqn", "--address", HEAD, *BRIEF, "--env-id=cluster_envs:Witness", *witnessed()]
    program = f"""
import pathlib, sys, traceback
sys.path.insert(0, {str(ROOT)!r})
from tools import actors
for fault in ("refuse", "raise", "crash"):
    (note := pathlib.Path("notes", fault)).touch()
    try:
        actors.main([*{flags!r}, "--num-actors=1", f"--run-dir={{fault}}"])
    except (SystemExit, RuntimeError):
        traceback.print_exc(0)
    note.unlink()
    print("-- next --", file=sys.stderr)
"""
    *outputs, _ = finish(cluster.python("-c", program)).split("-- next --")
    causes = {
        "refuse": "error: an actor can't start on its host",
        "raise": "ValueError: the simulator broke",
        "crash": "error: actor 0 died 3 times in one round",
    }
    for (fault, cause), output in zip(causes.items(), outputs, strict=True):
        assert cause in output and f"--address {HEAD} --resume {fault}" in output


@pytest.mark.slow
def test_a_sweep_keeps_to_the_gpus_is_stopped_and_outlives_a_host(cluster):
    fork.main(["dqn", "mine.py"])
    flags = brief("dqn") | {"total_timesteps": 3000, "train_frequency": 64}
    command = [SWEEP, "--address", HEAD, "--algos", "mine.py", "--env-ids", "cluster_envs:Witness"]
    command += ["--out=s", "--", *words(flags), "--checkpoint-minutes=0.01", *witnessed()]

    def steps():
        return {x.parent: checkpoint(x.parent)["step"] for x in Path("s").glob("*/checkpoint.pt")}

    Path("notes/slow").touch()
    process = cluster.python(*command)
    wait_for(lambda: len(steps()) == 2 and all(steps().values()), process)
    process.send_signal(signal.SIGINT)
    assert "The same command goes on" in finish(process, 130)
    places = sorted((x["TEST_HOST"], x["CUDA_VISIBLE_DEVICES"]) for x in notes().values())
    assert places == sorted((host, "0") for host in cluster.names[1:])  # the third run waited
    for run, step in steps().items():
        assert f"Saved at step {step:,}" in Path(f"{run}.log").read_text()

    process = cluster.python(*command)
    wait_for(lambda: len(notes()) == 4, process)
    power_off(cluster.names[2])
    Path("notes/slow").unlink()
    output = finish(process)
    assert "lost its host" in output and "[3/3]" in output and "FAILED" not in output
    assert list(steps().values()) == [3000] * 3 and Path("s/plot.png").exists()
    assert "| cluster_envs:Witness | mine |" in Path("s/table.md").read_text()
    for run in steps():
        logged = [step for step, _ in metric("charts/episodic_return", run)]
        assert len(set(logged)) == len(logged) and list(run.glob("events.*"))


@pytest.mark.slow
def test_actors_outlive_a_host_and_the_run_is_saved_when_the_head_is_lost(cluster):
    flags = ["--env-id=cluster_envs:Witness", *witnessed(), "--total-timesteps=1e9"]
    process = cluster.actors(
        "dqn", *flags, "--num-actors=1", "--train-frequency=64", "--run-dir=run"
    )
    wait_for_steps(process, 0)
    [used] = {note["TEST_HOST"] for note in notes().values()} - {cluster.names[0]}
    power_off(used)
    wait_for(lambda: len(notes()) == 3, process)
    wait_for_steps(process)
    for pid in cluster.servers(0):
        os.kill(pid, signal.SIGKILL)
    output = finish(process, 1)
    assert "is replaced" in output and "lost the Ray cluster" in output
    assert "Saved at step" in output and checkpoint()["step"] > 2000
    assert not any("spawn_main" in read(pid, "cmdline") for pid in processes_on(cluster.names[0]))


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
