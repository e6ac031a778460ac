"""Reading a run's files back without running any code, and an agent that is ready to use."""

import functools
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from .checkpoints import FORMAT
from .errors import UserError, first_line
from .flags import flag_values
from .migrations import migrate
from .spaces import Spec, prepare_obs
from .traits import check_values


def rebuild_agent(saved: Any, path: str | Path, agent_class: Any, args_class: Any) -> Any:
    known = flag_values(args_class())
    flags = {name: value for name, value in saved["args"].items() if name in known}
    spec, args = Spec(**saved["spec"]), args_class(**check_values(args_class, flags))
    with torch.random.fork_rng(devices=[]):
        agent = agent_class(spec, args)
    vars(agent).update(spec=spec, predict=functools.partial(predict, agent))
    if type(agent).forward is torch.nn.Module.forward:  # which torch.export traces
        agent.forward = agent.act
    restore({"agent": agent}, {"agent": saved["parts"]["agent"]}, path)
    return agent.eval().requires_grad_(False)


def predict(
    agent: Any,
    observation: Any,
    *,
    info: dict[str, Any] | None = None,  # the step's, after --action-mask
    elapsed: int | None = None,  # steps in the episode so far, after --time-feature
    space: Space[Any] | None = None,  # the env's observation space, if the run didn't save it
) -> Any:
    """The action for one observation as the env gave it: an int if Discrete, else an array."""
    if space is None:
        space = _rebuilt(*agent.spec.space) if agent.spec.space else _guessed(observation)
    obs = prepare_obs(observation, space, spec=agent.spec, info=info, elapsed=elapsed)
    if obs.shape[1:] != agent.spec.obs_shape:
        raise UserError(f"the agent reads {agent.spec.obs_shape}, not {tuple(obs.shape[1:])}")
    action = agent.act(obs.to(next(agent.parameters()).device))[0].detach().cpu().numpy()
    return action.item() if agent.spec.action_kind == "Discrete" else action


def _rebuilt(kind: str, settings: list[Any]) -> Space[Any]:
    """The inverse of `describe_space`."""
    match kind, settings:
        case "Dict", _:
            return spaces.Dict([(key, _rebuilt(*entry)) for key, entry in settings])
        case "Tuple", _:
            return spaces.Tuple(_rebuilt(*entry) for entry in settings)
        case "Box", [low, high, shape, dtype]:
            return spaces.Box(low, high, shape, dtype)
        case "Discrete", [count, _, start]:
            return spaces.Discrete(count, start=start)
        case "MultiDiscrete", [_, counts, start]:
            return spaces.MultiDiscrete(counts, start=start)
        case "MultiBinary", [shape, _, _]:
            return spaces.MultiBinary(shape)
    raise UserError(f"a {kind} is not saved with the agent: give space=env.observation_space")


def _guessed(observation: Any) -> Space[Any]:
    """Only a vector of floats or an image of bytes can be read without its space."""
    array = observation if isinstance(observation, np.ndarray) else np.array(None)
    if array.ndim == 1 and array.dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, array.shape)
    if array.ndim > 1 and array.dtype == np.uint8:
        return spaces.Box(0, 255, array.shape, np.uint8)
    raise UserError("this run didn't save its env's space: give space=env.observation_space")


def restore(parts: dict[str, Any], states: dict[str, Any], path: str | Path) -> None:
    """Load each saved state into the part of that name."""
    try:
        for name, state in migrate({"parts": states}, parts)["parts"].items():
            parts[name].load_state_dict(state)
    except (RuntimeError, ValueError, KeyError) as error:
        advice = "use the script that trained it"
        raise UserError(f"{path} doesn't fit this script's networks: {advice}") from error


def _current(saved: Any, path: Path, algo: str | None) -> dict[str, Any]:
    """A file's content in today's format, if it is a run of `algo`."""
    whole = isinstance(saved, dict) and {"format", "algo"} <= saved.keys()
    if not whole or not isinstance(saved.get("args"), dict):
        raise UserError(f"{path} was not written by plainrl: give a run's folder or a .pt in one")
    if saved["format"] not in range(1, FORMAT + 1):
        raise UserError(f"{path} has format {saved['format']}, not {FORMAT}: upgrade plainrl")
    if algo not in (None, saved["algo"]):
        raise UserError(f"{path} belongs to {saved['algo']}, not {algo}: use {saved['algo']}.py")
    return migrate(saved)


def read_checkpoint(path: str | Path, algo: str | None = None) -> dict[str, Any]:
    file = Path(path) / "checkpoint.pt" if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise UserError(f"there is no {file}: give a run's folder or a .pt file in one")
    try:
        with zipfile.ZipFile(file) as archive:  # torch.load doesn't verify the checksums
            if archive.testzip():
                raise zipfile.BadZipFile
        saved = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        raise UserError(f"{file} is damaged or not a checkpoint: use another copy") from error
    return _current(saved, file, algo)


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise UserError(f"can't read {file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not valid JSON ({first_line(error)}): mend it") from None
    if not isinstance(content, dict):
        raise UserError(f"{file} must hold one JSON object: mend it")
    return content


def read_config(path: str | Path, algo: str | None = None) -> dict[str, Any]:
    """From a run's folder, or from that file itself."""
    is_json = Path(path).is_file() and Path(path).suffix.lower() == ".json"
    if not (file := Path(path) if is_json else Path(path, "config.json")).is_file():
        raise UserError(f"{path} is not a run's folder: it has no config.json")
    return _current(read_json(file), file, algo)
