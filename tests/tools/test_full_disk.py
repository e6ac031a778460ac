"""A recording that the disk has no room for ends in one line, and leaves no file."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from algos import dqn
from common.errors import RunError
from common.extras.video import Video
from tools import record

import numpy as np
import pytest
from helpers import RELEASE, ROOT, checkpoint, finish, start, train

resource = pytest.importorskip("resource")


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


@contextmanager
def small_files(folder, kilobytes):
    Path(folder).mkdir(exist_ok=True)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (kilobytes * 1024, before[1]))
    try:
        yield Path(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def film(path, frames):
    noise = np.random.default_rng(0)
    with closing(Video(path, 30)) as video:
        for _ in range(frames):
            video.show(noise.integers(256, size=(63, 65, 3)))


@pytest.mark.parametrize("name", ["a.mp4", "a.gif"])
@pytest.mark.parametrize("frames", [10, 300])  # ffmpeg fails as it closes, or among the frames
def test_a_video_without_room_is_an_error_and_keeps_the_old_file(name, frames, capfd):
    with small_disk("disk", 12) as disk:
        (disk / name).write_text("old")
        with pytest.raises(RunError, match=f"can't write disk/{name}"):
            film(disk / name, frames)
        assert [file.read_text() for file in disk.iterdir()] == ["old"]
    assert capfd.readouterr().err == ""


def test_a_gif_without_room_for_its_last_stage_is_an_error():
    film(Path("whole.gif"), 10)
    for kilobytes in range(120, 400, 16):
        with small_disk("disk", kilobytes) as disk:
            try:
                film(disk / "a.gif", 10)
            except RunError:
                assert not list(disk.iterdir())
            else:
                assert (disk / "a.gif").read_bytes() == Path("whole.gif").read_bytes()
                return
    pytest.fail("no disk was large enough")


def test_a_run_whose_video_has_no_room_is_saved():
    def fill_disk(step, metrics):
        disk = stack.enter_context(small_disk("run/videos", 4))
        (disk / "other").write_bytes(bytes(4096))

    with ExitStack() as stack:
        with pytest.raises(RunError, match="can't write run/videos/step-256.mp4"):
            train(dqn, capture_video=True, eval_every=128, on_evaluation=fill_disk)
        assert os.listdir("run/videos") == ["other"] and checkpoint()["step"] == 256


@pytest.mark.parametrize(
    "limit, tool, flags",
    [
        (small_disk, "record", ["--out=disk/demos", "--episodes=50"]),
        (small_files, "record", ["--out=disk/demos", "--episodes=50"]),
        (small_disk, "play", ["--video=disk/a.mp4", "--episodes=20", "--seconds=4"]),
    ],
)
def test_a_command_without_room_says_so_in_one_line(limit, tool, flags):
    with limit("disk", 64 if tool == "record" else 16) as disk:
        command = [sys.executable, "-B", ROOT / f"tools/{tool}.py", RELEASE / "dqn-vectors", *flags]
        output = finish(start(*command), 1)
        assert not list(disk.iterdir())
    *before, last = output.splitlines()
    assert last.startswith("error: can't write disk/") and len(before) <= 2, output


@pytest.mark.parametrize("kilobytes", [0, 4, 24, 96])
def test_a_data_set_leaves_nothing_wherever_the_room_runs_out(kilobytes):
    train(dqn)
    with small_disk("disk", 4 + kilobytes) as disk:
        (disk / "other").write_bytes(bytes(4096))
        with pytest.raises(RunError, match=r"can't write disk/demos \(No space"):
            record.record(record.Options(Path("run"), disk / "demos", episodes=50))
        assert list(disk.iterdir()) == [disk / "other"]
