"""An env's transitions as someone else played them, for a script to learn from."""

from ..extras.demos import Demonstrations, read_demonstrations

__all__ = ["Demonstrations", "read_demonstrations"]
