"""From what was asked for to what will run: the preset or the saved flags, and the hardware."""

import uuid
from typing import Any, Generic

from ..device import core_count, has_bfloat16, pick_device
from ..distributed import deal_from_leader, process_count
from ..envs import Envs, atari_protocol, probe_env
from ..errors import UserError
from ..flags import (
    HARDWARE_FLAGS,
    ArgsT,
    Presets,
    apply_preset,
    apply_saved,
    given_flags,
    validate_args,
)
from ..spaces import Spec
from ._folder import read_resumed, script_file
from ._scripts import check_actions


class Setup(Generic[ArgsT]):
    """Refuses what can't run, and writes nothing."""

    def __init__(self, args: ArgsT, presets: Presets, actions: str) -> None:
        resume, algo = args.resume, args.algo
        self.saved: dict[str, Any] = {}  # this process's share of the checkpoint to go on from
        if resume:
            self.saved = deal_from_leader(lambda: read_resumed(resume, algo))
        config = self.saved.get("config", {})
        if self.saved:
            args = apply_saved(args, config["args"] | config["requested"], presets)
        else:
            spec = probe_env(args.env_id, args.env_kwargs)
            check_actions(args.algo, spec, actions)
            args = apply_preset(args, presets, spec)
        validate_args(args)
        step = self.saved.get("step", 0)
        if "total_timesteps" in given_flags(args) and args.total_timesteps < step:
            raise UserError(f"the run is at step {step}: raise --total-timesteps")
        protocol = atari_protocol(args.env_id, args.env_kwargs)
        args.only_if(protocol is not None, "outside Atari", "terminal_on_life_loss")
        self.config = {  # for config.json
            "id": config.get("id", uuid.uuid4().hex[:12]),
            "protocol": protocol,
            "processes": process_count(),
            "given": sorted(given_flags(args).union(config.get("given", []))),
            "requested": {name: getattr(args, name) for name in HARDWARE_FLAGS},
        }

        self.args, self.device = args, pick_device(args.device)
        pixels = args.network != "mlp"
        if args.precision == "auto":
            args.precision = "bfloat16" if pixels and has_bfloat16(self.device) else "float32"
        args.device = str(self.device)
        args.threads = args.threads or (min(core_count(), 8) if pixels else 1)
        args.exp_name = args.exp_name or script_file(args).stem
        args.terminal_on_life_loss &= protocol is not None

    def make_envs(self, count: int) -> Envs:
        args = self.args
        envs = Envs(
            args.env_id,
            num_envs=count,
            env_kwargs=args.env_kwargs,
            terminal_on_life_loss=args.terminal_on_life_loss,
            device=self.device,
            threads=args.threads if self.device.type == "cpu" else None,
        )
        if self.saved and Spec(**self.saved["spec"]) != envs.spec:
            envs.close()
            raise UserError(f"{args.env_id}'s spaces differ from the saved run's: start a new run")
        return envs
