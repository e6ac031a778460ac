"""A run that ends early saves what is sound, and says how to go on."""

import os
import re
import shlex
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from ..distributed import process_count, torchrun
from ..errors import RunError, UserError, say
from .folder import script_file

_ONE_AT_A_TIME = threading.Lock()  # an env that was given up as stuck may return after all
_TOO_BIG = (  # how torch, numpy and Python refuse a size
    "can't allocate memory|out of memory|Invalid buffer size|Maximum allowed (size|dimension)"
    "|(array is|int) too big|(calculation|multiplication|possible) overflow"
    "|Overflow when unpacking|index-sized integer"
)


def leave(run: Any, error: BaseException) -> None:
    if type(error) is RuntimeError and hasattr(run, "folder"):  # as from sampling a NaN policy
        try:
            run.check_health()
        except RunError as cause:
            leave(run, cause)
            raise
    if not run.files:
        return
    # A second Ctrl-C may have cut an update in half. An env's step can be cut anywhere.
    sound = isinstance(error, Exception) or not run.stop.signal or run.stop.env_wait
    run.stop.leaving = True
    run.meter.close()
    with _ONE_AT_A_TIME, suppress(RunError, UserError, MemoryError):  # the same NaN or disk
        if sound and run.saved_step != run.step:
            if not run.folder.exists():
                run.files.write_config()
            run.save(alone=True)
    if run.saved_step is not None:
        state = "Saved at" if run.saved_step == run.step else "The last checkpoint is of"
        note = f"{state} step {run.saved_step:,}. To go on: {resume_command(run.args)}"
        error.add_note(note) if isinstance(error, Exception) else say(note)


def explain_no_memory(error: BaseException | None) -> None:
    """Raise a plain error in place of an allocator's."""
    if isinstance(error, MemoryError) or re.search(_TOO_BIG, str(error)):
        plain = UserError("out of memory: lower the sizes of the network, batch, rollout or buffer")
        plain.__notes__ = getattr(error, "__notes__", [])
        raise plain from error


def resume_command(args: Any) -> str:
    script, folder = script_file(args), str(args.run_dir)
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    flags = ["--resume", os.path.join(".", folder) if folder.startswith("-") else folder]
    words = ["python", sys.argv[0] if type(args).__module__ == "__main__" else str(script)]
    if process_count() > 1:
        return torchrun().resume_command(join(words[1:]), join(flags))
    words = ["plainrl", script.stem] if sys.argv[0] == f"plainrl {script.stem}" else words
    return join([*getattr(args, "launcher", words), *flags])  # a tool may run the script
