"""One run: its flags, envs and step count, and when it logs, evaluates, saves and stops."""

from ._folder import safe_name
from ._meter import cut_warning
from ._run import Run, main
from ._scripts import scripts_by_actions
from ._setup import eval_env_count, open_envs

__all__ = [
    "Run",
    "cut_warning",
    "eval_env_count",
    "main",
    "open_envs",
    "safe_name",
    "scripts_by_actions",
]
