"""A window that shows pictures at the speed of play."""

from common.errors import UserError

import numpy as np


class Window:
    def __init__(self, title: str, rate: float) -> None:
        import pygame

        self.pygame, self.rate, self.clock = pygame, rate, pygame.time.Clock()
        try:
            pygame.display.init()
        except pygame.error as error:
            raise UserError(f"can't open a window ({error}): use --video or --no-window") from None
        pygame.display.set_caption(title)

    def show(self, picture: np.ndarray) -> None:
        pygame, size = self.pygame, picture.shape[1::-1]
        surface = pygame.display.get_surface() or pygame.display.set_mode(size)
        surface.blit(pygame.image.frombytes(picture.tobytes(), size, "RGB"), (0, 0))
        pygame.display.flip()
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise KeyboardInterrupt
        self.clock.tick(self.rate)

    def close(self) -> None:
        self.pygame.display.quit()
