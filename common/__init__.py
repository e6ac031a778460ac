"""What the scripts share: environments, replay, and a run's flags and files. No learning."""

import os

# Idle OpenMP threads spin for milliseconds by default, on cores that the emulators or another run
# need. The runtime reads this when torch loads, so the scripts import `common` first.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
