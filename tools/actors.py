"""Train a value script with many actors that play and one learner that learns, on Ray.

    python tools/actors.py dqn --num-actors 2 --env-id CartPole-v1
    python tools/actors.py mine.py --num-actors 8 --address 10.0.0.1:6379 --env-id Pong

The first word is dqn, c51, qr_dqn, iqn, fqf, mdqn or your copy of one. The script's own flags
follow, and --help after that word lists them. The run's envs are dealt among the actors. In a
round each actor plays --num-steps in each of its envs, while the learner works on the last round.

Paper: Horgan et al. 2018, "Distributed prioritized experience replay" (Ape-X).
"""

import copy
import dataclasses
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Any, NamedTuple

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from common.distributed import process_count
from common.envs import Step, env_seeds
from common.errors import RunError, UserError, plain_errors
from common.extras.batched import BatchedEnvs
from common.flags import (
    OneCommand,
    Range,
    Resumable,
    RolloutSteps,
    RunArgs,
    flag_values,
    saved_flags,
)
from common.randomness import ACTING, TRAINING, own_randomness
from common.run import Run
from common.run.setup import open_envs
from common.spaces import Reading, Spec
from tools.cluster.connection import Cluster, why
from tools.cluster.driver import Driver
from tools.scripts import import_ours, import_script

import numpy as np
import torch
from torch import Tensor

FIRST_EPSILON = 0.4  # Ape-X's, in place of each preset's --end-e
MOST_DEATHS = 3  # of one actor in one round
BORROWED = ("Agent", "explore", "epsilon_at", "update", "move_target", "make_optimizers", "anneal")
OUTCOME = ("reward", "terminal", "done", "episode_return", "episode_length")
ActorCount = Resumable[Annotated[int, Range(1, 1024)]]
Weights = dict[str, np.ndarray]


@dataclasses.dataclass(kw_only=True)
class ActorArgs:
    num_actors: ActorCount = 2  # processes that play, a core each; they share the --num-envs
    num_steps: RolloutSteps = 32  # steps in each env for one set of weights
    address: OneCommand[str | None] = None  # a Ray cluster's head, as HOST:PORT


class Move(NamedTuple):
    """One step of some envs, on the wire. Of a stack of frames, only the newest is sent."""

    starts: np.ndarray  # [envs] whether it is an episode's first step
    first_frames: np.ndarray  # one for each of those envs
    actions: np.ndarray
    frames: np.ndarray  # what the actions led to
    reward: np.ndarray
    terminal: np.ndarray
    done: np.ndarray
    episode_return: np.ndarray
    episode_length: np.ndarray
    info: np.ndarray  # where an episode ended, those figures in its last info that the run logs


def final_epsilon(index: int, count: int, first: float = FIRST_EPSILON) -> float:
    """From ε for the first actor down to ε⁸ for the last: some explore, and some play well."""
    return first ** (1 + 7 * index / max(1, count - 1))


class Actor:
    """Plays its share of the envs on a CPU, and never learns. It knows nothing of Ray."""

    def __init__(self, script: Any, args: Any, spec: Spec, index: int, step: int) -> None:
        epsilon = final_epsilon(index, args.num_actors, args.end_e)
        self.args = dataclasses.replace(args, end_e=epsilon, precision="float32")
        self.script, self.index = script, index
        seeds = env_seeds((args.seed, TRAINING, 0, step), args.num_envs)
        seeds = np.array_split(seeds, args.num_actors)[index].tolist()
        self.envs = open_envs(flag_values(args), len(seeds), reading=Reading.of(spec), threads=1)
        if self.envs.spec != spec:
            raise UserError(f"{args.env_id} has other spaces on an actor's host: install the same")
        with own_randomness(torch.device("cpu"), args.seed, TRAINING, index, step):
            self.agent = script.Agent(spec, self.args)
            self.obs, self.starts = self.envs.reset_each(seeds), np.ones(len(seeds), bool)

    def play(self, weights: Weights, step: int) -> tuple[list[Move], dict[str, str]]:
        """The round that begins at the run's `step`, and the envs' warnings."""
        args = self.args
        self.agent.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
        steps = range(step, step + args.num_steps * args.num_envs, args.num_envs)
        with own_randomness(torch.device("cpu"), args.seed, ACTING, self.index, step):
            moves = [self.move(self.script.epsilon_at(each, args)) for each in steps]
        return moves, self.envs.backend.doubts()

    def move(self, epsilon: float) -> Move:
        actions = self.script.explore(self.agent, self.obs, epsilon, self.args)
        step = self.envs.step(actions + self.envs.spec.first_action)
        info = np.full(len(actions), None)
        for env in np.flatnonzero(step.done & isinstance(step.info, list)):
            keys = {"is_success", *self.args.log_info}.intersection(step.info[env])
            info[env] = {key: step.info[env][key] for key in keys}
        first_frames, frames = self.newest(self.obs[self.starts]), self.newest(step.next_obs)
        outcome = {name: getattr(step, name) for name in OUTCOME}
        move = Move(self.starts, first_frames, actions.numpy(), frames, info=info, **outcome)
        self.obs, self.starts = step.obs, step.done
        return move

    def newest(self, obs: Tensor) -> np.ndarray:
        """What the replay stores of an observation."""
        obs = obs[:, -1:] if self.envs.spec.stack > 1 else obs
        return self.agent.scaler.shrink(obs).numpy().copy()


