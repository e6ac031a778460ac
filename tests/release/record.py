"""Pin a release: small runs of every script, their outputs, and their losses once resumed.

    python tests/release/record.py CHECKOUT_OF_THE_RELEASE tests/release/COMMIT

test_release.py holds today's code to what this wrote, and takes its measuring functions from here.
"""

import dataclasses
import importlib
import itertools
import json
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import torch

EXTENSIONS = {"dueling": True, "noisy": True, "per": True, "n_step": 3}
PONG = {"env_id": "Pong", "env_kwargs": {"max_num_frames_per_episode": 400}, "num_envs": 1}
ACROBOT, PENDULUM = {"env_id": "Acrobot-v1"}, {"env_id": "Pendulum-v1"}
SMALL_UNITS = {"wrappers": ["RescaleObservation(-1e-4, 1e-4)"]}
MASKED = {"env_id": "own_envs:Masked", "action_mask": True, "time_feature": True}


def image(*shape, actions="discrete"):
    kwargs = {"kind": "image", "shape": list(shape), "actions": actions}
    return {"env_id": "toy_envs:Random-v0", "env_kwargs": kwargs}


# A name ending in "agent" keeps best.pt alone, as its checkpoint would take megabytes.
RUNS = {
    "vqn-small-units": ACROBOT | SMALL_UNITS,
    "vsarsa-images": image(6, 6, 3),
    "vac-vectors": ACROBOT,
    "pqn-vectors": ACROBOT,
    "pqn-images": image(6, 6, 3),
    "dqn-small-units": ACROBOT | SMALL_UNITS | EXTENSIONS,
    "dqn-tiny": image(80, 80, 1) | {"buffer_size": 24},
    "c51-vectors": ACROBOT | EXTENSIONS,
    "qr_dqn-vectors": ACROBOT | {"double": True},
    "iqn-vectors": ACROBOT | {"cvar": 0.5},
    "fqf-vectors": ACROBOT | EXTENSIONS,
    "fqf-tiny-pong-agent": PONG | {"per": True, "n_step": 3},
    "mdqn-vectors": ACROBOT | {"time_feature": True},
    "a2c-masks": MASKED | {"env_kwargs": {"branches": 2}},
    "a2c-raw-inputs": PENDULUM | {"norm_obs": False},
    "ppo-dict-with-images": {"env_id": "own_envs:Camera"},
    "ppo-small-units": PENDULUM | SMALL_UNITS,
    "acktr-vectors": PENDULUM,
    "acer-masks": MASKED,
    "acer-vectors": ACROBOT,
    "gail-vectors": PENDULUM | {"demos": "../demos"},
    "ddpg-small-units": PENDULUM | SMALL_UNITS,
    "td3-vectors": PENDULUM | {"per": True},
    "sac-small-units": PENDULUM | SMALL_UNITS,
    "sac-images-agent": image(5, 5, 3, actions="box"),
    "her-goals": {"env_id": "toy_envs:Reach-v0"},
    "maddpg-team": {"env_id": "team_envs:Uneven", "per": True},
}
BRIEF = {"total_timesteps": 128, "num_envs": 4, "hidden_size": 8, "eval_episodes": 1}
BRIEF |= {"device": "cpu", "precision": "float32", "threads": 1, "num_steps": 8}
BRIEF |= {"learning_starts": 32, "buffer_size": 200, "batch_size": 8, "train_frequency": 8}
BRIEF |= {"target_network_frequency": 40, "replay_starts": 32}


def script_of(name):
    return importlib.import_module(f"algos.{name.split('-')[0]}")


def flags_of(name):
    known = script_of(name).Args.__dataclass_fields__
    return {flag: value for flag, value in BRIEF.items() if flag in known} | RUNS[name]


def losses_of(script, flags):
    """Train, and return the loss of every update."""
    losses, update = [], script.update

    def watched(*args):
        result = update(*args)
        losses.append(float((result if isinstance(result, dict) else result[1])["losses/loss"]))
        return result

    with patch.object(script, "update", watched):
        script.train(script.Args(**flags))
    return losses


