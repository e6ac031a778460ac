"""--init-from: starting from another run's weights and statistics."""

from typing import Any

import torch

from ..checkpoints import ADDED_BUFFERS, read_checkpoint, restore_part
from ..errors import UserError
from ..spaces import Spec

_OWN_BUFFERS = ("low", "high", "atoms")  # set by this run's env and flags, not learned


def inherit(parts: dict[str, Any], args: Any, spec: Spec) -> None:
    """Give that run's agent to this one's, and to its target network."""
    saved, agent = read_checkpoint(args.init_from), parts["agent"]
    theirs, ours, their_spec = saved["parts"]["agent"], agent.state_dict(), Spec(**saved["spec"])
    for name in ("obs_shape", "images", "num_actions", "branches", "mask_size"):
        if (there := getattr(their_spec, name)) != (here := getattr(spec, name)):
            raise UserError(f"--init-from {args.init_from} has {name} {there}, and this env {here}")
    for name in dict.fromkeys([*ours, *theirs]):
        there, here = (tuple(x[name].shape) if name in x else "missing" for x in (theirs, ours))
        if there != here and not name.endswith(ADDED_BUFFERS):
            raise UserError(
                f"--init-from {args.init_from} doesn't fit: {name} is {there} there and {here} "
                f"here. Use {saved['algo']}, with that run's network flags"
            )
    state = theirs | {name: ours[name] for name in _OWN_BUFFERS if name in ours}
    # A torso that has watched so much is not moved by the warm-up, so its inputs keep their scale.
    state |= {name: torch.tensor(1e30) for name in ours if name.endswith(".watched")}
    for part in parts.values():
        if isinstance(part, torch.nn.Module) and type(part) is type(agent):
            held = part.state_dict().keys() & state.keys()  # a target may have only the critics
            restore_part(part, {name: state[name] for name in held}, args.init_from)
