"""Writing pictures to an mp4 or GIF file."""

import importlib.util
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import RunError, UserError, missing_extra


def require_video(what: str) -> None:
    if not all(map(importlib.util.find_spec, ("PIL", "imageio_ffmpeg", "pygame"))):
        raise missing_extra(what, "video", "pillow imageio-ffmpeg pygame-ce")


class Video:
    """Frames stream to ffmpeg, so that a long game takes no more memory than a short one."""

    def __init__(self, path: Path, rate: float) -> None:
        self.path, self.rate, self.gif = path, rate, path.suffix.lower() == ".gif"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.scratch = Path(tempfile.mkdtemp(dir=path.parent.resolve()))
        except OSError as error:
            raise UserError(f"can't write {path} ({error.strerror}): choose another") from None
        self.writer: Any = None

    def show(self, picture: np.ndarray) -> None:
        """`picture` is [height, width] in grey, or [height, width, 3]."""
        picture = np.atleast_3d(picture).astype(np.uint8)
        picture = np.broadcast_to(picture[..., :3], (*picture.shape[:2], 3))
        if self.writer is None:
            import imageio_ffmpeg

            # A GIF's palette is chosen from all of its frames, so they are first kept losslessly.
            lossless = {
                "codec": "libx264rgb",
                "pix_fmt_out": "rgb24",
                "output_params": ["-qp", "0"],
            }
            self.writer = imageio_ffmpeg.write_frames(
                str(self.scratch / "video.mp4"),
                picture.shape[1::-1],
                fps=self.rate,
                macro_block_size=2,
                ffmpeg_log_level="error",
                quality=None if self.gif else 7,
                **(lossless if self.gif else {}),
            )
            self.writer.send(None)
        self.writer.send(picture.tobytes())

    def close(self) -> None:
        try:
            if self.writer is not None:
                self.writer.close()
                if self.gif:
                    self._convert("-vf", "palettegen=64", "palette.png")
                    self._convert(
                        "-i", "palette.png", "-lavfi", "paletteuse=dither=none", "video.gif"
                    )
                (self.scratch / ("video.gif" if self.gif else "video.mp4")).replace(self.path)
        except (OSError, subprocess.CalledProcessError) as error:
            raise RunError(f"can't write {self.path}: check the path and the free space") from error
        finally:
            shutil.rmtree(self.scratch)

    def _convert(self, *words: str) -> None:
        import imageio_ffmpeg

        command = [imageio_ffmpeg.get_ffmpeg_exe(), "-nostdin", "-i", "video.mp4", *words]
        subprocess.run(command, cwd=self.scratch, check=True, capture_output=True)