def rounds(actors: Any, agent: Any, step: int, length: int) -> Iterator[list[Move]]:
    """Each round's moves. The next is asked for first, so the actors play while we learn.

    So round k is played with what was learned from the rounds up to k - 2, whoever is fastest.
    """

    def weights() -> Weights:
        return {name: x.cpu().numpy().copy() for name, x in agent.state_dict().items()}

    actors.request(weights(), step)
    while True:
        actors.request(weights(), step := step + length)
        if not (played := actors.gather()):  # the run was asked to stop
            return
        yield [join(moves) for moves in zip(*played, strict=True)]


def join(moves: tuple[Move, ...]) -> Move:
    """Several actors' moves as one."""
    return Move._make(np.concatenate(parts) for parts in zip(*moves, strict=True))


def restack(moves: Iterator[Move], spec: Spec) -> Iterator[tuple[Move, Tensor, Step]]:
    """Each move with its whole observation, and as the step that the envs gave."""
    obs = None
    for move in moves:
        next_obs = torch.from_numpy(move.frames)
        if obs is None:
            obs = next_obs.repeat_interleave(spec.stack, 1)
        obs[move.starts] = 0  # an episode's first stack is blank, but for its newest frame
        obs[move.starts, -next_obs.shape[1] :] = torch.from_numpy(move.first_frames)
        if spec.stack > 1:
            next_obs = torch.cat([obs[:, 1:], next_obs], dim=1)
        outcome = {name: getattr(move, name) for name in OUTCOME}
        yield move, obs, Step(obs=next_obs, next_obs=next_obs, info=list(move.info), **outcome)
        obs = next_obs.clone()


def learn(script: Any, run: Run[Any], actors: Any) -> dict[str, Any]:
    """The script's own loop, with the actors' moves in place of its envs."""
    args, spec = run.args, run.envs.spec
    agent = script.Agent(spec, args).to(run.device)
    target = copy.deepcopy(agent).requires_grad_(False)
    target.scaler, target.reward_scaler = agent.scaler, agent.reward_scaler
    optimizers = script.make_optimizers(agent, args)
    replay = script.Replay.from_flags(
        run.envs, args, num_envs=args.num_envs, shrink=agent.scaler.shrink, recency=args.recency
    )
    run.start(agent=agent, target=target, replay=replay, **optimizers)
    played = rounds(actors, agent, run.step, args.num_steps * args.num_envs)
    steps = restack((move for moves in played for move in moves), spec)

    @run.compile_update
    def update(beta: float) -> dict[str, Tensor]:
        batch = replay.sample(args.batch_size, beta=beta)
        priorities, metrics = script.update(agent, target, optimizers, batch, args)
        replay.update_priorities(batch.indices, priorities)
        return metrics

    while run.running():
        if not (taken := next(steps, None)):
            continue
        move, obs, step = taken
        run.log({"charts/epsilon": script.epsilon_at(run.step, args)})  # the first actor's
        if run.step < args.learning_starts or not spec.pixels:
            agent.scaler.update(obs.to(run.device))
        if run.step >= args.learning_starts and replay.ready:
            script.anneal(run.progress, args, *optimizers.values())
            beta = args.per_beta + (1 - args.per_beta) * run.progress
            for _ in range(run.due(args.train_frequency)):
                run.log(update(beta))
            for _ in range(run.due(args.target_network_frequency)):
                script.move_target(target, agent, args.tau)

        if move.starts.any():  # a new actor's episodes must not run on from the dead one's
            replay.end_episodes(move.starts)
        replay.add(obs, torch.from_numpy(move.actions), step)
        agent.reward_scaler.update(step.reward, step.terminal)
        run.record(step)

    actors.close()
    return run.finish()


# ---- Ray, and the command line ----


class RayActors:
    """The learner's end of a pipe to `conduct`."""

    def __init__(self, address: str | None, name: str, run: Run[Any]) -> None:
        self.run, facts = run, (name, saved_flags(run.args), run.envs.spec)
        self.driver = Driver(address, run.args.num_actors, conduct, *facts)
        self.close = self.driver.close

    def request(self, weights: Weights, step: int) -> None:
        self.driver.send((weights, step))

    def gather(self) -> list[list[Move]] | None:
        """The oldest round that was asked for, or None if the run must stop first."""
        while isinstance(message := self.driver.receive(self.run.stopping), dict):
            for key, warning in message.items():
                self.run.warn(warning, key)
        return message


