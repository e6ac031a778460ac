"""The flags that every script has, and how flags, presets and a resumed run combine."""

import contextlib
import dataclasses
import inspect
import io
import json
import math
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args, get_origin

import tyro

from .errors import UserError
from .spaces import Spec

PRESET: Any = None  # a flag's default when its value comes from the preset

# A flag's type carries its range: the words for an error message, and the test.
Count = Annotated[int, "1 or more", lambda value: value >= 1]
Whole = Annotated[int, "0 or more", lambda value: value >= 0]
Positive = Annotated[float, "above 0", lambda value: value > 0]
NonNegative = Annotated[float, "0 or more", lambda value: value >= 0]
Share = Annotated[float, "from 0 to 1", lambda value: 0 <= value <= 1]

_Presets = Mapping[str, Mapping[str, Any]]
_Precision = Literal["auto", "float32", "bfloat16"]
_UNLESS_PRESET = {"terminal_on_life_loss": False, "precision": "auto"}
_HARDWARE = ("device", "precision", "threads")
_FREE_ON_RESUME = {
    *(*_HARDWARE, "compile", "buffer_device", "resume", "total_timesteps", "max_minutes"),
    *("stop_at_return", "eval_every", "eval_episodes", "eval_epsilon", "checkpoint_minutes"),
    *("track", "wandb_project_name", "wandb_entity"),
}


@dataclass(kw_only=True)
class RunArgs:
    algo: ClassVar[str]  # which algorithm's checkpoints these are
    env_id: str = "CartPole-v1"  # an Atari game, a Gymnasium id, or my_module:MyEnv-v0
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # JSON, for the env's constructor
    preset: str | None = None  # by default control, continuous or pixels, to suit the env
    seed: Whole = 1  # with the precision and thread count, it fixes a CPU run exactly
    total_timesteps: Count = PRESET  # steps to train for, summed over envs and processes
    num_envs: Count = PRESET  # envs that each process steps together
    terminal_on_life_loss: bool = PRESET  # Atari: stop bootstrapping when a life is lost
    network: Literal["mlp", "small", "nature"] = PRESET  # small and nature are for images
    hidden_size: Count = PRESET  # units in a hidden layer
    device: str = "auto"  # cpu, mps, cuda or cuda:N; auto tries CUDA, then MPS, then CPU
    precision: _Precision = PRESET  # auto is bfloat16 for images, where the hardware has it
    threads: Count | None = None  # CPU threads; by default 1 for vectors and up to 8 for images
    compile: bool = False  # run the loss through torch.compile
    run_dir: str | None = None  # a new folder; by default runs/<env>__<algo>__<seed>__<time>
    exp_name: str | None = None  # a label for the run; by default the script's name
    resume: str | None = None  # a run's folder, to go on from its checkpoint
    eval_every: Whole = PRESET  # steps between evaluations; 0 evaluates only at the end
    eval_episodes: Count = 16  # episodes in each evaluation
    stop_at_return: float | None = None  # stop when an evaluation's mean reaches this
    max_minutes: Positive | None = None  # stop when this command has run for so long
    checkpoint_minutes: Positive = 10.0  # time between checkpoints
    track: bool = False  # send the metrics to Weights & Biases too
    wandb_project_name: str = "plainrl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team

    def check(self) -> None:
        """Refuse flags that don't go together. A script extends this for its own."""
        self.only_if(self.track, "without --track", "wandb_project_name", "wandb_entity")
        self.only_if(self.eval_every > 0, "with --eval-every 0", "stop_at_return")

    def only_if(self, condition: bool, otherwise: str, *names: str) -> None:
        """Refuse the named flags if the user gave one while `condition` is false."""
        for name in names:
            switched_off = getattr(self, name) is None or getattr(self, name) is False
            if not condition and name in _given(self) and not switched_off:
                raise UserError(f"{_flag(name)} has no effect {otherwise}: leave it out")


_ArgsT = TypeVar("_ArgsT", bound=RunArgs)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _given(args: RunArgs) -> set[str]:
    """The flags that the user set: on the command line, or in code to other than the default."""
    if "_given" in vars(args):
        return set(vars(args)["_given"])
    defaults = dataclasses.asdict(type(args)())
    return {name for name, default in defaults.items() if getattr(args, name) != default}


def _build(cls: type[_ArgsT], values: Mapping[str, Any], given: set[str]) -> _ArgsT:
    known = {entry.name for entry in dataclasses.fields(cls)}
    args = cls(**{name: value for name, value in values.items() if name in known})
    vars(args)["_given"] = given
    return args


def _apply_preset(args: _ArgsT, presets: _Presets, spec: Spec) -> _ArgsT:
    kind = "pixels" if spec.pixels else "control" if spec.discrete else "continuous"
    name = args.preset or kind
    preset = presets.get(f"{name}/{kind}", presets.get(name))
    if preset is None:
        names = ", ".join(dict.fromkeys(key.split("/")[0] for key in presets))
        raise UserError(f"{args.algo} has no --preset {name}: choose from {names}")
    seen = "images" if spec.pixels else "vectors"
    if (preset["network"] != "mlp") != spec.pixels:
        raise UserError(f"--preset {name} has no settings for {seen}: leave it out to get {kind}")
    given = _given(args)
    values = dataclasses.asdict(args) | _UNLESS_PRESET | dict(preset)
    values |= {flag: getattr(args, flag) for flag in given} | {"preset": name}
    if (values["network"] != "mlp") != spec.pixels:
        raise UserError(f"--network {values['network']} can't read {seen}: leave it out")
    return _build(type(args), values, given)


