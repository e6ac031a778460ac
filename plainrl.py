"""Lets a checkout be imported as `plainrl`, like an install. Forked scripts rely on it."""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parent)]
