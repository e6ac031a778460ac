"""A stand-in for a built Unity player: `python unity_player.py SCENE --mlagents-port N`.

It calls the trainer as the real one does. It imports nothing of plainrl but the message table,
which test_unity.py holds to mlagents-envs' own.
"""

import io
import itertools
import json
import os
import runpy
import sys
import time
from pathlib import Path

import grpc
import numpy as np

PROTOCOL = runpy.run_path(str(Path(__file__).parents[1] / "common/extras/unity/protocol.py"))
M = PROTOCOL["unity_messages"]()


def vector(*values):
    return {"shape": [len(values)], "floats": {"values": values}}


def camera(planes, last=False):
    """[channels, H, W] bytes, three channels to a PNG."""
    from PIL import Image

    count, file = len(planes), io.BytesIO()
    spare = [planes[0]] * 2 if count == 1 else [0 * planes[0]] * (-count % 3)
    for three in np.reshape([*planes, *spare], (-1, 3, *planes.shape[1:])):
        Image.fromarray(three.transpose(1, 2, 0)).save(file, "PNG")
    mapping = [0, 0, 0] if count == 1 else [*range(count), *[-1] * len(spare)]
    shape = [*planes.shape[1:], count] if last else planes.shape
    return {"shape": shape, "compression": 1, "pngs": file.getvalue(), "mapping": mapping}


class Basic:
    """ML-Agents' Basic: from cell 10, a small prize at 7 and a large one at 17."""

    brains = {"Basic?team=0": {"branch_count": 1, "branches": [3]}}

    def reset(self):
        self.cell, self.steps = 10, 0
        return [self.report()]

    def report(self, **fields):
        return "Basic?team=0", {"id": -7, "sensors": [vector(*np.eye(20)[self.cell])], **fields}

    def step(self, actions):
        self.cell, self.steps = self.cell + (0, -1, 1)[actions[-7][0]], self.steps + 1
        reward = {7: 0.1, 17: 1.0}.get(self.cell, 0) - 0.01
        if self.cell in (7, 17) or self.steps == 100:
            cut = self.cell not in (7, 17)
            return [self.report(reward=reward, done=True, time_limit=cut), *self.reset()]
        return [self.report(reward=reward)]


class Crowd:
    """20 agents copy a number. They report in any order, and their episodes differ in length.

    An end comes in a message of its own, and the next episode has a new id.
    """

    brains = {"Crowd?team=0": {"continuous": 1}}

    def reset(self):
        self.agents, self.waiting = {i: [random.uniform(-1, 1), 0] for i in range(20)}, []
        return [self.report(i) for i in self.agents]

    def report(self, i, **fields):
        return "Crowd?team=0", {"id": i, "sensors": [vector(*self.agents[i])], **fields}

    def step(self, actions):
        ends = []
        for i in random.permutation(list(actions)).tolist():
            cue, age = self.agents[i]
            reward, self.agents[i] = 1 - abs(actions[i][0] - cue), [random.uniform(-1, 1), age + 1]
            if age + 1 == 3 + i % 3:
                ends.append(self.report(i, reward=reward, done=True, time_limit=i % 3 == 0))
                i, reward = i + 21 * 20, 0
                self.agents[i] = [random.uniform(-1, 1), 0]
            self.waiting.append(self.report(i, reward=reward))
        if ends:
            return ends
        waiting, self.waiting = self.waiting, []
        return waiting


class Pair:
    """Two behaviours with different spaces. One must call a number that the other then plays."""

    brains = {"Caller?team=0": {"continuous": 1}, "Mover?team=0": {"continuous": 2}}

    def reset(self):
        self.cue, self.heard, self.steps = random.choice([-0.8, 0.8]), 0.0, 0
        return self.report()

    def report(self, **fields):
        caller = {"id": 1, "group": 1, "sensors": [vector(self.cue)], **fields}
        mover = {"id": 2, "group": 1, "sensors": [vector(self.heard), vector(self.steps)], **fields}
        return [("Mover?team=0", mover), ("Caller?team=0", caller)]

    def step(self, actions):
        called, self.heard, self.steps = self.heard, actions[1][0], self.steps + 1
        if self.steps == 2:
            prize = 1 - (abs(called - self.cue) + abs(actions[2][1] - self.cue)) / 2
            return self.report(group_reward=prize, done=True) + self.reset()
        return self.report()


