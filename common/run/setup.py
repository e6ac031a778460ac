"""From what was asked for to what will run: the flags, the hardware and the envs."""

import math
import time
import uuid
from contextlib import ExitStack, closing
from typing import Any, Generic

import torch

from ..device import core_count, has_bfloat16, memory_bytes, pick_device
from ..distributed import process_count, process_rank
from ..envs import Envs
from ..errors import UserError
from ..flags import ArgsT, Flags, Presets, apply_preset, flag_values, resolve, typed_flags
from ..randomness import BUILDING, EVALUATION, TRAINING, own_randomness
from ..spaces import SERVED_BY, Reading, Spec
from ..traits import OBSERVATIONS, PER_ENV, UNSAVED, check_values, flag_name, flags_with


def open_envs(flags: Flags, count: int, **options: Any) -> Envs:
    """`count` of a run's envs. Whatever they sample as they are built is fixed by its seed."""
    settings = {x: flags[x] for x in ("env_id", "env_kwargs", "wrappers", "terminal_on_life_loss")}
    settings |= {"workers": flags["env_workers"], "launch_seed": (flags["seed"], EVALUATION)}
    with own_randomness(torch.device(options.get("device", "cpu")), flags["seed"], BUILDING):
        return Envs(num_envs=count, **settings | options)


class Setup(Generic[ArgsT]):
    """Refuses what can't run, and writes nothing. `stack` closes the envs that it opens."""

    def __init__(self, args: ArgsT, presets: Presets, actions: str, stack: ExitStack, plays: bool):
        self._factory: Flags = {"env_id": args.env_id} if callable(args.env_id) else {}
        self._stack, self.eval_envs = stack, dict[int, Envs]()  # by their count
        self.opened: list[Any] = [self]  # all that may wait for an env, as this does in opening one
        self.saved: dict[str, Any] = {}  # this process's share of the checkpoint to go on from
        saved_flags, given = Flags(), set(typed_flags(args))
        if args.config or args.resume or self._factory:
            from ..extras.resuming import read_sources

            args, saved_flags, given, self.saved = read_sources(args, presets, stack)
        typed = check_values(cls := type(args), typed_flags(args))
        self._flags = resolve(flag_values(cls()), {}, saved_flags, typed)
        self.device = pick_device(self._flags["device"])
        self.envs = probe = self._open_probe(args, presets, actions)
        self.args: ArgsT = apply_preset(args, presets, probe.spec, saved_flags)
        self.record = {  # for config.json
            "id": self.saved.get("id") or uuid.uuid4().hex[:12],
            "protocol": probe.protocol,
            "processes": process_count(),
            "given": sorted(given.difference(flags_with(cls, UNSAVED))),
            "requested": {x: getattr(self.args, x) for x in ("device", "precision", "threads")},
        }
        self.is_lone, facts = False, probe.facts  # the last evaluation plays on a lone env
        if facts.fixed_flags or facts.single_instance or self.args.num_envs == 1:
            from ..extras.own_envs import fit_to_envs

            self.is_lone = fit_to_envs(self, given, plays)
        self._check()
        emulator_threads = self._settle_hardware()
        self._flags = flag_values(self.args)
        if plays and not (self.is_lone or facts.fixed_flags):
            probe.close()
            self.envs = self.make_envs(self.args.num_envs, emulator_threads)
        elif plays and self.args.eval_every and facts.may_hang:
            from ..extras.own_envs import open_second_env

            open_second_env(self)

    def make_envs(self, count: int, threads: int, **options: Any) -> Envs:
        options |= {"threads": threads} if self.device.type == "cpu" else {}
        flags = self._flags | self._factory
        self.waiting_since: float | None = time.monotonic()
        envs = open_envs(flags, count, reading=self._reading, device=self.device, **options)
        self.waiting_since = None
        self.opened.append(self._stack.enter_context(closing(envs)))
        if self.saved and Spec(**self.saved["spec"]) != envs.spec:
            raise UserError(f"{flags['env_id']}'s spaces differ from the run's: start a new run")
        return envs

    def _open_probe(self, args: ArgsT, presets: Presets, actions: str) -> Envs:
        """One env, checked against its own spaces before anything is built on them."""
        flags, sees = self._flags, any(x.get("network") != "mlp" for x in presets.values())
        network = resolve(flags, presets.get(flags["preset"], {"network": ""}), {}, {})["network"]
        packs = actions in ("packed", "multi") and network != "mlp"
        options = flags["channel_order"], flags["time_feature"], flags["action_mask"]
        images = "packed" if packs else "alone" if sees else "none"
        reading = Reading(*options, images, extras=args.env_extras)
        self._reading = Reading.of(Spec(**self.saved["spec"])) if self.saved else reading
        if flags["action_mask"]:
            _require_served(args.algo, "masked", actions)
        stream = flags["seed"], TRAINING, process_rank(), self.saved.get("step", 0)
        probe = self.make_envs(1, 1, render=flags["capture_video"], launch_seed=stream)
        probe.backend.check()
        _require_served(args.algo, probe.spec.action_kind, actions)
        return probe

    def _check(self) -> None:
        args, spec, atari = self.args, self.envs.spec, bool(self.envs.protocol)
        args.check()
        args.only_if(atari, "outside Atari", "terminal_on_life_loss")
        readings = "channel_order", "time_feature", "action_mask", "log_info"
        args.only_if(not atari, "on Atari", *readings)
        if args.compile:
            from ..extras.compiling import require_compiler

            require_compiler(self.device)
        if args.capture_video:
            from ..extras.video import require_filming

            require_filming(self.envs)
        size = 2 * math.prod(spec.obs_shape) * (1 if spec.pixels else 4)
        for name in flags_with(type(args), OBSERVATIONS):
            envs = args.num_envs if name in flags_with(type(args), PER_ENV) else 1
            if (needed := getattr(args, name) * envs * size) > (room := memory_bytes(self.device)):
                sizes = f"{needed / 1e9:.1f} GB and {self.device} has {room / 1e9:.1f} GB"
                raise UserError(f"the observations alone need {sizes}: lower {flag_name(name)}")

    def _settle_hardware(self) -> int:
        """Put values in place of each "auto". Returns the threads for training's emulators."""
        args, pixels, atari = self.args, self.args.network != "mlp", bool(self.envs.protocol)
        args.device = str(self.device)
        args.terminal_on_life_loss &= atari
        if args.precision == "auto":
            args.precision = "bfloat16" if pixels and has_bfloat16(self.device) else "float32"
        self.cores = args.threads or (min(core_count(), 8) if pixels else 1)
        # Emulators that run beside a small network's update gain more from half of the cores.
        beside = atari and args.overlaps and args.network != "nature" and self.device.type == "cpu"
        args.threads = args.threads or (max(1, self.cores // 2) if beside else self.cores)
        return self.cores - args.threads or self.cores


def _require_served(algo: str, kind: str, actions: str) -> None:
    if actions not in SERVED_BY[kind]:
        from ..extras.suggestions import refusal

        raise refusal(algo, kind)
