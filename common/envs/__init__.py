"""One vectorised interface over Atari and any Gymnasium env, and evaluation on top of it."""

from ._evaluation import Episode, evaluate, play_episodes
from ._vector import Envs, Step, atari_protocol, env_seeds

__all__ = ["Envs", "Episode", "Step", "atari_protocol", "env_seeds", "evaluate", "play_episodes"]