class Eyes:
    """Two agents with cameras, a vector and two masked branches. A forbidden action is fatal."""

    brains = {"Eyes?team=0": {"branch_count": 2, "branches": [2, 3]}}

    def reset(self):
        self.steps = 0
        return self.report()

    def sensors(self, i):
        planes = (np.arange(4 * 16 * 20).reshape(4, 16, 20) + self.steps + i).astype(np.uint8)
        return [vector(self.steps, i), camera(planes), camera(planes[:1])]

    def report(self, **fields):
        fields["forbidden"] = [False, False, *(np.arange(3) == self.steps % 3).tolist()]
        return [("Eyes?team=0", {"id": i, "sensors": self.sensors(i), **fields}) for i in (0, 1)]

    def step(self, actions):
        assert all(action[1] != self.steps % 3 for action in actions.values())
        self.steps += 1
        if self.steps == 4:
            return self.report(reward=1, done=True, time_limit=True) + self.reset()
        return self.report(reward=sum(actions[0]))


class OldEye(Eyes):
    """One camera, with its channels last."""

    def sensors(self, i):
        return [camera((np.arange(960).reshape(3, 16, 20) + self.steps).astype(np.uint8), True)]


class OneEye(Basic):
    """Basic, seen through a camera that has its channels last."""

    def report(self, **fields):
        planes = np.full((3, 16, 20), 10 * self.cell, np.uint8)
        return "Basic?team=0", {"id": -7, "sensors": [camera(planes, True)], **fields}


class BigEye(Basic):
    """Basic, seen through a camera of ML-Agents' default size."""

    def report(self, **fields):
        planes = random.integers(256, size=(3, 84, 84), dtype=np.uint8)
        return "Basic?team=0", {"id": -7, "sensors": [camera(planes)], **fields}


class Sight(Basic):
    """Basic, with one image. SENSOR in the environment gives its name, format and content."""

    def report(self, **fields):
        name, encoding, content = os.environ["SENSOR"].split()
        planes = np.zeros((3, 16, 20), np.uint8)
        planes[0, 0, 0] = 255 * (content != "blank")
        floats = {"shape": planes.shape, "floats": {"values": planes.ravel() / 255}}
        sensor = (camera(planes) if encoding == "png" else floats) | {"name": name}
        return "Basic?team=0", {"id": -7, "sensors": [sensor], **fields}


class Dungeon:
    """Two groups of two, with episodes of 6 and 4 decisions. Each agent sees its group, its place
    and the decisions so far, and its reward is its action.

    At the second decision, each group's first agent is disabled. It returns with a new id when
    the group's episode ends. A reset doesn't bring it back. Ends come in a message of their own.
    """

    brains = {"Dungeon?team=0": {"continuous": 1}}
    lengths = {1: 6, 2: 4}

    def __init__(self):
        self.ids, self.rewards = itertools.count(), {}
        self.ages, self.groups = {1: 0, 2: 0}, {1: 1, 2: 2}
        self.agents = {(area, place): next(self.ids) for area in (1, 2) for place in (0, 1)}

    def reset(self):
        self.ages = {area: 2 * ((area, 0) not in self.agents) for area in (1, 2)}
        self.rewards = {}
        return self.step({})

    def report(self, area, place, **fields):
        i, sensors = self.agents[area, place], [vector(area, place, self.ages[area])]
        fields |= {"group": self.groups[area], "reward": self.rewards.pop(i, 0)}
        return "Dungeon?team=0", {"id": i, "sensors": sensors, **fields}

    def step(self, actions):
        self.rewards |= {i: action for i, [action] in actions.items()}
        ends = []
        for area in self.ages if actions else ():
            self.ages[area] += 1
            if self.ages[area] == 2:
                ends.append(self.report(area, 0, done=True))
                del self.agents[area, 0]
            elif self.ages[area] == self.lengths[area]:
                ends.append(self.report(area, 1, done=True, time_limit=area == 2))
                self.restart(area)
        return ends or [self.report(*agent) for agent in sorted(self.agents)]

    def restart(self, area):
        self.ages[area], self.agents[area, 0] = 0, next(self.ids)


