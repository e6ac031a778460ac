"""A sweep's runs on a Ray cluster. Each folder comes home whenever its run has saved."""

import os
import shutil
import subprocess
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from common.checkpoints import explaining_writes, replacing
from common.errors import RunError, UserError, say
from tools.cluster.connection import Cluster, why
from tools.scripts import ALGOS, script_path
from tools.scripts.jobs import Job

MOST_LOSSES = 3  # of one run's host
Files = dict[str, bytes]  # by their paths within a run's folder


class News(NamedTuple):
    status: int | None  # the run's, once it has ended
    output: bytes  # since the last news
    files: Files  # all of them, if it has saved since then


def read_folder(folder: Path) -> Files:
    """The checkpoint is read first, so that the logs reach at least as far as it does."""
    files = {}
    for path in sorted(folder.rglob("*"), key=lambda path: path.name != "checkpoint.pt"):
        with suppress(FileNotFoundError):  # the run is still writing
            if path.is_file() and not path.is_symlink() and path.suffix != ".partial":
                files[path.relative_to(folder).as_posix()] = path.read_bytes()
    return files


def write_folder(folder: Path, files: Files) -> None:
    """What marks a run as able to resume, or as finished, is written last."""
    for name in sorted(files, key=lambda name: (name == "result.json", name == "checkpoint.pt")):
        with explaining_writes(folder):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name) as file:
            file.write(files[name])


class Runner:
    """One run's process, on the host that Ray chose, in a scratch folder there."""

    def __init__(self, job: Job, source: bytes | None, files: Files, cwd: str) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="plainrl-"))
        script = self.scratch / job.script.name if source else script_path(job.script.stem)
        if source:
            script.write_bytes(source)
        self.job = job = Job(script, job.flags, self.scratch / job.folder.name)
        write_folder(job.folder, files)
        self.read, self.saved_at = 0, self.save_time()
        with job.log.open("wb") as log:
            self.process = subprocess.Popen(
                job.command(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=cwd if os.path.isdir(cwd) else self.scratch,
            )

    def save_time(self) -> int:
        file = self.job.folder / "checkpoint.pt"
        return file.stat().st_mtime_ns if file.exists() else 0

    def news(self, *, stop: bool = False) -> News:
        if stop:
            self.process.terminate()  # it saves its checkpoint
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(None if stop else 1)
        status, before, self.saved_at = self.process.poll(), self.saved_at, self.save_time()
        fresh = status is not None or self.saved_at != before
        with self.job.log.open("rb") as log:
            log.seek(self.read)
            output, self.read = log.read(), log.tell()
        news = News(status, output, read_folder(self.job.folder) if fresh else {})
        if status is not None:
            shutil.rmtree(self.scratch, ignore_errors=True)
        return news


@dataclass
class Placed:
    job: Job
    runner: Any
    call: Any  # for its next news
    started: bool = False

    def receive(self, ray: Any) -> int | None:
        """Keep what the runner has sent. Returns the run's status, if it has ended."""
        news: News = ray.get(self.call)
        with explaining_writes(self.job.log), self.job.log.open("ab") as log:
            log.write(news.output)
        write_folder(self.job.folder, news.files)
        self.started = True
        return news.status


def needs(job: Job, hosts: list[dict[str, float]]) -> dict[str, int]:
    """The cores and GPUs to hold for a run. `--device auto` takes a GPU if the cluster has any."""
    cores, device = job.number("--threads", 1), job.flag("--device", "auto")
    cores += job.number("--env-workers", 0)
    gpus = int(device.startswith("cuda") or device == "auto" and any("GPU" in x for x in hosts))
    if not any(host.get("CPU", 0) >= cores and host.get("GPU", 0) >= gpus for host in hosts):
        raise UserError(
            f"no host of the cluster has {cores} core(s) and {gpus} GPU(s) for a run: "
            "change --threads, --env-workers or --device"
        )
    return {"num_cpus": cores, "num_gpus": gpus}


def place(ray: Any, job: Job, resources: dict[str, int]) -> Placed:
    job.make_way()
    ours = job.script.stem in ALGOS and job.script == script_path(job.script.stem)
    source = None if ours else job.script.read_bytes()
    runner = ray.remote(**resources)(Runner).remote(
        job, source, read_folder(job.folder), os.getcwd()
    )
    return Placed(job, runner, runner.news.remote())


def run_on_cluster(jobs: list[Job], address: str, most: int | None) -> list[Job]:
    """Run them all, at most `most` at a time. Returns those that failed."""
    with Cluster(address) as cluster:
        hosts = [node["Resources"] for node in cluster.ray.nodes() if node["Alive"]]
        resources = {job.folder: needs(job, hosts) for job in jobs}
        # Ray holds back those that have no room. A few of them show an autoscaler the demand.
        most = most or 2 * int(sum(host.get("CPU", 0) for host in hosts))
        running: list[Placed] = []
        try:
            return _conduct(cluster, jobs, resources, running, most)
        except BaseException:
            with suppress(RunError):  # with no cluster, the last checkpoints are all there is
                _stop(cluster, running)
            say("Stopped. The same command goes on from here.")
            raise


def _conduct(
    cluster: Cluster, jobs: list[Job], resources: dict[Path, Any], running: list[Placed], most: int
) -> list[Job]:
    ray, waiting, failed, losses = cluster.ray, jobs[::-1], [], Counter[Path]()
    while waiting or running:
        while waiting and len(running) < most:
            job = waiting.pop()
            running.append(place(ray, job, resources[job.folder]))
        cluster.check()
        calls = [each.call for each in running]
        answered = ray.wait(calls, num_returns=len(calls), timeout=1)[0]
        for each in [each for each in running if each.call in answered]:
            job = each.job
            try:
                if (status := each.receive(ray)) is None:
                    each.call = each.runner.news.remote()
                    continue
                failure = job.failure(status)
            except ray.exceptions.RayError as error:
                cluster.check()
                losses[job.folder] += 1
                failure = f"FAILED on its host ({why(error)})"
                if losses[job.folder] < MOST_LOSSES and not getattr(error, "actor_init_failed", 0):
                    waiting.append(job)
            running.remove(each)
            ray.kill(each.runner)
            if job in waiting:
                say(f"{job.folder.name} lost its host, and goes on from its last checkpoint")
                continue
            failed += [job] if failure else []
            done = len(jobs) - len(waiting) - len(running)
            say(f"[{done}/{len(jobs)}] {job.folder.name} {failure or 'finished'}")
    return failed


def _stop(cluster: Cluster, running: list[Placed]) -> None:
    """Have each run save, and bring its folder home."""
    ray = cluster.ray
    cluster.check()
    started = [each for each in running if each.started]
    last_calls = [each.runner.news.remote(stop=True) for each in started]
    for each, last_call in zip(started, last_calls, strict=True):
        while not cluster.has_answered([last_call]):
            pass
        with suppress(ray.exceptions.RayError):
            if each.receive(ray) is None:
                each.call = last_call
                each.receive(ray)
