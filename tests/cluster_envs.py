"""Envs that show where they run."""

import json
import os
import time
from pathlib import Path

from toy_envs import Counter


class Witness(Counter):
    """Leaves a note in `folder` about its process, and waits or fails when a file there says so."""

    def __init__(self, folder, length=1000):
        super().__init__(length=length)
        self.folder = Path(folder)
        if (self.folder / "refuse").exists() and "RAY_JOB_ID" in os.environ:
            raise OSError("no licence here")
        note = {
            name: os.environ.get(name) for name in ("TEST_HOST", "CUDA_VISIBLE_DEVICES", "HOME")
        }
        (self.folder / f"{os.getpid()}.json").write_text(json.dumps(note | {"at": time.time()}))

    def step(self, action):
        if "RAY_JOB_ID" in os.environ:
            if (self.folder / "raise").exists():
                raise ValueError("the simulator broke")
            if (self.folder / "crash").exists():
                os._exit(1)
        if (self.folder / "slow").exists():
            time.sleep(0.01)
        return super().step(action)
