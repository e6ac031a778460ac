"""A run's policy as an ONNX file."""

import importlib.util
import logging
import warnings
from pathlib import Path
from typing import Any

from common.checkpoints import replacing
from common.errors import UserError, first_line, missing_extra

import torch


def write_onnx(agent: Any, path: Path) -> None:
    """The model maps `obs`, a batch of what `prepare_obs` gives, to `action`, as `act` does."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise missing_extra("--onnx", "onnx", "onnx onnxscript")
    if path.suffix.lower() != ".onnx":
        raise UserError(f"--onnx must end in .onnx, not {path}")
    spec = agent.spec
    # A batch of one would fix the size, and so would channels-last weights.
    obs = torch.ones(2, *spec.obs_shape, dtype=torch.uint8 if spec.pixels else torch.float32)
    agent = agent.to(memory_format=torch.contiguous_format)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program = torch.export.export(
                agent, (obs,), dynamic_shapes=({0: torch.export.Dim("batch")},)
            )
            model: Any = torch.onnx.export(
                program,
                input_names=["obs"],
                output_names=["action"],
                dynamic_shapes=({0: "batch"},),
                verbose=False,
            )
        except RuntimeError as error:
            raise UserError(f"can't trace `act` for any batch size: {first_line(error)}") from error
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"can't write {path} ({error.strerror}): choose another") from None
    with replacing(path) as file:
        file.write(model.model_proto.SerializeToString())
