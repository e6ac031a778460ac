"""A received folder runs no code and sends nothing on its own word."""

import shutil
import sys
import time
from pathlib import Path
from unittest.mock import Mock

from algos import c51, dqn
from common.errors import UserError
from tools import play

import pytest
import torch
from helpers import RELEASE, checkpoint, train
from run_helpers import edit_config, edited_copy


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


def test_a_script_that_declares_env_id_again_still_asks_for_trust(sender):
    script = edited_copy("dqn", ("    kappa:", '    env_id: str = "Acrobot-v1"\n    kappa:'))
    train(script, "sent", env_id="senders:Plain", total_timesteps=8)
    shutil.copytree("sent", "received"), sender()
    for source in ("resume", "config"):
        with pytest.raises(UserError, match="not made here.*--trust"):
            script.train(script.Args(**{source: "received"}))
    assert not Path("imported").exists()
    assert script.train(script.Args(resume="received", trust=True))


def test_a_folder_of_the_oldest_release_is_never_taken_for_the_users_own():
    shutil.copytree(RELEASE / "c51-images", "c51-images")  # where its config says that it was made
    Path(f"c51-images/events.out.tfevents.{time.time():.6f}").touch()
    with pytest.raises(UserError, match="not made here"):
        c51.train(c51.Args(resume="c51-images"))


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