def conduct(cluster: Cluster, pipe: Any, name: str, flags: dict[str, Any], spec: Spec) -> None:
    """Keep an actor for each share of the envs. Pass requests to them, and their rounds back."""
    ray, script = cluster.ray, import_script(name)
    ray.cloudpickle.register_pickle_by_value(script)  # so that no host can play an older copy
    args, remote = with_actors(script)[0](**flags), ray.remote(num_cpus=1)(Actor)
    actors: dict[int, Any] = {}
    requests: list[tuple[Any, int, list[Any]]] = []  # the weights, the step and each actor's call

    def call(index: int, weights: Any, step: int) -> Any:
        if index not in actors:
            actors[index] = remote.remote(script, args, spec, index, step)
        return actors[index].play.remote(weights, step)

    def collect(index: int) -> list[Move]:
        _, first_step, calls = requests[0]
        for _ in range(MOST_DEATHS):
            began = time.monotonic()
            while not cluster.has_answered([calls[index]]):
                late = time.monotonic() > began + 120  # sending also shows if the learner has gone
                pipe.send(
                    {"late": "an actor is late: has the cluster a free core?"} if late else {}
                )
            try:
                moves, doubts = ray.get(calls[index])
            except ray.exceptions.RayTaskError as error:  # the env's own, with its traceback
                plain = isinstance(error.cause, RunError)
                raise error.cause if plain else RuntimeError(error.traceback_str) from None
            except ray.exceptions.RayError as error:
                cluster.check()
                if getattr(error, "actor_init_failed", False):
                    raise RunError(f"an actor can't start on its host: {why(error)}") from None
                pipe.send({"": f"actor {index} was lost at step {first_step:,}, and is replaced"})
                ray.kill(actors.pop(index))
                for weights, step, its_calls in requests:
                    its_calls[index] = call(index, weights, step)
            else:
                pipe.send(doubts)
                return moves
        raise RunError(f"actor {index} died {MOST_DEATHS} times in one round: does the env crash?")

    while True:
        weights, step = pipe.recv()
        weights = ray.put(weights)  # which crosses the wire once for each host
        requests.append((weights, step, [call(i, weights, step) for i in range(args.num_actors)]))
        if len(requests) == 2:
            pipe.send([collect(index) for index in range(args.num_actors)])  # always in this order
            del requests[0]


def require_shareable(args: Any) -> None:
    if args.env_workers or process_count() > 1:
        raise UserError("actors take the place of --env-workers and torchrun: use --num-actors")
    if str(args.env_id).startswith("unity:"):
        raise UserError("actors can't share a Unity scene: train it with the script alone")


def with_actors(script: Any) -> tuple[Any, dict[str, Any]]:
    """The script's `Args` and `PRESETS`, with the actors' flags."""

    def check(args: Any) -> None:
        script.Args.check(args)
        script.check_flags(args)
        require_shareable(args)
        if args.num_actors > args.num_envs:
            raise UserError(
                f"{args.num_actors} actors can't share {args.num_envs} env(s): lower --num-actors "
                "or, in a new run, raise --num-envs"
            )

    body = {"check": check, "__module__": script.__name__}  # so that the run names the script
    presets = {name: flags | {"end_e": FIRST_EPSILON} for name, flags in script.PRESETS.items()}
    return dataclasses.dataclass(type("Flags", (ActorArgs, script.Args), body)), presets


def main(argv: list[str]) -> None:
    name, *flags = argv or ["--help"]
    if name in ("-h", "--help"):
        print(__doc__)
        return
    script = import_script(name)
    whole = issubclass(getattr(script, "Args", object), RunArgs)  # which an export's is not
    if not whole or not all(hasattr(script, part) for part in (*BORROWED, "check_flags", "Replay")):
        raise UserError(
            f"actors can't train {name}: use dqn, c51, qr_dqn, iqn, fqf, mdqn or a fork"
        )
    args_class, presets = with_actors(script)

    def train(args: Any) -> None:
        require_shareable(args)  # before any env is opened, and by `check` for a run's saved flags
        address = args.address
        words = sys.argv[0].split() if sys.argv[0] == "plainrl actors" else ["python", sys.argv[0]]
        args_class.launcher = (*words, name, *(["--address", address] if address else []))
        # The run saves before Ray is left, which can take long if the cluster is lost.
        with ExitStack() as stack, Run(args, presets, actions=args.actions, plays=False) as run:
            if isinstance(run.envs.backend, BatchedEnvs):
                raise UserError("actors can't share out a batched env: run the script by itself")
            learn(script, run, stack.enter_context(closing(RayActors(address, name, run))))

    sys.argv[1:] = flags
    script.main(train, args_class, presets)


if __name__ == "__main__":
    with plain_errors():
        import_ours("tools.actors").main(sys.argv[1:])  # by a name that Ray's hosts can import too
