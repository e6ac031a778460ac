"""The backend for a Unity ML-Agents scene, whose agents are the envs, or else the teams."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ...envs.backend import Facts, Outcome, Recipe
from ...errors import RunError, UserError
from ...spaces import Encoder, Reading, Spec, describe_actions
from ...text import either
from .agents import (
    allowed_actions,
    brain_actions,
    read_sensors,
    sensor_shapes,
    sensors_space,
)
from .player import Player, time_scale_frame

_SCENE_KWARGS = {"time_scale": 20.0, "graphics": True, "timeout": 60.0, "port": 0, "behavior": ""}
_MOST_EXCHANGES = 10_000  # while an agent is waited for


@dataclass(eq=False)
class _Seat:
    """An agent's place in the batch. When its episode ends, a new id may take it."""

    behaviour: str
    id: int | None
    latest: Any  # its last request for a decision, or None once its episode has ended
    last_step: Any = None  # the message that ended its episode in this step
    action: Any = None
    reward: float = 0.0
    has_acted: bool = False
    is_ready: bool = False


def _scene_options(recipe: Recipe) -> dict[str, Any]:
    for name, value in recipe.env_kwargs.items():
        if name not in _SCENE_KWARGS:
            raise UserError(f"a scene's --env-kwargs are {either([*_SCENE_KWARGS])}, not {name!r}")
        usual = _SCENE_KWARGS[name]
        fits = type(value) is type(usual) or (type(value), type(usual)) == (int, float)
        if not fits or (type(value) in (int, float) and not 0 < value < 65_536):
            raise UserError(f"--env-kwargs: {name} can't be {value!r}. Its default is {usual!r}")
    return _SCENE_KWARGS | recipe.env_kwargs


