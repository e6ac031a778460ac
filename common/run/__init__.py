"""One run: its flags, envs and step count, and when it logs, evaluates, saves and stops."""

from ._folder import safe_name
from ._meter import describe_protocol
from ._run import Run, main
from ._scripts import scripts_by_actions

__all__ = ["Run", "describe_protocol", "main", "safe_name", "scripts_by_actions"]
