"""Pin a release: its saved runs and their outputs, its losses, and its names and flags.

    python tests/release/record.py CHECKOUT_OF_THE_RELEASE OUTPUT_FOLDER

test_release.py holds today's code to what this wrote, and takes its measuring functions from here.
"""

import ast
import importlib
import inspect
import itertools
import json
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import torch

VALUE = ("dqn", "c51", "qr_dqn", "iqn", "fqf", "mdqn")
COMMANDS = ("play", "plot", "sweep", "export", "bench")
EXTENSIONS = {"dueling": True, "noisy": True, "per": True, "n_step": 3}
PONG = {"env_id": "Pong", "env_kwargs": {"max_num_frames_per_episode": 400}, "num_envs": 1}


def image(side, actions="discrete"):
    kwargs = {"kind": "image", "shape": [side, side, 3], "actions": actions}
    return {"env_id": "toy_envs:Random-v0", "env_kwargs": kwargs}


# A name ending in "agent" keeps best.pt alone, as its checkpoint would take megabytes.
RUNS = {
    **{f"{algo}-vectors": {"env_id": "Acrobot-v1", **EXTENSIONS} for algo in VALUE},
    "ddpg-vectors": {"env_id": "Pendulum-v1", "per": True, "noise": "ou"},
    "a2c-vectors": {"env_id": "Acrobot-v1"},
    "ppo-vectors": {"env_id": "Pendulum-v1"},
    "c51-images": image(36) | {"double": True, "buffer_size": 40},
    "ppo-images": image(36),
    "dqn-pong": PONG | {"network": "nature", "optimizer": "rmsprop", "hidden_size": 4},
    "fqf-pong-agent": PONG | {"per": True, "n_step": 3},
    "qr_dqn-images-agent": image(5) | {"dueling": True},
    "iqn-images-agent": image(36) | {"network": "nature", "munchausen": True},
    "mdqn-images-agent": image(36) | {"noisy": True},
    "ddpg-images-agent": image(36, "box"),
    "a2c-images-agent": image(7, "box"),
}


def flags_of(name):
    flags = {"total_timesteps": 128, "num_envs": 4, "hidden_size": 8, "eval_episodes": 1}
    flags |= {"device": "cpu", "precision": "float32", "threads": 1}
    if name.startswith(("a2c", "ppo")):
        return flags | {"num_steps": 8} | RUNS[name]
    flags |= {"learning_starts": 32, "buffer_size": 200, "batch_size": 8, "train_frequency": 8}
    flags |= {} if name.startswith("ddpg") else {"target_network_frequency": 40}
    return flags | RUNS[name]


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
    shape = torch.load(path)["spec"]["obs_shape"]
    waves = (torch.arange(12 * torch.Size(shape).numel()).double() ** 2 % 1009).view(12, *shape)
    waves = (waves / 1009).float()
    if len(shape) == 3:  # each image is lit in a band of its own
        bands = torch.arange(shape[1])[:, None] * 5 // shape[1] - torch.arange(12).view(-1, 1, 1, 1)
        return (255 * waves * (bands % 5 < 2)).byte()
    return 2 * waves - 1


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
    elif hasattr(agent, "values"):
        outputs["values"], outputs["actor"] = agent.values(obs), agent.actor(agent.features(obs))
    else:
        outputs["values"] = agent.value(obs, agent.policy(obs))
    return {name: output.clone() for name, output in outputs.items()}


def parameters(function):
    """Each as `name`, `*name` if keyword-only or `**name` if it gathers, and any `=default`."""
    words = []
    for each in inspect.signature(function).parameters.values():
        star = {each.KEYWORD_ONLY: "*", each.VAR_POSITIONAL: "**", each.VAR_KEYWORD: "**"}
        default = getattr(each.default, "__name__", None) or repr(each.default)
        default = "" if each.default is each.empty else f"={default}"
        words.append(star.get(each.kind, "") + each.name + default)
    return words


def interface(root):
    """Every public name that the scripts and common/ define, and the commands' flags."""
    found = {}
    for path in sorted([*root.glob("algos/*.py"), *root.glob("common/[a-z]*.py")]):
        prefix = f"{path.parent.name}.{path.stem}"
        module = importlib.import_module(prefix)
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            target = node.targets[0] if isinstance(node, ast.Assign) else None
            target = getattr(node, "target", target)
            if (name := getattr(node, "name", getattr(target, "id", "_"))).startswith("_"):
                continue
            value = getattr(module, name)
            has_signature = target is None and not name.endswith("Error")
            found[f"{prefix}:{name}"] = " ".join(parameters(value)) if has_signature else None
            for member in node.body if isinstance(node, ast.ClassDef) else []:
                if isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
                    method = getattr(value, member.name)
                    signature = " ".join(parameters(method)) if callable(method) else None
                    found[f"{prefix}:{name}.{member.name}"] = signature
    for command in COMMANDS:
        options = importlib.import_module(f"tools.{command}").Options
        found[f"tools.{command}:Options"] = " ".join(parameters(options))
        found[f"tools.{command}:main"] = "argv"
    return found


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
    out.mkdir(parents=True, exist_ok=True)
    os.chdir(out)
    pins = {}
    for name in RUNS:
        script = importlib.import_module(f"algos.{name.split('-')[0]}")
        save_a_varied_run(script, name)
        pins[name] = {"outputs": outputs_of(script, f"{name}/best.pt")}
        pins[name]["losses"] = losses_of(script, flags_of(name) | {"run_dir": "scratch"})
        shutil.rmtree("scratch")
        if not name.endswith("agent"):  # what the optimisers, target and replay lead to next
            shutil.copytree(name, "scratch")
            longer = {"resume": "scratch", "total_timesteps": 192}
            pins[name]["resumed losses"] = losses_of(script, longer)
            shutil.rmtree("scratch")
    torch.save(pins, "pins.pt")
    Path("interface.json").write_text(json.dumps(interface(root), indent=0) + "\n")


if __name__ == "__main__":
    record(*(Path(path).resolve() for path in sys.argv[1:]))