class Scene:
    """A step ends once every agent has acted and asked again. Those that ask sooner repeat."""

    def __init__(self, recipe: Recipe, seed: int) -> None:
        options, path = _scene_options(recipe), str(recipe.env_id).removeprefix("unity:")
        self._time_scale, self._chosen = options["time_scale"], options["behavior"]
        self._seats: list[_Seat] = []
        self._doubts: dict[str, str] = {}
        self._player = Player(
            None if path == "editor" else Path(path).expanduser(),
            port=options["port"] or 5004 * (path == "editor"),
            graphics=options["graphics"],
            timeout=options["timeout"],
        )
        try:
            self._player.greet(seed)
            self._find_agents()
            self._describe(recipe.reading)
            pngs = any(x.compression for seat in self._seats for x in seat.latest.sensors)
            if pngs and not options["graphics"]:
                raise UserError("without graphics this scene's cameras are blank: leave them on")
        except BaseException:
            self.close()
            raise

    def check(self) -> None:
        """Opening the scene has taken a step already."""

    def reset(self, seeds: list[int]) -> np.ndarray:
        """A player takes its seed only as it starts."""
        for seat in self._seats:
            seat.latest, seat.action, seat.has_acted, seat.is_ready = None, None, True, False
        self._restart()
        self._wait_for_all()
        self._elapsed = [0] * len(self.teams)
        return np.stack([self._observe([seat.latest for seat in team], 0) for team in self.teams])

    def send(self, actions: np.ndarray) -> None:
        for team, row in zip(self.teams, actions.reshape(len(actions), -1), strict=True):
            splits = np.cumsum([size for _, size in self.facts.spec.team[:-1]], dtype=int)
            for seat, action in zip(team, np.split(row, splits), strict=True):
                seat.action, seat.reward, seat.last_step = action, 0.0, None
                seat.has_acted = seat.is_ready = False

    def recv(self) -> Outcome:
        self._wait_for_all()
        rows = []
        for index, team in enumerate(self.teams):
            self._elapsed[index] += 1
            ends = [seat.last_step for seat in team]
            done, rewards = any(ends), np.array([seat.reward for seat in team])
            terminals = np.array([bool(end) and not end.time_limit for end in ends])
            agents = [seat.last_step or seat.latest for seat in team]
            obs = next_obs = self._observe(agents, self._elapsed[index], final=done)
            if done:
                obs, self._elapsed[index] = self._observe([seat.latest for seat in team], 0), 0
            info = {"rewards": rewards, "terminals": terminals}
            rows.append((obs, next_obs, *[rewards.mean()] * 2, terminals.all(), done, info))
        *arrays, infos = zip(*rows, strict=True)
        return Outcome._make([*map(np.array, arrays), list(infos)])

    def doubts(self) -> dict[str, str]:
        return self._encode.doubts() | self._doubts

    def render(self) -> np.ndarray:
        raise UserError("a Unity scene shows itself in its player's window, and can't be filmed")

    def close(self) -> None:
        self._player.close()

    def _find_agents(self) -> None:
        """Agents may take turns to ask, so play until one asks twice. They all get a seat."""
        self._is_open = True
        self._restart()
        for _ in range(_MOST_EXCHANGES):
            if any(seat.is_ready for seat in self._seats):
                self._is_open = False
                return self._wait_for_all()
            self._answer()
        raise UserError(f"no agent of {self._chosen!r} asks: use {either([*self._player.brains])}")

    def _describe(self, reading: Reading) -> None:
        seats, brains = self._seats, self._player.brains
        self._doubts.clear()
        self._is_team, self._uses_mask = reading.team, reading.action_mask
        self.teams = [[seat] for seat in seats]
        if reading.team:  # each group, or else the whole scene
            groups: dict[int, list[_Seat]] = {}
            for seat in sorted(seats, key=lambda seat: seat.behaviour):
                groups.setdefault(seat.latest.group, []).append(seat)
            self.teams = list(groups.values())
        kinds = [
            [(sensor_shapes(seat.latest), brain_actions(brains[seat.behaviour])) for seat in team]
            for team in self.teams
        ]
        if any(kind != kinds[0] for kind in kinds):
            raise UserError(
                f"the scene's {'groups' if reading.team else 'agents'} differ in their spaces: "
                f"""pick {either([*brains])} with --env-kwargs '{{"behavior": NAME}}'"""
            )
        shapes, spaces = zip(*kinds[0], strict=True)
        seen, actions, sizes = sensors_space(shapes[0]), describe_actions(spaces[0]), []
        if reading.action_mask and not actions.get("discrete", True):
            raise UserError("--action-mask has no effect on Box actions: leave it out")
        if reading.team and all(isinstance(space, gym.spaces.Box) for space in spaces):
            flatdim = gym.spaces.flatdim
            sizes = [(flatdim(sensors_space(x)), flatdim(y)) for x, y in kinds[0]]
            seen = gym.spaces.Box(-np.inf, np.inf, (sum(size for size, _ in sizes),))
            actions = describe_actions(gym.spaces.Box(-1, 1, (sum(size for _, size in sizes),)))
        elif reading.team:
            raise UserError("a team needs continuous actions: use ppo for this scene")
        self._encode = Encoder(seen, reading, actions["num_actions"])
        spec = Spec(**self._encode.fields, **actions, team=tuple(sizes), sensors=shapes)
        names = [f"action {index}" for index in range(spec.num_actions)]
        note = f"The scene's {len(seats)} agent(s) are {len(self.teams)} env(s)"
        self.facts = Facts(spec, False, 50, names, [note, *self._encode.notes])

    def _observe(self, agents: list[Any], elapsed: int, *, final: bool = False) -> np.ndarray:
        if self._is_team:
            parts = [(sensors_space(sensor_shapes(x)), read_sensors(x)) for x in agents]
            flat = np.concatenate([gym.spaces.flatten(*part) for part in parts])
            return self._encode(flat, {}, elapsed)
        if any(agents[0].forbidden) and not self._uses_mask:
            self._doubts["masks"] = (
                "the scene forbids some actions, and gets the first allowed one in their place: "
                "use ppo --action-mask"
            )
        info = {"action_mask": allowed_actions(agents[0], self._space(self._seats[0].behaviour))}
        return self._encode(read_sensors(agents[0]), info, elapsed, final=final)

    def _space(self, behaviour: str) -> Any:
        if behaviour not in self._spaces:
            self._spaces[behaviour] = brain_actions(self._player.brains[behaviour])
        return self._spaces[behaviour]

    def _restart(self) -> None:
        self._spaces: dict[str, gym.Space[Any]] = {}
        frame = time_scale_frame(self._time_scale)
        self._take(
            [x for x in self._player.exchange(command=1, side_channel=frame) if not x[1].done]
        )

    def _wait_for_all(self) -> None:
        for _ in range(_MOST_EXCHANGES):
            if all(seat.is_ready for seat in self._seats):
                return
            self._answer()
        raise RunError(
            f"an agent hasn't asked for a decision while the others took {_MOST_EXCHANGES:,}: "
            "keep the number of agents in the scene fixed"
        )

    def _answer(self) -> None:
        """Give an action to each agent that asked, in their order."""
        actions: dict[str, list[Any]] = {}
        for behaviour, agent, seat in self._asking:
            if seat and seat.is_ready:
                self._doubts["turns"] = (
                    "the scene's agents decide at different times, so some repeat their last "
                    "action while they wait: give them one Decision Period and Decision Step"
                )
            elif seat:
                seat.has_acted = True
            action = self._action(self._space(behaviour), agent, seat and seat.action)
            actions.setdefault(behaviour, []).append(action)
        behaviours = [{"name": name, "value": {"actions": x}} for name, x in actions.items()]
        self._take(self._player.exchange(behaviours=behaviours))

    @staticmethod
    def _action(space: Any, agent: Any, chosen: Any) -> dict[str, Any]:
        if isinstance(space, gym.spaces.Box):
            values = (np.zeros(space.shape) if chosen is None else chosen.clip(-1, 1)).tolist()
            return {"continuous": values, "old_values": values}
        sizes = np.ravel(space.nvec if isinstance(space, gym.spaces.MultiDiscrete) else space.n)
        masks = np.split(allowed_actions(agent, space), sizes.cumsum()[:-1])
        pairs = zip(0 * sizes if chosen is None else chosen, masks, strict=True)
        values = [int(index if mask[index] else mask.argmax()) for index, mask in pairs]
        return {"discrete": values, "old_values": values}

    def _take(self, agents: list[tuple[str, Any]]) -> None:
        """Ends come first, as one id can end and start again in a message."""
        by_id = {(seat.behaviour, seat.id): seat for seat in self._seats}
        seats = [by_id.get((behaviour, agent.id)) for behaviour, agent in agents]
        for i in sorted(range(len(agents)), key=lambda i: (not agents[i][1].done, not seats[i])):
            behaviour, agent = agents[i]
            if not (seat := seats[i] or (None if agent.done else self._seat_for(behaviour))):
                continue
            if not seat.last_step:
                seat.reward += agent.reward + agent.group_reward
            if agent.done:
                seat.last_step, seat.latest, seat.is_ready = seat.last_step or agent, None, False
            else:
                seats[i], seat.id, seat.latest = seat, agent.id, agent
                seat.is_ready = seat.has_acted or bool(seat.last_step)
        self._asking = [(*x, seat) for x, seat in zip(agents, seats, strict=True) if not x[1].done]

    def _seat_for(self, behaviour: str) -> _Seat | None:
        if self._chosen not in ("", behaviour, behaviour.split("?")[0]):
            return None
        for seat in self._seats:
            if seat.behaviour == behaviour and seat.latest is None:
                return seat
        if self._is_open:
            self._seats.append(_Seat(behaviour, None, None))
            return self._seats[-1]
        self._doubts["strays"] = "agents that joined the scene late get no policy, and stand still"
        return None
