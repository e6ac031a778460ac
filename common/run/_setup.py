"""From what was asked for to what will run: the flags, the hardware and the envs."""

import math
import uuid
from contextlib import ExitStack, closing
from typing import Any, Generic

import gymnasium as gym
import torch

from ..device import core_count, has_bfloat16, memory_bytes, pick_device, require_compiler
from ..distributed import deal_from_leader, process_count, process_rank, share_from_leader
from ..envs import Envs, is_scene
from ..errors import UserError
from ..flags import (
    HARDWARE_FLAGS,
    ArgsT,
    Presets,
    RunArgs,
    apply_preset,
    build_args,
    check_types,
    flag_values,
    given_flags,
    validate_args,
)
from ..randomness import BUILDING, EVALUATION, TRAINING, own_randomness
from ..spaces import Reading, Spec
from ._folder import script_file
from ._scripts import Actions, action_kind, check_actions

_MAX_EVAL_ENVS = 16


def open_envs(flags: dict[str, Any], count: int, **options: Any) -> Envs:
    """`count` of a run's envs. Whatever they draw as they are built is fixed by its seed."""
    with own_randomness(torch.device(options.get("device", "cpu")), flags["seed"], BUILDING):
        return Envs(
            flags["env_id"],
            num_envs=count,
            env_kwargs=flags["env_kwargs"],
            terminal_on_life_loss=bool(flags["terminal_on_life_loss"]),
            wrappers=flags.get("wrappers", ()),
            workers=flags.get("env_workers", 0),
            **{"scene_seed": (flags["seed"], EVALUATION), **options},
        )


def eval_env_count(episodes: int, num_envs: int, *, atari: bool) -> int:
    """A simulator may limit its instances, so evaluation opens no more than training does."""
    return min(episodes, _MAX_EVAL_ENVS, _MAX_EVAL_ENVS if atari else num_envs)


def _is_record(args: RunArgs, presets: Presets) -> bool:
    """Whether these are `Args(**config["args"])`. Release 0.1's have no `origin` to show it."""
    from_preset = {name for preset in presets.values() for name in preset}
    resolved = {"preset", "exp_name", "threads", *from_preset}
    whole = all(getattr(args, name, 0) is not None for name in resolved) and args.device != "auto"
    return bool(args.origin) or (whole and "_given" not in vars(args))  # as on a command line


