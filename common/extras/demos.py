"""Demonstrations on disk, as an agent's inputs and actions: Minari data sets and Unity's .demo."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import batch_space, iterate
from torch import Tensor

from ..errors import RunError, UserError, first_line, missing_extra
from ..spaces import Encoder, Reading, Spec, describe_actions
from .unity.agents import (
    allowed_actions,
    brain_actions,
    read_sensors,
    sensor_shapes,
    sensors_space,
)
from .unity.protocol import unity_messages

_DEMO_HEADER_BYTES = 33


class Shown(NamedTuple):
    """One step of a demonstration, as its env saw it."""

    obs: Any
    action: Any
    elapsed: int
    mask: Any


def read_steps(path: str | Path, spec: Spec) -> tuple[Tensor, Tensor]:
    """Every step in `path`, on the CPU. They must fit the env that `spec` describes."""
    if not (path := Path(path).expanduser()).exists():
        raise UserError(f"there is no {path}: give --demos a Minari data set or a .demo file")
    try:
        is_unity = path.suffix.lower() == ".demo"
        seen, moves, steps = _unity_steps(path) if is_unity else _minari_steps(path)
        encode = _fitting_encoder(seen, moves, spec)
        rows = [(encode(x.obs, x.mask, x.elapsed), np.asarray(x.action)) for x in steps]
        if not rows:
            raise UserError("it has no steps: record some")
        obs, actions = map(np.stack, zip(*rows, strict=True))
        actions = actions.reshape(len(obs), *spec.action_shape)
        if not (np.isfinite(obs).all() and np.isfinite(actions).all()):
            raise UserError("it has a NaN or an infinity: record it again")
        if spec.discrete and not all(map(moves.contains, actions.astype(moves.dtype))):
            raise UserError(f"it has actions outside its own {moves}: record it again")
    except (UserError, RunError) as error:
        raise UserError(f"can't learn from {path}: {error}") from error
    except Exception as error:
        raise UserError(f"{path} is damaged ({first_line(error)}): use another copy") from error
    actions = actions.astype(np.int64 if spec.discrete else np.float32)
    return torch.from_numpy(obs), torch.from_numpy(actions)


def require_minari(what: str) -> Any:
    try:
        import h5py  # noqa: F401
        import minari
    except ImportError as error:
        raise missing_extra(what, "demos", '"minari[hdf5]"') from error
    return minari


def read_recording(path: Path) -> tuple[Any, Any, list[Any]]:
    """A .demo file's header, behaviour and steps, as protocol messages."""
    from google.protobuf.proto import parse_length_prefixed

    messages, file = unity_messages(), io.BytesIO(path.read_bytes())
    header: Any = parse_length_prefixed(messages.DemoHeader, file)
    file.seek(_DEMO_HEADER_BYTES)
    brain, steps = parse_length_prefixed(messages.Brain, file), []
    while (step := parse_length_prefixed(messages.DemoStep, file)) is not None:
        steps.append(step)
    if not 0 < header.steps <= len(steps):
        raise ValueError(f"it has {len(steps)} of its {header.steps} steps")
    return header, brain, steps


def _unity_steps(path: Path) -> tuple[Any, Any, Iterator[Shown]]:
    _, brain, records = read_recording(path)
    moves = brain_actions(brain)
    # Recorders with the newer action fields write each action with the observation after it.
    lags = any(x.action.continuous or x.action.discrete for x in records)

    def steps() -> Iterator[Shown]:
        elapsed = 0
        for record, following in zip(records, records[1:], strict=False):
            agent, action = record.agent, (following if lags else record).action
            elapsed *= not agent.done
            if not (lags and agent.done):  # there it is a last observation, and here a first
                values = action.continuous or action.discrete or action.old_values
                mask = {"action_mask": allowed_actions(agent, moves)}
                yield Shown(read_sensors(agent), values, elapsed, mask)
                elapsed += 1

    return sensors_space(sensor_shapes(records[0].agent)), moves, steps()


def _minari_steps(path: Path) -> tuple[Any, Any, Iterator[Shown]]:
    minari = require_minari("a Minari data set")
    storage = minari.dataset.minari_storage.MinariStorage
    folder = path / "data" if (path / "data").is_dir() else path
    if not (folder / "metadata.json").is_file():
        raise UserError("it is neither a Minari data set's folder nor a .demo file")
    if not storage.read_raw_metadata(folder).keys() >= {"observation_space", "action_space"}:
        # Minari would make the env that the data set names, which can run any code.
        raise UserError("it doesn't state its spaces: save it again with a newer Minari")
    data = storage.read(folder)

    def steps() -> Iterator[Shown]:
        for episode in data.get_episodes(range(data.total_episodes)):
            masks = (episode.get("infos") or {}).get("action_mask")
            observations = iterate(batch_space(data.observation_space), episode["observations"])
            for t, (action, obs) in enumerate(zip(episode["actions"], observations, strict=False)):
                yield Shown(obs, action, t, {} if masks is None else {"action_mask": masks[t]})

    return data.observation_space, data.action_space, steps()


def _fitting_encoder(seen: Any, moves: Any, spec: Spec) -> Encoder:
    reading = Reading.of(spec)
    if isinstance(seen, gym.spaces.Box) and seen.shape == spec.obs_shape and spec.pixels:
        reading = reading._replace(channels="first")
    elif isinstance(seen, gym.spaces.Box) and len(seen.shape) == 1:
        reading = reading._replace(channels="auto")
    encode = Encoder(seen, reading, spec.num_actions)
    theirs = Spec(**encode.fields, **describe_actions(moves))
    for name in ("obs_shape", "discrete", "num_actions", "branches", "first_action"):
        if (there := getattr(theirs, name)) != (here := getattr(spec, name)):
            raise UserError(f"it has {name} {there}, and this env {here}: give its own --env-id")
    if not np.allclose(theirs.action_low + theirs.action_high, spec.action_low + spec.action_high):
        raise UserError(f"its actions are in {moves}, unlike this env's: give its own --env-id")
    return encode
