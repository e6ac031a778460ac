"""--track: sending a run's flags and metrics, and nothing else, to Weights & Biases."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import first_line, say

_SETTINGS: dict[str, Any] = {
    "init_timeout": 30,
    "finish_timeout": 60,
    # By default W&B also sends the console, the code, the git state, the packages and the machine.
    "host": "plainrl",  # in place of this machine's name
    "console": "off",
    "save_code": False,
    "disable_git": True,
    "x_save_requirements": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
}


class Tracker:
    """A failure gives one warning, and then nothing more is sent."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self._folder, args = folder, config["args"]
        self._run: Any = None
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        with self._guarded():
            import wandb

            local = os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled")
            local = local or wandb.setup().settings.mode in ("offline", "dryrun", "disabled")
            if not (
                local or wandb.login(prompt=False, verify=False)
            ):  # `init` would wait for a key
                raise ConnectionError("not logged in: run wandb login")
            self._run = wandb.init(
                project=args["wandb_project_name"],
                entity=args["wandb_entity"],
                name=folder.name,
                id=config["id"],
                resume="allow",
                config=args | {"algo": config["algo"]},
                dir=folder,
                settings=wandb.Settings(**_SETTINGS),
            )
            # W&B drops its own steps when they go back, as they do after a resume.
            self._run.define_metric("*", step_metric="global_step")

    def write(self, step: int, seconds: float, values: dict[str, float]) -> None:
        if self._run:
            with self._guarded():
                self._run.log({"global_step": step, **values})

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, failure: Any, *_: Any) -> None:
        if self._run:
            with self._guarded():
                self._run.finish(exit_code=int(failure is not None))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            say(f"warning: W&B failed ({first_line(error)}); the logs stay in {self._folder}")