class Rebuilt(Dungeon):
    """Each episode has new agents, in a group with a new id."""

    def restart(self, area):
        super().restart(area)
        self.agents[area, 1], self.groups[area] = next(self.ids), self.groups[area] + 2


class Deserted(Dungeon):
    """The disabled agents never return."""

    def restart(self, area):
        self.ages[area] = 2


class Turns:
    """Two agents ask in turn. Each sees the sum of its actions, and is paid for each."""

    brains = {"Turns?team=0": {"continuous": 1}}

    def reset(self):
        self.sums, self.last, self.turn = [0.0, 0.0], [0.0, 0.0], 1
        return self.step({})

    def step(self, actions):
        for i, [action] in actions.items():
            self.sums[i], self.last[i] = self.sums[i] + action, action
        i = self.turn = 1 - self.turn
        agent = {"id": i, "reward": self.last[i], "sensors": [vector(self.sums[i])]}
        return [("Turns?team=0", agent)]


class Relay(Turns):
    """The first agent's episode ends at every third request, while the second agent asks."""

    requests = 0

    def step(self, actions):
        agents = super().step(actions)
        self.requests += 1
        end = {"id": 0, "done": True, "sensors": [vector(self.sums[0])]}
        return agents + [("Turns?team=0", end)] * (self.turn == 1 and self.requests % 3 == 0)


def play(scene, port, fault):
    global random
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
    path = f"/{PROTOCOL['UNITY_SERVICE']}/Exchange"
    call = channel.unary_unary(path, M.Message.SerializeToString, M.Message.FromString)

    def exchange(**output):
        message = M.Message(header={"status": 200}, output=output)
        answer = call(message, wait_for_ready=True, timeout=300)
        return answer.input if answer.header.status == 200 else sys.exit(0)

    version = "0.15.0" if fault == "old" else "1.5.0"
    seed = exchange(hello={"name": "stand-in", "version": version, "package": "3.0"}).welcome.seed
    random, order, asked = np.random.default_rng(seed), exchange().step, []
    notes = {"seed": seed, "side_channel": order.side_channel.hex(), "flags": sys.argv[2:]}
    Path(f"player-{os.getpid()}.json").write_text(json.dumps(notes))
    brains = [{"name": name, "moves": moves} for name, moves in scene.brains.items()]
    for count in range(10**9):
        if fault and count == 60:
            print("NullReferenceException", flush=True)
            sys.exit(3) if fault == "dies" else time.sleep(600)
        if order.command == 1:
            agents = scene.reset()
        else:
            given = {entry.name: iter(entry.value.actions) for entry in order.behaviours}
            actions = {i: next(given[name]) for name, i in asked}
            assert not any(next(rest, None) for rest in given.values())
            agents = scene.step({i: list(x.continuous or x.discrete) for i, x in actions.items()})
        asked = [(name, agent["id"]) for name, agent in agents if not agent.get("done")]
        behaviours = [
            {"name": name, "value": {"agents": [x for its, x in agents if its == name]}}
            for name in dict(agents)
        ]
        first = {"hello": {"brains": brains}} if count == 0 else {}
        order = exchange(step={"behaviours": behaviours}, **first).step


if __name__ == "__main__":
    name, _, fault = sys.argv[1].partition("-")
    Path(f"player-{os.getpid()}.json").write_text("{}")
    if fault == "mute":
        time.sleep(600)
    play(globals()[name](), sys.argv[sys.argv.index("--mlagents-port") + 1], fault)