class Setup(Generic[ArgsT]):
    """Refuses what can't run, and writes nothing. `stack` closes the envs that it opens."""

    def __init__(
        self, args: ArgsT, presets: Presets, actions: Actions, stack: ExitStack, plays: bool
    ) -> None:
        self.hook, self._stack = args.on_evaluation, stack
        self._factory = args.env_id if callable(args.env_id) else None
        self.saved: dict[str, Any] = {}  # this process's share of the checkpoint to go on from
        args, typed, labels = self._gather_flags(args, presets)
        if is_scene(args.env_id) and not plays:
            raise UserError("actors can't share a Unity scene: train it with the script alone")
        if args.action_mask:
            check_actions(args.algo, "masked", actions)
        self._spec = Spec(**self.saved["spec"]) if self.saved else None
        chosen = args.network or presets.get(args.preset or "", {}).get("network")
        vectors_only = chosen == "mlp"
        self._reading = Reading(
            args.channel_order,
            args.time_feature,
            args.action_mask,
            actions in ("masked", "multi") and not vectors_only,
            team=actions == "team",
        )
        self.in_editor = args.env_id == "unity:editor"  # which has one scene, for evaluation too
        self.args, self.device = args, pick_device(args.device)
        self._emulator_threads = 1  # when they have the cores to themselves, as in evaluation
        self.envs = self._probe()
        check_actions(args.algo, action_kind(self.envs.spec), actions)
        if not self.saved:
            args = apply_preset(args, presets, self.envs.spec)
        self.args = args = build_args(type(args), flag_values(args), typed)
        if scene := is_scene(args.env_id):
            self._fit_to_scene()
        self._check(self.envs.spec, atari=self.envs.protocol is not None)
        self.config = {  # for config.json
            "id": self.saved.get("config", {}).get("id", uuid.uuid4().hex[:12]),
            "protocol": self.envs.protocol,
            "processes": process_count(),
            "given": sorted((typed | labels) - {"config", "trust", "on_evaluation"}),
            "requested": {name: getattr(args, name) for name in HARDWARE_FLAGS},
        }

        pixels = args.network != "mlp"
        if args.precision == "auto":
            args.precision = "bfloat16" if pixels and has_bfloat16(self.device) else "float32"
        args.device = str(self.device)
        cores = min(core_count(), 8) if pixels else 1
        self._emulator_threads = learning = args.threads or cores
        args.threads = learning
        # In dqn's family, emulators run beside the update. A small one gains less from their cores.
        beside = self.envs.protocol and hasattr(args, "per") and args.network != "nature"
        if beside and self.device.type == "cpu" and not self.config["requested"]["threads"]:
            args.threads = max(1, cores // 2)
            learning = max(1, cores - args.threads)
        args.exp_name = args.exp_name or script_file(args).stem
        args.terminal_on_life_loss &= self.envs.protocol is not None
        args.trust, args.config, args.on_evaluation = False, None, None  # they are never saved
        # A lone env is the only one that the run ever makes, as a simulator may allow no other.
        self.lends_env = plays and args.num_envs == 1 and not (self.envs.protocol or scene)
        if plays and not (self.lends_env or scene):
            self.envs.close()
            self.envs = self.make_envs(args.num_envs, threads=learning)

    def make_envs(self, count: int, *, threads: int = 0, **options: Any) -> Envs:
        args, device = self.args, self.device
        envs = open_envs(
            flag_values(args) | {"env_id": self._factory or args.env_id},
            count,
            reading=Reading.of(self._spec) if self._spec else self._reading,
            device=device,
            threads=(threads or self._emulator_threads) if device.type == "cpu" else None,
            **options,
        )
        self._stack.enter_context(closing(envs))
        if self._spec and self._spec != envs.spec:
            raise UserError(f"{args.env_id}'s spaces differ from the saved run's: start a new run")
        return envs

    def _gather_flags(self, args: ArgsT, presets: Presets) -> tuple[ArgsT, set[str], set[str]]:
        """The flags from every source, those that must have an effect, and those for plots."""
        cls, values, typed, labels = type(args), flag_values(args), given_flags(args), set[str]()
        check_types(args, typed)
        if self._factory:
            name = getattr(self._factory, "__qualname__", "<callable>")
            taken = any(spec.name == name for spec in gym.registry.values())
            values["env_id"] = f"{self._factory.__module__}:{name}{'()' * taken}"
        if args.config or _is_record(args, presets):
            from ._repeating import repeat

            plain = {"on_evaluation": None} | ({"env_id": ""} if self._factory else {})
            asked = build_args(cls, values | plain, typed)  # what can be sent to other processes
            found, typed, labels = share_from_leader(lambda: repeat(asked, presets))
            values = found | ({"env_id": values["env_id"]} if self._factory else {})
            args = build_args(cls, values, set(values))
        else:
            args = build_args(cls, flag_values(args) | {"env_id": values["env_id"]}, typed)
        if resume := args.resume:
            from ._resuming import read_resumed, resumed_args

            self.saved = deal_from_leader(lambda: read_resumed(resume, cls.algo))
            args = resumed_args(args, self.saved, presets)
            typed, labels = given_flags(args), set(self.saved["config"].get("given", []))
        check_types(args, None if resume else given_flags(args))
        return args, typed, labels

    def _probe(self) -> Envs:
        """One env, checked against its own spaces before anything is built on them."""
        stream = self.args.seed, TRAINING, process_rank(), self.saved.get("step", 0)
        envs = self.make_envs(1, render=self.args.capture_video, scene_seed=stream)
        envs.backend.check()
        if self.args.capture_video:
            from ..extras.video import require_video

            require_video("--capture-video")
            envs.reset(seed=0)
            envs.backend.render()
        return envs

    def _fit_to_scene(self) -> None:
        args, count = self.args, self.envs.num_envs
        if args.num_envs != count and (self.saved or "num_envs" in given_flags(args)):
            raise UserError(f"the scene has {count} env(s), so --num-envs can't be {args.num_envs}")
        args.num_envs = count
        if self.in_editor:
            if args.eval_every:
                args.only_if(False, "in the editor, which evaluates only at the end", "eval_every")
            args.eval_every = 0

    def _check(self, spec: Spec, *, atari: bool) -> None:
        args, step = self.args, self.saved.get("step", 0)
        validate_args(args)
        if args.compile:
            require_compiler(self.device)
        if "total_timesteps" in given_flags(args) and args.total_timesteps < step:
            raise UserError(f"the run is at step {step}: raise --total-timesteps")
        args.only_if(atari, "outside Atari", "terminal_on_life_loss")
        args.only_if(
            not atari, "on Atari", "channel_order", "time_feature", "action_mask", "log_info"
        )
        values = flag_values(args)
        held = {  # observations in memory at once
            "--batch-size": 2 * values.get("batch_size", 0),
            "--num-steps or --num-envs": 2 * values.get("num_steps", 0) * args.num_envs,
            "--num-envs": 2 * args.num_envs,
        }
        room = memory_bytes(self.device)
        for flag, count in held.items():
            if (needed := count * math.prod(spec.obs_shape) * (1 if spec.pixels else 4)) > room:
                raise UserError(
                    f"the observations alone need {needed / 1e9:.1f} GB and {self.device} has "
                    f"{room / 1e9:.1f} GB: lower {flag}"
                )
