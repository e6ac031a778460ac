"""One vectorised interface over every kind of env, and evaluation on it."""

from .evaluation import Episode, evaluate, play_episodes
from .vector import Envs, Step, env_seeds

__all__ = ["Envs", "Episode", "Step", "env_seeds", "evaluate", "play_episodes"]
