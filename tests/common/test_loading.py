"""Reading a run's files back, and exporting the agent in them."""

from pathlib import Path

import plainrl
from algos import dqn, ppo
from common.errors import UserError
from tools import export
from tools.scripts import import_script

import pytest
import torch
from helpers import RELEASE, checkpoint, close, needs_box, onnx_actions, random_obs, train
from release.record import inputs_for


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_damaged_and_foreign_checkpoints_are_refused():
    train(dqn)
    whole = Path("run/checkpoint.pt").read_bytes()
    layer = checkpoint()["parts"]["agent"]["torso.0.weight"].numpy().tobytes()
    Path("cut.pt").write_bytes(whole[:-100])
    Path("flipped.pt").write_bytes(whole.replace(layer, layer[::-1]))
    torch.save({"weights": torch.ones(1)}, "foreign.pt")
    torch.save(checkpoint() | {"format": 3}, "newer.pt")
    torch.save(checkpoint() | {"step": Trap()}, "code.pt")
    causes = {"foreign.pt": "not written by plainrl", "newer.pt": "upgrade"}
    for name in ("cut.pt", "flipped.pt", "code.pt", *causes):
        with pytest.raises(UserError, match=causes.get(name, "damaged")):
            dqn.load(name)
    assert not Path("sprung").exists()
    with pytest.raises(UserError, match="belongs to dqn"):
        ppo.load("run")


def test_a_received_checkpoint_cannot_ask_for_a_huge_network():
    saved = checkpoint(RELEASE / "dqn-vectors")
    torch.save(saved | {"args": saved["args"] | {"hidden_size": 10**6}}, "huge.pt")
    with pytest.raises(UserError, match="--hidden-size must be at most"):
        dqn.load("huge.pt")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fqf-pong-agent", "ppo-vectors"])
def test_any_run_loads_and_exports_for_any_batch_size(name):
    path = RELEASE / name / "best.pt"
    agent, obs = plainrl.load(path), inputs_for(path)
    expected = import_script(name.split("-")[0]).load(path).act(obs)
    close(agent.act(obs), expected, "plainrl.load picks another script", 0)
    for rows in (slice(1), slice(None)):
        close(onnx_actions(path, obs[rows]), expected[rows], "the export differs from act", 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("algo, images", [("dqn", True), ("sac", False)])
def test_a_new_run_exports_for_any_batch_size(algo, images):
    script = import_script(algo)
    kwargs = {"actions": "box" if needs_box(script) else "discrete"}
    kwargs |= {"kind": "image", "shape": [3, 84, 90]} if images else {}
    train(script, env_id="toy_envs:Random-v0", env_kwargs=kwargs, total_timesteps=64)
    agent = script.load("run")
    obs = random_obs(agent.spec, 9)
    for rows in (obs[:1], obs):
        close(onnx_actions("run", rows), agent.act(rows), "the export differs from act", 1e-4)


def test_a_run_is_not_exported_as_python():
    with pytest.raises(UserError, match="--onnx"):
        export.main([str(RELEASE / "dqn-vectors")])
