"""--init-from: starting from another run's weights and statistics."""

from typing import Any

import torch

from ..errors import UserError
from ..flags import flag_values
from ..loading import read_checkpoint
from ..migrations import migrate
from ..spaces import RewardScaler, Scaler, Spec
from ..traits import Sets, each_of


def inherit(parts: dict[str, Any], args: Any, spec: Spec, given: list[str]) -> None:
    """Give what that run's agent learned to this one's, and to its target network."""
    saved, agent = read_checkpoint(args.init_from), parts["agent"]
    their_spec, ours = Spec(**saved["spec"]), agent.state_dict()
    for name in ("obs_shape", "images", "num_actions", "branches", "mask_size"):
        if (there := getattr(their_spec, name)) != (here := getattr(spec, name)):
            raise UserError(f"--init-from {args.init_from} has {name} {there}, and this env {here}")
    theirs = migrate({"parts": {"agent": saved["parts"]["agent"]}}, parts)["parts"]["agent"]
    for name in dict.fromkeys([*ours, *theirs]):
        there, here = (tuple(x[name].shape) if name in x else "missing" for x in (theirs, ours))
        if there != here:
            raise UserError(
                f"--init-from {args.init_from} doesn't fit: {name} is {there} there and {here} "
                f"here. Use {saved['algo']}, with that run's network flags"
            )

    # A buffer that is as that run's flags and env made it was not learned. This run's make it anew.
    flags = {name: saved["args"].get(name, x) for name, x in flag_values(args).items()}
    with torch.random.fork_rng(devices=[]):
        fresh = dict(type(agent)(their_spec, type(args)(**flags)).named_buffers())
    own = [name for name in fresh.keys() & theirs.keys() if torch.equal(fresh[name], theirs[name])]
    for name, scaler in agent.named_modules():
        if isinstance(scaler, Scaler | RewardScaler):  # its statistics and their gains go together
            own = [key for key in own if not key.startswith(f"{name}.")]
    for flag, trait in each_of(type(args), Sets):  # under None, its tensor has other units
        if flag in given or (flags[flag] is None) != (getattr(args, flag) is None):
            own.append(trait.tensor)
    state = theirs | {name: ours[name].clone() for name in own}
    for part in parts.values():
        if type(part) is type(agent):  # a target may have only the critics
            part.load_state_dict({name: state[name] for name in part.state_dict()})
