"""Swapping a new file for an old one, on a system where a reader holds it."""

import os
from pathlib import Path

from common.checkpoints import replacing


def test_a_save_waits_for_a_reader_on_windows(monkeypatch):
    busy, replace = [True] * 2, os.replace

    def as_on_windows(source, target):
        if busy:
            raise PermissionError(13, busy.pop())
        replace(source, target)

    Path("checkpoint.pt").write_text("old")
    monkeypatch.setattr(os, "replace", as_on_windows)
    with replacing(Path("checkpoint.pt")) as file:
        file.write(b"new")
    assert not busy and [file.read_text() for file in Path().iterdir()] == ["new"]
