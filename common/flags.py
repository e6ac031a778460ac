"""The flags that every script has, and how flags, presets and a resumed run combine."""

import dataclasses
import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args, get_origin, get_type_hints

import numpy as np

from .errors import UserError
from .limits import LIMITS, MOST_UPDATES_A_STEP
from .spaces import Spec

PRESET: Any = None  # a flag's default when its value comes from the preset

# A flag's type carries its range: the words for an error message, and the test.
Count = Annotated[int, "1 or more", lambda value: value >= 1]
Whole = Annotated[int, "0 or more", lambda value: value >= 0]
Positive = Annotated[float, "above 0", lambda value: value > 0]
NonNegative = Annotated[float, "0 or more", lambda value: value >= 0]
Share = Annotated[float, "from 0 to 1", lambda value: 0 <= value <= 1]

Presets = Mapping[str, Mapping[str, Any]]
_Precision = Literal["auto", "float32", "bfloat16"]
UNLESS_PRESET = {"terminal_on_life_loss": False, "precision": "auto"}
HARDWARE_FLAGS = ("device", "precision", "threads")
_PER_COMMAND = ("resume", "max_minutes")
_FREE_ON_RESUME = {
    *(*HARDWARE_FLAGS, "compile", "buffer_device", "resume", "total_timesteps", "max_minutes"),
    *("stop_at_return", "eval_every", "eval_episodes", "eval_epsilon", "checkpoint_minutes"),
    *("track", "wandb_project_name", "wandb_entity", "trust", "on_evaluation", "env_workers"),
    *("eval_max_steps", "stop_at_train_return", "log_info", "capture_video", "demos"),
    "num_actors",
}


@dataclass(kw_only=True)
class RunArgs:
    algo: ClassVar[str]  # which algorithm's checkpoints these are
    launcher: ClassVar[tuple[str, ...]] = ()  # the command's first words, if a tool runs the script
    # Env
    env_id: str = "CartPole-v1"  # an Atari game, a Gymnasium id, or my_module:NAME for your own
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # JSON, for the env's constructor
    wrappers: list[str] = field(default_factory=list)  # innermost first: "module:Name(arguments)"
    num_envs: Count = PRESET  # envs that each process steps together
    env_workers: Whole = 0  # processes to step them in, for an env that is slow
    channel_order: Literal["auto", "first", "last", "flat"] = "auto"  # where images have planes
    time_feature: bool = False  # append the steps elapsed in the episode, times 0.001
    action_mask: bool = False  # a2c's family: take only actions that info["action_mask"] allows
    terminal_on_life_loss: bool = PRESET  # Atari: stop bootstrapping when a life is lost
    # Run
    preset: str | None = None  # by default control, continuous or pixels, to suit the env
    seed: Whole = 1  # with the precision and thread count, it fixes a CPU run exactly
    total_timesteps: Count = PRESET  # steps to train for, summed over envs and processes
    stop_at_return: float | None = None  # stop when an evaluation's mean reaches this
    stop_at_train_return: float | None = None  # or when that of the last 100 training episodes does
    max_minutes: Positive | None = None  # stop when this command has run for so long
    config: str | None = None  # a run's config.json to repeat, or a file of flags; typed ones win
    trust: bool = False  # let a run or file that wasn't made here name the env's code to import
    # Network
    init_from: str | None = None  # a run or .pt file whose weights and statistics to start from
    network: Literal["mlp", "tiny", "small", "nature"] = PRESET  # all but mlp are for images
    hidden_size: Count = PRESET  # units in a hidden layer
    # Evaluation
    eval_every: Whole = PRESET  # steps between evaluations; 0 evaluates only at the end
    eval_episodes: Count = 16  # episodes in each evaluation
    eval_max_steps: Count | None = None  # cut them here; by default 10,000 if nothing else would
    capture_video: bool = False  # record each evaluation's first episode, in the run's videos/
    # Saving and logging
    run_dir: str | None = None  # a new folder; by default runs/<env>__<algo>__<seed>__<time>
    exp_name: str | None = None  # a label for the run; by default the script's name
    resume: str | None = None  # a run's folder, to go on from its checkpoint
    checkpoint_minutes: Positive = 10.0  # time between checkpoints
    log_info: list[str] = field(default_factory=list)  # keys of an episode's last info to log
    track: bool = False  # send the metrics to Weights & Biases too
    wandb_project_name: str = "plainrl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team
    # Hardware
    device: str = "auto"  # cpu, mps, cuda or cuda:N; auto tries CUDA, then MPS, then CPU
    precision: _Precision = PRESET  # auto is bfloat16 for images, where the hardware has it
    threads: Count | None = None  # torch's; by default 1 for vectors, and up to 8 for images
    compile: bool = False  # compile the whole update as one graph; it pays in long runs
    # Not on the command line
    on_evaluation: Callable[[int, dict[str, float]], Any] | None = None  # returns True to stop
    on_step: Callable[[Any], Any] | None = None  # gets the run, before each turn of its loop
    origin: str | None = None  # set by the run, to know its own folder again

    def check(self) -> None:
        """Refuse flags that don't go together. A script extends this for its own."""
        self.only_if(self.track, "without --track", "wandb_project_name", "wandb_entity")
        self.only_if(self.eval_every > 0, "with --eval-every 0", "stop_at_return")
        if 0 < getattr(self, "train_frequency", 1) < 1 / MOST_UPDATES_A_STEP:
            raise UserError(f"--train-frequency must be at least {1 / MOST_UPDATES_A_STEP}")

    def only_if(self, condition: bool, otherwise: str, *names: str) -> None:
        """Refuse the named flags if the user gave one while `condition` is false."""
        for name in names:
            switched_off = any(getattr(self, name) is off for off in (None, False))
            if not condition and name in given_flags(self) and not switched_off:
                raise UserError(f"{flag_name(name)} has no effect {otherwise}: leave it out")


