"""Where pictures go: a window, or an mp4 or GIF file."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from common.errors import RunError, UserError

from PIL import Image


class Window:
    def __init__(self, title: str, rate: float) -> None:
        import pygame

        self.pygame, self.rate, self.clock = pygame, rate, pygame.time.Clock()
        try:
            pygame.display.init()
        except pygame.error as error:
            raise UserError(f"can't open a window ({error}): use --video or --no-window") from None
        pygame.display.set_caption(title)

    def show(self, picture: Image.Image) -> None:
        pygame = self.pygame
        surface = pygame.display.get_surface() or pygame.display.set_mode(picture.size)
        surface.blit(pygame.image.frombytes(picture.tobytes(), picture.size, "RGB"), (0, 0))
        pygame.display.flip()
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise KeyboardInterrupt
        self.clock.tick(self.rate)

    def close(self) -> None:
        self.pygame.display.quit()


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

    def show(self, picture: Image.Image) -> None:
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
                picture.size,
                fps=self.rate,
                macro_block_size=2,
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
                    self.convert("-vf", "palettegen=64", "palette.png")
                    self.convert(
                        "-i", "palette.png", "-lavfi", "paletteuse=dither=none", "video.gif"
                    )
                (self.scratch / ("video.gif" if self.gif else "video.mp4")).replace(self.path)
        except (OSError, subprocess.CalledProcessError) as error:
            raise RunError(f"can't write {self.path}: check the path and the free space") from error
        finally:
            shutil.rmtree(self.scratch)

    def convert(self, *words: str) -> None:
        import imageio_ffmpeg

        command = [imageio_ffmpeg.get_ffmpeg_exe(), "-nostdin", "-i", "video.mp4", *words]
        subprocess.run(command, cwd=self.scratch, check=True, capture_output=True)
