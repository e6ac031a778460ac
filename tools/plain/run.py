"""A run that counts, logs, evaluates and saves, and the agent that it saved."""

from __future__ import annotations

import math
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from .atari import AtariEnvs, find_game
from .envs import Envs, Spec, Step, to_inputs
from .flags import ArgsT, apply_preset, require


class Run(ExitStack, Generic[ArgsT]):
    """In a `with` block: `start`, then `record` each step while `running`, then `finish`."""

    def __init__(self, args: ArgsT, presets: Any, *, actions: str, check: Any = lambda _: None):
        super().__init__()
        self.make_envs: type[Envs] = Envs
        if find_game(args.env_id):
            self.make_envs = AtariEnvs
        probe = self.make_envs(args, 1)  # the env decides the preset, and that how many envs
        probe.vector.close()
        if actions == "bounded":
            bounds = np.abs(probe.spec.action_low + probe.spec.action_high or math.inf)
            require(bounds.max() < 1e18, f"{args.env_id} has no bounded Box actions: try ppo")
        if actions == "discrete":
            require(probe.spec.discrete, f"{args.env_id} has no Discrete actions: try ppo")
        self.args = args = apply_preset(args, presets, spec := probe.spec)
        check(args)  # the script's rules between flags, if it has any
        best: Any = getattr(torch.accelerator.current_accelerator(True), "type", "cpu")
        require(args.device in ("auto", "cpu", best), f"there is no --device {args.device} here")
        self.device = args.device = best if args.device == "auto" else args.device
        if spec.pixels and args.precision == "auto":  # emulated, bfloat16 is slower than float32
            on_cpu = self.device == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
            on_gpu = self.device == "cuda" and torch.cuda.is_bf16_supported(False)
            args.precision = "bfloat16" if on_cpu or on_gpu else "float32"
        torch.set_num_threads(args.threads or (torch.get_num_threads() if spec.pixels else 1))
        torch.set_flush_denormal(True)  # Adam's moments of idle units decay into slow denormals
        torch.manual_seed(args.seed)
        self.envs = self.make_envs(args, args.num_envs)
        self.callback(self.envs.vector.close)
        self.step, self.last_step, self.logged = 0, 0, dict[str, Any]()
        self.warned: set[str] = set()

    @property
    def progress(self) -> float:
        return min(1.0, self.step / self.args.total_timesteps)

    def start(self, *, agent: nn.Module, **_: Any) -> Tensor:  # the first observations
        args: Any = self.args
        name = f"{args.env_id}__{args.algo}__{args.seed}__{time.time_ns()}"
        self.folder = Path(args.run_dir or "runs/" + name.replace("/", "-").replace(":", "-"))
        require(not self.folder.exists(), f"{self.folder} exists: choose a new --run-dir")
        self.agent, self.began = agent, time.monotonic()
        self.writer = self.enter_context(SummaryWriter(self.folder))
        self.callback(self.save)  # the agent alone, however the `with` block ends: by Ctrl-C too
        print(f"{args.algo} on {args.env_id}, {self.device}: tensorboard --logdir {self.folder}")
        return self.envs.reset((args.seed, 0))

    def compile_update(self, function: Any) -> Any:
        return function

    def running(self) -> bool:  # whether to go on. It also logs and evaluates, between two steps
        before, self.last_step, every = self.last_step, self.step, self.args.eval_every
        if self.step // 1000 > before // 1000:
            self.log({"charts/SPS": self.step / (time.monotonic() - self.began)})
            for name, value in self.logged.items():
                require(math.isfinite(value), f"{name} is {value}: try a lower --learning-rate")
                self.writer.add_scalar(name, value, self.step)
        if self.progress < 1 and every and self.step // every > before // every:
            self.finish()
        return self.progress < 1

    def stopping(self) -> bool:
        """Ctrl-C interrupts at once, so a rollout never has to end early."""
        return False

    def due(self, interval: float) -> int:
        """How often an event that comes every `interval` steps falls in the step being taken."""
        after = self.step + self.args.num_envs
        return math.floor(after / interval + 1e-9) - math.floor(self.step / interval + 1e-9)

    def record(self, step: Step) -> None:
        self.step += self.args.num_envs
        for score in step.episode_return[step.done]:
            self.writer.add_scalar("charts/episodic_return", score, self.step)

    def log(self, metrics: dict[str, Any]) -> None:
        self.logged |= metrics

    def warn(self, message: str) -> None:
        if message not in self.warned:
            print(f"warning: {message}")
        self.warned.add(message)

    def save(self) -> None:
        weights, spec = self.agent.state_dict(), self.envs.spec._asdict()
        require(not any(x.isnan().any() for x in weights.values()), "the agent's weights are NaN")
        saved = {"agent": weights, "spec": spec, "args": asdict(self.args), "step": self.step}
        torch.save(saved, self.folder / "checkpoint.pt")

    def finish(self) -> dict[str, Any]:  # saves the agent, and evaluates it on envs of its own
        self.save()
        envs = self.make_envs(self.args, self.args.eval_episodes)
        scores = evaluate(self.agent.eval(), envs, self.args, seed=(self.args.seed, 1, self.step))
        self.agent.train()
        self.writer.add_scalar("eval/episodic_return", mean := float(scores.mean()), self.step)
        print(f"step {self.step:,}: evaluation {mean:.5g}", flush=True)
        return {"steps": self.step, "eval_return": mean, "eval_returns": scores.tolist()}