ArgsT = TypeVar("ArgsT", bound=RunArgs)


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def flag_values(args: RunArgs) -> dict[str, Any]:
    return {entry.name: getattr(args, entry.name) for entry in dataclasses.fields(args)}


def given_flags(args: RunArgs) -> set[str]:
    """The flags that the user set: on the command line, or in code to other than the default."""
    if "_given" in vars(args):
        return set(vars(args)["_given"])
    defaults = flag_values(type(args)())
    return {name for name, default in defaults.items() if getattr(args, name) != default}


def build_args(cls: type[ArgsT], values: Mapping[str, Any], given: set[str]) -> ArgsT:
    known = {entry.name for entry in dataclasses.fields(cls)}
    args = cls(**{name: value for name, value in values.items() if name in known})
    vars(args)["_given"] = given
    return args


def preset_table(*, preset: tuple[str, ...], **rows: tuple[Any, ...]) -> dict[str, dict[str, Any]]:
    """Each preset's flags, from a table with a row for each flag and a column for each preset.

    A column named NAME/KIND is what `--preset NAME` means for that kind of env.
    """
    for name, row in rows.items():
        if len(row) != len(preset):
            raise ValueError(f"the presets' row {name} needs {len(preset)} values, not {len(row)}")
    return {key: {name: row[i] for name, row in rows.items()} for i, key in enumerate(preset)}


def apply_preset(args: ArgsT, presets: Presets, spec: Spec) -> ArgsT:
    images = spec.pixels or bool(spec.images)
    kind = "pixels" if images else "control" if spec.discrete else "continuous"
    name = args.preset or kind
    preset = presets.get(f"{name}/{kind}", presets.get(name))
    if preset is None:
        names = ", ".join(dict.fromkeys(key.split("/")[0] for key in presets))
        raise UserError(f"{args.algo} has no --preset {name}: choose from {names}")
    seen = "images" if images else "vectors"
    if (preset["network"] != "mlp") != images:
        raise UserError(f"--preset {name} has no settings for {seen}: leave it out to get {kind}")
    given = given_flags(args)
    values = flag_values(args) | UNLESS_PRESET | dict(preset)
    values |= {flag: getattr(args, flag) for flag in given} | {"preset": name}
    if (values["network"] != "mlp") != images:
        raise UserError(f"--network {values['network']} can't read {seen}: leave it out")
    if values["network"] == "tiny" and all(each["network"] != "tiny" for each in presets.values()):
        raise UserError(f"{args.algo} has no --network tiny: use small")
    return build_args(type(args), values, given)


def apply_saved(args: ArgsT, saved: Mapping[str, Any], presets: Presets) -> ArgsT:
    """A resumed run keeps its own flags, but for those that don't change what it learns."""
    given = {name: getattr(args, name) for name in given_flags(args)}
    given = {name: x for name, x in given.items() if x != saved.get(name) or name in _PER_COMMAND}
    for name in given:
        if name not in _FREE_ON_RESUME:
            raise UserError(
                f"{flag_name(name)} can't change on --resume: the run has {saved.get(name)}. "
                "Leave it out, or start a new run"
            )
    newer_flags = presets.get(saved["preset"], {})
    return build_args(
        type(args), {**newer_flags, **saved, "max_minutes": None, **given}, set(given)
    )


def _checked(name: str, value: Any, kind: Any) -> Any:
    """`value`, if it has the flag's type and range. A whole float such as 1e6 becomes an int."""
    wanted, fits = "", lambda _: True
    if type(None) in get_args(kind):
        return value if value is None else _checked(name, value, get_args(kind)[0])
    if get_origin(kind) is list:
        items = value if isinstance(value, list | tuple) else [value]
        return [_checked(name, item, get_args(kind)[0]) for item in items]
    if kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if get_origin(kind) is Annotated:
        kind, *notes = get_args(kind)
        wanted, fits = notes if len(notes) == 2 else (wanted, fits)
    if get_origin(kind) is Literal:
        wanted, valid = " or ".join(map(str, get_args(kind))), value in get_args(kind)
    elif get_origin(kind) is dict:
        wanted, valid = """a JSON object such as '{"gravity": -5.0}'""", isinstance(value, dict)
    elif kind in (int, float):
        wanted = f"a {'whole' if kind is int else 'finite'} number, {wanted}".rstrip(", ")
        value = value.item() if isinstance(value, np.generic) else value
        valid = isinstance(value, int | float) and abs(value) < 1e308 and fits(value)
        if valid := valid and kind(value) == value:
            if value > LIMITS.get(name, math.inf):
                raise UserError(
                    f"{flag_name(name)} must be at most {LIMITS[name]:,}, not {value:,}"
                )
            return kind(value)
    elif kind is bool:
        wanted, valid = "true or false", not isinstance(value, str | list | dict)
    elif kind is str:
        wanted, valid = "text", not isinstance(value, int | float | list | dict)
    else:
        return value
    if not valid:
        raise UserError(f"{flag_name(name)} must be {wanted}, not {value}")
    return value


def check_types(flags: Any, only: set[str] | None = None) -> None:
    """Hold each field of a dataclass, or those named, to its type and range."""
    kinds = get_type_hints(type(flags), include_extras=True)
    for name in (entry.name for entry in dataclasses.fields(flags)):
        if only is None or name in only:
            setattr(flags, name, _checked(name, getattr(flags, name), kinds[name]))


def validate_args(args: RunArgs) -> None:
    check_types(args)
    try:
        json.dumps(args.env_kwargs)
    except TypeError as error:
        raise UserError(f"env_kwargs are saved with the run, so must be JSON: {error}") from None
    args.check()
