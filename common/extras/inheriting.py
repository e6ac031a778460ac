"""--init-from: starting from another run's weights and statistics."""

from typing import Any

import torch

from ..errors import UserError
from ..flags import flag_values
from ..loading import read_checkpoint
from ..migrations import migrate
from ..spaces import Scaler, Spec
from ..traits import Sets, traits_of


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
        if isinstance(scaler, Scaler):  # its statistics and their rule go together
            own = [key for key in own if not key.startswith(f"{name}.")]
            if scaler.warm_up:  # after so many batches, this run's warm-up won't move it
                theirs[f"{name}.batches"] = torch.tensor(1e30)
    own += [x.tensor for flag in given for x in traits_of(type(args), flag) if isinstance(x, Sets)]
    state = theirs | {name: ours[name].clone() for name in own}
    for part in parts.values():
        if type(part) is type(agent):  # a target may have only the critics
            part.load_state_dict({name: state[name] for name in part.state_dict()})