def _apply_saved(args: _ArgsT, saved: Mapping[str, Any], presets: _Presets) -> _ArgsT:
    """A resumed run keeps its own flags, but for those that don't change what it learns."""
    given = {name: getattr(args, name) for name in _given(args)}
    for name, value in given.items():
        if name not in _FREE_ON_RESUME and value != saved.get(name):
            raise UserError(
                f"{_flag(name)} can't change on --resume: the run has {saved.get(name)}. "
                "Leave it out, or start a new run"
            )
    if given.get("total_timesteps") == saved["total_timesteps"]:
        del given["total_timesteps"]
    newer_flags = presets.get(saved["preset"], {})
    return _build(type(args), {**newer_flags, **saved, "max_minutes": None, **given}, set(given))


def _validate(args: RunArgs) -> None:
    """Hold each flag to its type and range, and store whole floats such as 1e6 as integers."""
    for entry in dataclasses.fields(args):
        kind: Any = entry.type
        value, wanted, fits = getattr(args, entry.name), "", lambda _: True
        if type(None) in get_args(kind):
            if value is None:
                continue
            kind = get_args(kind)[0]
        if get_origin(kind) is Annotated:
            kind, wanted, fits = get_args(kind)
        if get_origin(kind) is Literal:
            wanted, valid = " or ".join(get_args(kind)), value in get_args(kind)
        elif kind in (int, float):
            wanted = f"a {'whole' if kind is int else 'finite'} number, {wanted}".rstrip(", ")
            valid = isinstance(value, int | float) and math.isfinite(value) and fits(value)
            if valid := valid and kind(value) == value:
                setattr(args, entry.name, kind(value))
        else:
            continue
        if not valid:
            raise UserError(f"{_flag(entry.name)} must be {wanted}, not {value}")
    try:
        json.dumps(args.env_kwargs)
    except TypeError as error:
        raise UserError(f"env_kwargs are saved with the run, so must be JSON: {error}") from None
    args.check()


def _whole_number(text: str) -> int:
    with contextlib.suppress(InvalidOperation, OverflowError):
        if abs(number := Decimal(text)) < 2**63 and number == int(number):
            return int(number)
    raise ValueError(f"{text} is not a whole number")


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(json.JSONDecodeError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise ValueError(f"""{text} is not a JSON object such as '{{"gravity": -5.0}}'""")


def _cli(cls: Any, argv: list[str], description: str | None) -> Any:
    """tyro, with 1e6 as a count, JSON as a dict, and its errors on one line."""
    registry = tyro.constructors.ConstructorRegistry()

    @registry.primitive_rule
    def rule(info: tyro.constructors.PrimitiveTypeInfo) -> Any:
        if info.type not in (int, dict[str, Any]):
            return None
        parse = _whole_number if info.type is int else _json_object
        return tyro.constructors.PrimitiveConstructorSpec(
            nargs=1,
            metavar="INT" if info.type is int else "JSON",
            instance_from_str=lambda words: parse(words[0]),
            is_instance=lambda value: isinstance(value, int | dict),
            str_from_instance=lambda value: [json.dumps(value)],
        )

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the help has Greek, which a pipe may not take
    try:
        with contextlib.redirect_stderr(io.StringIO()) as report:
            return tyro.cli(cls, args=argv, description=description, registry=registry)
    except SystemExit as stop:
        if not stop.code:
            raise
    text = re.sub(r"\x1b\[[\d;]*m|╭.*╮|[│─╰╯]", " ", report.getvalue())
    cause = re.split("Argument helptext|For full helptext", " ".join(text.split()))[0]
    raise UserError(f"{cause.rstrip('. ')}. See --help")


def _comments(cls: type) -> dict[str, str]:
    """Each flag's help: the comment beside it in the source."""
    comments: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        with contextlib.suppress(OSError, TypeError):  # `object` has no source
            comments.update(re.findall(r"^    (\w+): .*?  # (.*)", inspect.getsource(base), re.M))
    return comments


def _parse(cls: type[_ArgsT], presets: _Presets, argv: list[str]) -> _ArgsT:
    """Read a command line. The help shows each preset's values in place of a default."""
    shown, comments = [], _comments(cls)
    for entry in dataclasses.fields(cls):
        name, hint = entry.name, None
        default = field(default=entry.default, default_factory=entry.default_factory)
        if values := {key: preset[name] for key, preset in presets.items() if name in preset}:
            listed = ", ".join(f"{key}: {value}" for key, value in values.items())
            usual = _UNLESS_PRESET.get(name, entry.default)
            hint = f"({listed})" if usual is PRESET else f"({listed}; else {usual})"
            default = field(default=next(iter(values.values())))
        elif name in _UNLESS_PRESET:
            default = field(default=_UNLESS_PRESET[name])
        options = tyro.conf.arg(help=comments.get(name), help_behavior_hint=hint)
        shown.append((name, Annotated[entry.type, options], default))
    form = dataclasses.make_dataclass("Flags", shown, bases=(cls,), kw_only=True)
    parsed = _cli(form, argv, getattr(sys.modules.get(cls.__module__), "__doc__", None))
    typed = {word[2:].split("=")[0].replace("-", "_") for word in argv if word.startswith("--")}
    given = {name for name in vars(parsed) if name in typed or f"no_{name}" in typed}
    return _build(cls, {name: getattr(parsed, name) for name in given}, given)
