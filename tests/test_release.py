"""The two promises: a release's programs keep working, and its saved runs keep opening."""

import functools
import importlib
import json
import shutil
from pathlib import Path

from tools import play, plot
from tools.export import export
from tools.scripts import import_script

import pytest
import torch
from helpers import RELEASE
from release.record import RUNS, flags_of, losses_of, outputs_of, parameters

PINS = torch.load(RELEASE / "pins.pt")
WHOLE = [name for name in RUNS if (RELEASE / name / "checkpoint.pt").exists()]
OLD_SCRIPTS = sorted(path.stem for path in RELEASE.glob("scripts/*.py"))


def assert_same_losses(losses, name, pin="losses"):
    """Processors round differently, and convolutions' ReLUs soon make that difference grow."""
    expected, count = PINS[name][pin], 24 if name.endswith("vectors") else 4
    assert len(losses) == len(expected)
    assert losses[:count] == pytest.approx(expected[:count], rel=2e-3, abs=2e-4)


def without_zoom(watch):
    def watch_as_released(torso, obs):
        watch(torso, obs)
        if torso.network == "mlp":
            torso.zoom.zero_()

    return watch_as_released


def script_of(name):
    return import_script(name.split("-")[0])


@pytest.mark.parametrize("name", RUNS)
def test_a_saved_agent_gives_the_outputs_that_it_gave(name):
    expected = PINS[name]["outputs"]
    assert len(expected["act"].unique(dim=0)) > 1, "a constant action would hide wrong weights"
    outputs = outputs_of(script_of(name), RELEASE / name / "best.pt")
    torch.testing.assert_close(outputs, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", WHOLE)
def test_a_saved_run_plays_and_goes_on_as_it_would_have(name):
    shutil.copytree(RELEASE / name, "run")
    rows, result = Path("run/metrics.csv").read_text(), Path("run/result.json").read_text()
    scores = play.play(play.Options(Path("run"), trust=True))
    assert scores == pytest.approx(json.loads(result)["eval_returns"], rel=1e-3)
    losses = losses_of(script_of(name), {"resume": "run", "total_timesteps": 192, "trust": True})
    assert_same_losses(losses, name, "resumed losses")
    assert Path("run/metrics.csv").read_text().startswith(rows)


def test_saved_runs_plot(capsys):
    plot.main([str(RELEASE)])
    assert capsys.readouterr().out.count("| 1 episode |") == len(RUNS)


@pytest.mark.parametrize("name", RUNS)
def test_a_seeded_run_with_the_releases_settings_gives_its_losses(name, monkeypatch):
    script, saved = script_of(name), torch.load(RELEASE / name / "best.pt")["args"]
    preset = script.PRESETS[saved["preset"]]
    then = {flag: value for flag, value in saved.items() if flag in preset}
    if hasattr(script, "Torso"):  # a warm-up this short makes features look tiny, and zooms on them
        monkeypatch.setattr(script.Torso, "watch", without_zoom(script.Torso.watch))
    if saved["network"] == "nature":  # the release left it torch's default weights
        for start in ("orthogonal_", "zeros_", "constant_"):
            monkeypatch.setattr(torch.nn.init, start, lambda *_: None)
    monkeypatch.setitem(script.PRESETS, saved["preset"], preset | then)
    assert_same_losses(losses_of(script, flags_of(name)), name)


@pytest.mark.parametrize("algo", OLD_SCRIPTS)
def test_an_unedited_copy_of_a_released_script_trains_resumes_and_exports(algo):
    path, name = str(RELEASE / "scripts" / f"{algo}.py"), f"{algo}-vectors"
    script = import_script(path)
    assert_same_losses(losses_of(script, flags_of(name) | {"run_dir": "run"}), name)
    Path("exported.py").write_text(export(path), encoding="utf-8")
    exported = import_script("exported.py")
    assert exported.train(exported.Args(resume="run", total_timesteps=160))["steps"] == 160
    outputs = outputs_of(script, RELEASE / name / "best.pt")
    torch.testing.assert_close(outputs, PINS[name]["outputs"], rtol=1e-4, atol=1e-4)


def test_released_names_signatures_and_flags_still_work():
    for name, signature in json.loads((RELEASE / "interface.json").read_text()).items():
        module, path = name.split(":")
        value = functools.reduce(getattr, path.split("."), importlib.import_module(module))
        if signature is None:
            continue
        then, now = signature.split(), " ".join(parameters(value)).split()
        if path.endswith("Args"):  # a flag's default may move into the presets, or out of them
            then, now = ([word.split("=")[0] + "=" for word in words] for words in (then, now))
        by_place = [word for word in then if not word.startswith("*")]
        assert now[: len(by_place)] == by_place and set(then) <= set(now), name
        assert all("=" in word for word in set(now) - set(then)), f"{name} needs a new argument"
