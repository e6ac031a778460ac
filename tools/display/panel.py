"""One picture of an agent at play: the game, beside what the agent expects of each action."""

from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

HEIGHT, WIDTH = 420, 380  # of the panel; the game is scaled to the same height
LEFT, RIGHT, TOP = 104, WIDTH - 16, 52  # the edges of the chart
BACKGROUND, TEXT, FAINT = (22, 24, 30), (225, 228, 235), (70, 75, 88)
PLAIN, CHOSEN = (86, 140, 200), (250, 176, 60)


class Panel:
    def __init__(self, agent: Any, action_names: list[str]) -> None:
        self.agent, self.names = agent, action_names
        self.learns_fractions = hasattr(agent, "propose")
        self.bottom = HEIGHT - (72 if self.learns_fractions else 28)
        self.font = ImageFont.load_default(13)
        self.limits: np.ndarray | None = None

    @torch.no_grad()
    def draw(self, screen: np.ndarray, obs: Tensor, action: int, caption: str) -> Image.Image:
        """`obs` is a batch of one, and `action` the index of the action taken from it."""
        width = 2 * max(1, round(screen.shape[1] * HEIGHT / screen.shape[0] / 2))  # even, for mp4
        method = Image.Resampling.NEAREST if len(screen) <= HEIGHT / 2 else Image.Resampling.LANCZOS
        game = Image.fromarray(screen).convert("RGB").resize((width, HEIGHT), method)
        if not hasattr(self.agent, "q_values"):
            return game
        picture = Image.new("RGB", (width + WIDTH, HEIGHT))
        picture.paste(game)
        panel = Image.new("RGB", (WIDTH, HEIGHT), BACKGROUND)
        self.pen = ImageDraw.Draw(panel)
        self.text(12, 16, caption)
        self.chart(obs, action)
        picture.paste(panel, (width, 0))
        return picture

    def text(self, x: float, y: float, words: str, colour: Any = TEXT, anchor: str = "lm") -> None:
        self.pen.text((x, y), words, colour, self.font, anchor=anchor)

    def chart(self, obs: Tensor, action: int) -> None:
        values = self.agent.q_values(obs)[0].numpy()
        returns, probabilities = values[:, None], np.ones((len(values), 1))
        if distributional := hasattr(self.agent, "distribution"):
            returns, probabilities = (part[0].numpy() for part in self.agent.distribution(obs))
        self.text(12, 36, "return distribution and mean" if distributional else "Q-value", PLAIN)
        self.follow(returns[probabilities >= probabilities.max() / 50])

        row = (self.bottom - TOP) / len(values)
        pixels = np.arange(LEFT, RIGHT + 1)
        places = self.place(returns)  # [actions, atoms]
        blur = max(7.0, float(np.abs(np.diff(places)).min(initial=20)) * 0.6)
        bumps = np.exp(-(((pixels - places[..., None]) / blur) ** 2) / 2)
        densities = (probabilities[..., None] * bumps).sum(1)
        densities *= 0.85 * row / max(densities.max(), 1e-6)
        for index, name in enumerate(self.names):
            base, colour = TOP + (index + 1) * row, CHOSEN if index == action else PLAIN
            mean = float(self.place(values[index]))
            self.text(12, base - row / 2, name, colour if index == action else TEXT)
            if not distributional:
                self.pen.rectangle((LEFT, base - 0.8 * row, max(mean, LEFT), base - 2), colour)
                value, middle = f"{values[index]:.2f}", (LEFT + 6, base - 0.4 * row)
                self.pen.text(
                    middle, value, TEXT, self.font, "lm", stroke_width=2, stroke_fill=BACKGROUND
                )
                continue
            outline = zip(pixels.tolist(), (base - densities[index]).tolist(), strict=True)
            self.pen.polygon([(LEFT, base), *outline, (RIGHT, base)], colour)
            self.pen.line((mean, base, mean, base - 0.85 * row), TEXT)
            if self.learns_fractions:
                for x in places[index].tolist():
                    self.pen.line((x, base - 4, x, base + 2), TEXT)
        self.axis()
        if self.learns_fractions:
            self.fractions(probabilities[0])

    def follow(self, returns: np.ndarray) -> None:
        """Widen the axis at once and narrow it slowly, so that it doesn't jitter."""
        margin = 0.15 * np.ptp(returns) + 1e-2
        low, high = returns.min() - margin, returns.max() + margin
        old = np.array([low, high]) if self.limits is None else self.limits
        eased = old + 0.01 * (np.array([low, high]) - old)
        self.limits = np.array([min(low, eased[0]), max(high, eased[1])])

    def place(self, returns: np.ndarray) -> np.ndarray:
        assert self.limits is not None
        return LEFT + (returns - self.limits[0]) / np.ptp(self.limits) * (RIGHT - LEFT)

    def axis(self) -> None:
        assert self.limits is not None
        power = 10.0 ** np.floor(np.log10(np.ptp(self.limits) / 5))
        step = next(n * power for n in (1, 2, 5, 10) if np.ptp(self.limits) / (n * power) <= 5)
        for index in range(int(np.ceil(self.limits[0] / step)), int(self.limits[1] // step) + 1):
            x = float(self.place(np.array(index * step)))
            self.pen.line((x, self.bottom, x, self.bottom + 5), FAINT)
            self.text(x, self.bottom + 15, f"{index * step:g}", anchor="mm")

    def fractions(self, widths: np.ndarray) -> None:
        """How FQF has cut [0, 1] in this state. Each part's quantile is a tick in the rows."""
        self.text(12, HEIGHT - 24, "fractions")
        self.pen.rectangle((LEFT, HEIGHT - 32, RIGHT, HEIGHT - 16), FAINT)
        for edge in [0.0, *widths.cumsum().tolist()]:
            x = LEFT + edge * (RIGHT - LEFT)
            self.pen.line((x, HEIGHT - 34, x, HEIGHT - 14), TEXT, 2)
