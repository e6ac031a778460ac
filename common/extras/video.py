"""Writing pictures to an mp4 or GIF file."""

import errno
import importlib.util
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import RunError, UserError
from . import missing_extra


def require_video(what: str) -> None:
    if not all(map(importlib.util.find_spec, ("PIL", "imageio_ffmpeg", "pygame"))):
        raise missing_extra(what, "video", "pillow imageio-ffmpeg pygame-ce")


class Video:
    """Frames stream to ffmpeg, so that a long game takes no more memory than a short one.

    The file appears whole when it is closed, or not at all.
    """

    def __init__(self, path: Path, rate: float) -> None:
        self.path, self.rate, self.gif = path, rate, path.suffix.lower() == ".gif"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.scratch = Path(tempfile.mkdtemp(dir=path.parent.resolve()))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise self._failure() from error
            raise UserError(f"can't write {path} ({error.strerror}): choose another") from None
        self.encoder: subprocess.Popen[bytes] | None = None

    def show(self, picture: np.ndarray) -> None:
        """`picture` is [height, width] in grey, or [height, width, 3]."""
        picture = np.atleast_3d(picture).astype(np.uint8)
        picture = np.broadcast_to(picture[..., :3], (*picture.shape[:2], 3))
        self.encoder = self.encoder or self._start_encoder(*picture.shape[:2])
        assert self.encoder.stdin
        try:
            self.encoder.stdin.write(picture.tobytes())
        except OSError as error:  # ffmpeg has given up
            raise self._failure() from error

    def close(self) -> None:
        try:
            if self.encoder:
                self._finish(self.encoder)
                if self.gif:
                    self._finish(self._ffmpeg("-i video.mp4 -vf palettegen=64 palette.png"))
                    paint = "-i video.mp4 -i palette.png -lavfi paletteuse=dither=none video.gif"
                    self._finish(self._ffmpeg(paint))
                (self.scratch / ("video.gif" if self.gif else "video.mp4")).replace(self.path)
        except OSError as error:
            raise self._failure() from error
        finally:
            shutil.rmtree(self.scratch, ignore_errors=True)

    def _start_encoder(self, height: int, width: int) -> subprocess.Popen[bytes]:
        source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {self.rate:.2f} -i -"
        even_size = f"-vf scale={width + width % 2}:{height + height % 2}"  # as H.264 needs
        # A GIF's palette is chosen from all of its frames, so they are first kept losslessly.
        codec = (
            "libx264rgb -pix_fmt rgb24 -qp 0" if self.gif else "libx264 -pix_fmt yuv420p -crf 15"
        )
        return self._ffmpeg(f"{source} {even_size} -vcodec {codec} video.mp4")

    def _ffmpeg(self, arguments: str) -> subprocess.Popen[bytes]:
        """imageio-ffmpeg's own writer ignores the exit status, and so misses a full disk."""
        import imageio_ffmpeg

        return subprocess.Popen(
            [imageio_ffmpeg.get_ffmpeg_exe(), "-nostdin", "-xerror", *arguments.split()],
            cwd=self.scratch,
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # Out of Ctrl-C's reach, so that the frames so far still make a whole file.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def _finish(self, process: subprocess.Popen[bytes]) -> None:
        try:
            process.communicate()
        finally:
            process.kill()  # if the wait was interrupted
        if process.returncode:
            raise self._failure()

    def _failure(self) -> RunError:
        return RunError(f"can't write {self.path}: check the path and the free space")


def require_filming(envs: Any) -> None:
    """Refuse --capture-video at the start, if these envs can't be filmed here."""
    require_video("--capture-video")
    envs.reset(seed=0)
    envs.backend.render()
