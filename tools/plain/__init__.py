"""Plain versions of what the scripts import from common/: short, and in no hurry.

`tools/export.py` appends the ones that a script needs, and tests hold common/'s to their answers.
"""

# The files, in the order that an export has them, and the names of common/ that each stands in for.
PARTS = {
    "flags": "PRESET RunArgs preset_table apply_preset main UserError Range Resumable Sets Count "
    "Inherited Exploring Whole Few BatchSize RolloutSteps Interval Positive NonNegative Share",
    "envs": "Spec Step Envs",
    "atari": "",
    "wrappers": "Scaler RewardScaler MixedPrecision autocast",
    "replay": "Batch Replay",
    "run": "Run load_agent average_gradients mean_over_processes",
}
