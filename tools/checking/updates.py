"""A script's `update`, on the arguments that its own `train` gives it."""

import io
import pickle
import tempfile
from contextlib import redirect_stderr, redirect_stdout, suppress
from types import ModuleType
from typing import Any
from unittest.mock import patch

from common.device import suit_device
from common.errors import UserError
from common.run import scripts_by_actions
from tools.checking import CALLS, Results, copied, prepared
from tools.checking.tasks import Swing, blank_demonstrations

import torch
from torch import Tensor, nn, optim
from torch.utils import _pytree as pytree

# A script gets those of these flags that it has. Its first updates come soon, and are quick.
_FLAGS: dict[str, Any] = {"num_envs": 4, "num_steps": 8, "batch_size": 16, "buffer_size": 1000}
_FLAGS |= {"learning_starts": 200, "train_frequency": 4, "precision": "float32", "device": "cpu"}
_FLAGS |= {"per": True, "n_step": 3, "double": True, "dueling": True, "noisy": True}
_FLAGS |= {"total_timesteps": 100_000, "eval_every": 0, "learning_rate": 1e-4, "demos": "blank"}
_SKIPPED = 8  # updates, by which every layer gets a gradient and the optimisers have their state


class _Caught(Exception):
    pass


def first_update(script: ModuleType) -> bytes:
    """The arguments of an early update on the CPU, pickled: on Pong, or else on Pendulum."""
    envs: dict[Any, Any] = {"bounded": "Pendulum-v1", "team": "Pendulum-v1", "goals": Swing}
    env_id = envs.get(scripts_by_actions().get(script.Args.algo), "Pong")
    flags = {name: x for name, x in _FLAGS.items() if name in script.Args.__dataclass_fields__}
    update, file = script.update, io.BytesIO()

    def watch(*args: Any) -> Any:
        if watched.call_count <= _SKIPPED:
            return update(*args)
        torch.save(args, file)
        raise _Caught

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(script, "update", side_effect=watch) as watched,
        patch.object(script, "read_demonstrations", blank_demonstrations, create=True),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
        suppress(_Caught),
    ):
        script.train(script.Args(**flags, env_id=env_id, run_dir=f"{folder}/run"))
        raise UserError(f"{script.__file__} never calls its update(), so it can't be checked")
    return file.getvalue()


def take_updates(script: ModuleType, saved: bytes, device: torch.device, compiled: bool) -> Results:
    args = torch.load(io.BytesIO(saved), device, pickle, weights_only=False)  # our own bytes
    parts = pytree.tree_leaves(args)
    for part in parts:
        suit_device(part, device)
    optimizers = [part for part in parts if isinstance(part, optim.Optimizer)]
    gradients = {weight: torch.zeros_like(weight) for x in optimizers for weight in weights_of(x)}

    def note_gradients(optimizer: optim.Optimizer, *_: Any) -> None:
        for weight in weights_of(optimizer):
            if weight.grad is not None:
                gradients[weight].copy_(weight.grad)

    for optimizer in optimizers:
        optimizer.register_step_pre_hook(note_gradients)
    update = prepared(script.update, device, parts, compiled)
    results: Results = {"losses": [], "gradients": [], "weight changes": []}
    start = {weight: weight.detach().clone() for weight in gradients}
    for _ in range(CALLS):
        results["losses"].append(joined(pytree.tree_leaves(update(*args))))
        for optimizer in optimizers:
            weights = weights_of(optimizer)
            results["gradients"].append(joined([gradients[weight] for weight in weights]))
            results["weight changes"].append(joined([x - start[x] for x in weights]))
    return results


def weights_of(optimizer: optim.Optimizer) -> list[nn.Parameter]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([copied(tensor).flatten() for tensor in tensors])
