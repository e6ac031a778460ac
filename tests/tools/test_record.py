"""A data set appears whole or not at all."""

import sys
from pathlib import Path

from common.errors import RunError
from tools import record

import pytest
from helpers import RELEASE, ROOT, finish, start
from hosts import small_disk

RUN = RELEASE / "dqn-vectors"


@pytest.mark.parametrize("kilobytes", [0, 4, 24, 48])
def test_a_data_set_leaves_nothing_wherever_the_room_runs_out(kilobytes):
    with small_disk("disk", 4 + kilobytes) as disk:
        (disk / "other").write_bytes(bytes(4096))
        with pytest.raises(RunError, match=r"can't write disk/demos \(No space"):
            record.record(record.Options(RUN, disk / "demos", episodes=50))
        assert list(disk.iterdir()) == [disk / "other"]


@pytest.mark.slow
def test_a_limit_on_a_files_size_ends_the_command_in_one_line():
    """HDF5 would crash as the process exits, so this needs a process of its own."""
    command = [sys.executable, "-B", ROOT / "tools/record.py", RUN, "--out=demos", "--episodes=50"]
    [line] = finish(start("bash", "-c", 'ulimit -f 64 && exec "$@"', "-", *command), 1).splitlines()
    assert line.startswith("error: can't write demos") and not list(Path().iterdir())