def inputs_for(path):
    saved = torch.load(path)
    shape, mask_size = saved["spec"]["obs_shape"], saved["spec"].get("mask_size", 0)
    waves = (torch.arange(12 * torch.Size(shape).numel()).double() ** 2 % 1009).view(12, *shape)
    waves = (waves / 1009).float()
    if len(shape) == 3:  # each image is lit in a band of its own
        bands = torch.arange(shape[1])[:, None] * 5 // shape[1] - torch.arange(12).view(-1, 1, 1, 1)
        return (255 * waves * (bands % 5 < 2)).byte()
    obs = (2 * waves - 1) * (1e-4 if saved["args"].get("wrappers") else 1)
    pixels = sum(torch.Size(image).numel() for image in saved["spec"].get("images", ()))
    obs[:, :pixels] = (255 * waves[:, :pixels]).round()
    if mask_size:
        obs[:, -mask_size:] = (
            (torch.arange(mask_size) + torch.arange(12)[:, None]) % 3 > 0
        ).float()
    return obs


def actions_of(agent, obs):
    """From -1 to 1, as a critic takes them."""
    return 2 * (agent.act(obs).flatten(1) - agent.low) / (agent.high - agent.low) - 1


def outputs_of(script, path):
    """What the saved agent gives on fixed inputs."""
    agent, obs = script.load(path), inputs_for(path)
    outputs = {"act": agent.act(obs)}
    if hasattr(agent, "distribution"):
        outputs["returns"], outputs["probabilities"] = agent.distribution(obs)
    if hasattr(agent, "q_values"):
        outputs["q_values"] = agent.q_values(obs)
        for name, noise in agent.named_buffers():
            if name.endswith(".noise"):
                noise.copy_(torch.linspace(-1, 1, len(noise)))
        outputs["q_values in training"] = agent.train().q_values(obs)
    elif hasattr(agent, "value"):
        outputs["values"] = agent.value(obs, agent.policy(obs))
    elif hasattr(agent, "action_values"):
        outputs["values"] = agent.action_values(obs, agent.features(obs))
    elif hasattr(agent, "features"):
        outputs["values"], outputs["actor"] = agent.values(obs), agent.actor(agent.features(obs))
    else:  # vac's critic takes no actions, sac's one set, and maddpg's two
        count = agent.values.__code__.co_argcount - 2
        outputs["values"] = agent.values(obs, *(actions_of(agent, obs) for _ in range(count)))
    return {name: output.clone() for name, output in outputs.items()}


def save_a_varied_run(script, name):
    """Start from random weights, as a new agent takes one action whatever it sees."""
    build = script.Agent.__init__

    def scrambled(agent, spec, args):
        build(agent, spec, args)
        for weight in agent.parameters():
            spread = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.02
            weight.data += spread * torch.randn_like(weight)

    for seed in itertools.count(1):
        shutil.rmtree(name, ignore_errors=True)
        with patch.object(script.Agent, "__init__", scrambled):
            script.train(script.Args(**flags_of(name), run_dir=name, seed=seed))
        if len(outputs_of(script, f"{name}/best.pt")["act"].unique(dim=0)) > 1:
            break
    for unwanted in ["events.*", *(["checkpoint.pt"] if name.endswith("agent") else [])]:
        next(Path(name).glob(unwanted)).unlink()


def record(root, out):
    sys.path[:1] = [str(root), str(root / "tests")]
    (out / "runs").mkdir(parents=True)
    os.chdir(out / "runs")
    pins = {}
    for name in RUNS:
        if name.startswith("gail"):
            recording = ["a2c-raw-inputs", "--out=../demos", "--episodes=1"]
            importlib.import_module("tools.record").main(recording)
        save_a_varied_run(script := script_of(name), name)
        pins[name] = {"outputs": outputs_of(script, f"{name}/best.pt")}
        if not name.endswith("agent"):  # what the optimisers, target and replay lead to next
            shutil.copytree(name, "scratch")
            longer = {"resume": "scratch", "total_timesteps": 192, "trust": True}
            pins[name]["resumed losses"] = losses_of(script, longer)
            shutil.rmtree("scratch")
    torch.save(pins, out / "pins.pt")
    algos = dict.fromkeys(name.split("-")[0] for name in RUNS)
    fields = {algo: dataclasses.fields(script_of(algo).Args) for algo in algos}
    flags = {algo: " ".join(entry.name for entry in fields[algo]) for algo in algos}
    (out / "flags.json").write_text(json.dumps(flags, indent=0) + "\n")


if __name__ == "__main__":
    record(*(Path(path).resolve() for path in sys.argv[1:]))