@torch.no_grad()
def evaluate(agent: Any, envs: Envs, args: Any, seed: tuple[int, ...]) -> np.ndarray:
    """The score of each env's first episode. Taking the first to end would favour short ones."""
    agent = Remembering(agent) if hasattr(agent, "state_size") else agent
    obs, scores, playing = envs.reset(seed), np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
    random = np.random.default_rng([*seed, 1])  # not torch's generator, which training uses
    for _ in range(envs.max_steps):
        actions = agent.act(obs)
        for env in np.flatnonzero(random.random(envs.num_envs) < args.eval_epsilon):
            actions[env] = envs.spec.first_action + random.integers(envs.spec.num_actions)
        step = envs.step(actions)
        scores[playing] = step.episode_return[playing]
        obs, playing = step.obs, playing & ~step.done
        if not playing.any():
            break
    else:
        print(f"warning: episodes were cut at {envs.max_steps:,} steps, with their scores so far")
    envs.vector.close()
    return scores


class Remembering:
    """A recurrent agent with its state, for one episode of each env."""

    def __init__(self, agent: Any) -> None:
        self.agent, self.state = agent, None

    def act(self, obs: Tensor) -> Tensor:
        actions, self.state = self.agent.act(obs, self.state)
        return actions

    def predict(self, observation: Any, *, elapsed: int) -> Any:  # steps in the episode so far
        self.state = self.state if elapsed else None
        action = self.act(to_inputs([observation], self.agent.spec))[0].numpy()
        return action.item() if self.agent.spec.discrete else action


def load_agent(path: str | Path, agent_class: Any, args_class: Any) -> Any:
    file = Path(path, "checkpoint.pt") if Path(path).is_dir() else path
    saved = torch.load(file, map_location="cpu", weights_only=True)
    agent = agent_class(spec := Spec(**saved["spec"]), args_class(**saved["args"]))
    agent.load_state_dict(saved["agent"])

    def predict(observation: Any) -> Any:  # just as the env gave it
        action = agent.act(to_inputs([observation], spec))[0].numpy()
        return action.item() if spec.discrete else action

    agent.predict = predict
    if hasattr(agent, "state_size"):
        agent.predict = Remembering(agent).predict
    if agent_class.forward is nn.Module.forward:  # which torch.export traces
        agent.forward = agent.act
    return agent.eval().requires_grad_(False)


def average_gradients(network: nn.Module) -> None:
    """There is only one process, so there is nothing to average."""


def mean_over_processes(values: Tensor) -> Tensor:
    return values
