"""A loaded agent's `predict`: from one raw observation to one action."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ..errors import UserError
from ..spaces import prepare_obs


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
