"""What an env's observations and actions look like to an agent."""

from ._observations import Encoder, Reading, channels_last, prepare_obs
from ._spec import Spec, describe_actions

__all__ = ["Encoder", "Reading", "Spec", "channels_last", "describe_actions", "prepare_obs"]
