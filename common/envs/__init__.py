"""One vectorised interface over Atari and any Gymnasium env, and evaluation on top of it."""

from ._evaluation import MAX_EVAL_ENVS, evaluate
from ._vector import Envs, Step, atari_protocol, env_seeds, probe_env

__all__ = ["MAX_EVAL_ENVS", "Envs", "Step", "atari_protocol", "env_seeds", "evaluate", "probe_env"]
