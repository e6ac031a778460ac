"""Run folders that were edited, saved again by other programs, or received from someone else."""

import json
import re
import shutil
import sys
import time
from pathlib import Path
from unittest.mock import Mock
from xml.etree import ElementTree

from algos import c51, dqn, ppo
from common.errors import UserError
from tools import play, plot
from tools.results.records import find_records

import numpy as np
import pytest
import torch
from helpers import RELEASE, checkpoint, train


def table():
    return {name: rows.tolist() for name, rows in find_records([Path("run")])[0].metrics.items()}


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines())


RESAVED = {
    "crlf and a bom": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "sorted by name": lambda text: "\n".join(
        [text.split()[0], *sorted(text.split()[1:], key=lambda line: line.split(",")[2])]
    ),
    "reversed": lambda text: "\n".join([text.split()[0], *text.split()[:0:-1]]),
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "steps with a point": lambda text: re.sub(r"(?m)^(\d+),", r"\1.0,", text),
    "tabs": lambda text: text.replace(",", "\t"),
    "quotes": each_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "a first column": each_line(lambda line: f"mine,{line}"),
    "empty rows": lambda text: text + ",,,\n\n",
}


@pytest.mark.parametrize("way", RESAVED)
def test_a_metrics_file_saved_again_plots_and_resumes_with_every_row(way):
    shutil.copytree(RELEASE / "ppo-images", "run")
    clean, path = table(), Path("run/metrics.csv")
    path.write_bytes(RESAVED[way](path.read_text()).encode())
    assert table() == clean and len(clean["charts/episodic_return"]) == 24
    ppo.train(ppo.Args(resume="run", total_timesteps=160, trust=True))
    assert all(table()[name][: len(rows)] == rows for name, rows in clean.items())
    assert way != "a first column" or path.read_text().count("mine") == 1 + sum(
        map(len, clean.values())
    )


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda text: text.encode("utf-16"), "not UTF-8"),
        (lambda text: f"My results\n{text}".encode(), "first row .* must name the columns"),
        (lambda text: text.replace("\n128,", '\n"1,280",', 1).encode(), r"line \d+ .*1,280"),
        (lambda text: f"{text}Total,,,7\n".encode(), r"line \d+ .*Total"),
    ],
)
def test_a_metrics_file_that_cannot_be_read_is_refused_before_anything_is_written(change, cause):
    shutil.copytree(RELEASE / "dqn-vectors", "run")
    Path("run/metrics.csv").write_bytes(change(Path("run/metrics.csv").read_text()))
    before = contents()
    with pytest.raises(UserError, match=cause):
        dqn.train(dqn.Args(resume="run", total_timesteps=160))
    assert contents() == before


def edit_config(folder="run", encoding="utf-8", **flags):
    config = json.loads((path := Path(folder, "config.json")).read_text())
    config["args"] |= flags
    path.write_text(json.dumps(config, indent=1), encoding, newline="\r\n")


@pytest.mark.parametrize(
    "flags, cause",
    [
        ({"v_max": 5}, "--v-max can't change on --resume"),
        ({"weight_decay": 0.5}, "--weight-decay can't change"),
        ({"num_envs": 8}, "--num-envs can't change"),
        ({"total_timesteps": 8}, "the run is at step 128"),
        ({"total_timesteps": "many"}, "--total-timesteps must be a whole number"),
        ({"compile": "false"}, "--compile must be true or false"),
        ({"device": "tpu"}, "no --device tpu"),
        ({"gama": 0.5}, "'gama', which is not a flag"),
    ],
)
def test_an_edit_to_config_json_gets_the_refusal_that_its_flag_gets(flags, cause):
    shutil.copytree(RELEASE / "c51-vectors", "run")
    edit_config(**flags)
    before = contents()
    with pytest.raises(UserError, match=cause):
        c51.train(c51.Args(resume="run"))
    assert contents() == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_edit_that_a_flag_could_make_is_used_however_the_file_is_saved(encoding):
    shutil.copytree(RELEASE / "c51-vectors", "run")
    edit_config(encoding=encoding, total_timesteps=160.0, threads=2)
    assert (
        c51.train(c51.Args(resume="run"))["steps"] == 160 and checkpoint()["args"]["threads"] == 2
    )


def test_a_typing_mistake_in_config_json_is_named_by_its_line():
    shutil.copytree(RELEASE / "c51-vectors", "run")
    Path("run/config.json").write_text('{\n"format": 1,\n}')
    with pytest.raises(UserError, match="not valid JSON.*line 3"):
        c51.train(c51.Args(resume="run"))


@pytest.fixture
def sender(monkeypatch):
    """A module that notes being imported."""
    Path("senders.py").write_text("open('imported', 'w').close()\nfrom odd_envs import Plain")
    monkeypatch.syspath_prepend(Path.cwd())

    def forget():
        sys.modules.pop("senders", None)
        Path("imported").unlink(missing_ok=True)

    yield forget
    sys.modules.pop("senders", None)


