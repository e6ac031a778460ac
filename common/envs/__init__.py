"""One vectorised interface over Atari, Gymnasium, PettingZoo and Unity, and evaluation on it."""

from .evaluation import Episode, evaluate, play_episodes
from .vector import Envs, Step, atari_protocol, env_seeds, is_scene

__all__ = [
    "Envs",
    "Episode",
    "Step",
    "atari_protocol",
    "env_seeds",
    "evaluate",
    "is_scene",
    "play_episodes",
]
