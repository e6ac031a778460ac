"""A video that the disk has no room for is an error, and leaves no file."""

import os
from contextlib import ExitStack, closing
from pathlib import Path

from algos import dqn
from common.errors import RunError
from common.extras.video import Video

import numpy as np
import pytest
from helpers import checkpoint, train
from hosts import small_disk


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
    for kilobytes in range(120, 400, 32):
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
        with pytest.raises(RunError, match="can't write run/videos/step-64.mp4"):
            train(
                dqn, total_timesteps=64, capture_video=True, eval_every=32, on_evaluation=fill_disk
            )
        assert os.listdir("run/videos") == ["other"] and checkpoint()["step"] == 64