USES = {
    "resume": lambda **flags: dqn.train(dqn.Args(resume="received", **flags)),
    "play": lambda **flags: play.play(play.Options(Path("received"), **flags)),
    "config": lambda **flags: dqn.train(dqn.Args(config="received/config.json", **flags)),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("word", [{"trust": True}, {"env_id": "senders:Plain"}])
def test_a_received_folders_module_is_imported_only_on_the_users_word(use, word, sender):
    train(dqn, "received", env_id="senders:Plain", total_timesteps=8)
    assert USES[use]()  # where it was made, it needs no word
    Path("received").rename("sent"), shutil.copytree("sent", "received"), sender()
    edit_config("received", trust=True)
    with pytest.raises(UserError, match="not made here.*senders:Plain.*--trust"):
        USES[use]()
    assert not Path("imported").exists()
    assert USES[use](**word) and Path("imported").exists()


@pytest.mark.parametrize(
    "flags",
    [
        {"wrappers": ["TimeLimit(3)"]},
        {"env_id": "FrozenLake-v1", "env_kwargs": {"render_mode": "a/b"}},
    ],
)
def test_a_received_folders_wrappers_and_paths_need_the_users_word_too(flags):
    train(dqn, "received", total_timesteps=8)
    saved = checkpoint("received")
    torch.save(saved | {"args": saved["args"] | flags}, "received/checkpoint.pt")
    with pytest.raises(UserError, match="--trust"):
        USES["play"]()


def test_a_run_that_release_0_1_made_here_needs_no_word(monkeypatch):
    shutil.copytree(RELEASE / "c51-images", "c51-images")  # where its config says that it was made
    events = Path(f"c51-images/events.out.tfevents.{time.time() - 3600:.6f}")
    events.touch()
    with pytest.raises(UserError, match="not made here"):
        c51.train(c51.Args(resume="c51-images"))
    events.rename(
        f"c51-images/events.out.tfevents.{Path('c51-images/config.json').stat().st_ctime:.6f}"
    )
    Path("elsewhere").mkdir(), monkeypatch.chdir("elsewhere")
    assert c51.train(c51.Args(resume="../c51-images"))["steps"] == 128


@pytest.mark.parametrize(
    "name",
    ["metrics.csv", "config.json.partial", "checkpoint.pt.partial", "best.pt", "result.json"],
)
@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_link_in_a_received_folder_is_never_written_through(name, link):
    shutil.copytree(RELEASE / "dqn-vectors", "run")
    shutil.copy("run/metrics.csv", "precious.csv")
    Path("run", name).unlink(missing_ok=True)
    link(Path("run", name), Path("precious.csv").resolve())
    dqn.train(dqn.Args(resume="run", total_timesteps=160))
    assert Path("precious.csv").read_bytes() == (RELEASE / "dqn-vectors/metrics.csv").read_bytes()


def test_a_linked_folder_for_wandb_is_refused():
    shutil.copytree(RELEASE / "dqn-vectors", "run")
    Path("run/wandb").symlink_to(Path.cwd())
    with pytest.raises(UserError, match="links out"):
        dqn.train(dqn.Args(resume="run", track=True))


@pytest.mark.parametrize("use", ["resume", "config"])
def test_nothing_goes_to_wandb_on_a_received_folders_word(use, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    train(dqn, "received", total_timesteps=8, track=True, wandb_entity="sender")
    USES[use]()
    assert [call.kwargs["entity"] for call in wandb.init.call_args_list] == ["sender"] * 2
    senders_id = wandb.init.call_args_list[0].kwargs["id"]

    Path("received").rename("sent"), shutil.copytree("sent", "received"), wandb.reset_mock()
    USES[use]()
    assert not wandb.mock_calls and "Nothing goes to W&B" in capsys.readouterr().err
    USES[use](track=True)
    assert wandb.init.call_args.kwargs["entity"] is None
    assert wandb.init.call_args.kwargs["id"] != senders_id


def test_tracking_can_be_turned_off_in_config_json(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    train(dqn, track=True, total_timesteps=8)
    edit_config(track=False)
    dqn.train(dqn.Args(resume="run"))
    assert wandb.init.call_count == 1


def test_a_received_checkpoint_cannot_ask_for_a_huge_network():
    saved = checkpoint(RELEASE / "dqn-vectors")
    torch.save(saved | {"args": saved["args"] | {"hidden_size": 10**6}}, "huge.pt")
    with pytest.raises(UserError, match="--hidden-size must be at most"):
        dqn.load("huge.pt")


def test_control_characters_in_a_name_reach_no_terminal_or_picture(capsys):
    train(dqn, exp_name="a\x1b[2J\x00\nb", total_timesteps=400, seed=np.int64(3))
    play.main(["run"])
    plot.main(["run", "--out=a.svg", "--table=a.md"])
    ElementTree.parse("a.svg")
    assert "\x1b[2J" not in "".join(capsys.readouterr()) + Path("a.md").read_text()
