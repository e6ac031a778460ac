"""What an env's observations and actions look like to an agent."""

from .observations import Reading, channels_last, make_encoder, prepare_obs
from .scalers import RewardScaler, Scaler
from .spec import SERVED_BY, Spec, describe_actions

__all__ = ["SERVED_BY", "Reading", "RewardScaler", "Scaler", "Spec"]
__all__ += ["channels_last", "describe_actions", "make_encoder", "prepare_obs"]
