"""tools/actors.py with its actors in this process, and no Ray."""

from common.run import Run
from tools import actors

from helpers import brief


class InProcess:
    """`lost` is an actor's index and the step of the round in which it is replaced."""

    def __init__(self, script, run, lost=None):
        self.script, self.run, self.lost = script, run, lost
        self.actors, self.requests, self.played = {}, [], []

    def request(self, weights, step):
        self.requests.append((weights, step))

    def gather(self):
        (weights, step), args = self.requests.pop(0), self.run.args
        for index in range(args.num_actors):
            if index not in self.actors or (index, step) == self.lost:
                self.actors[index] = actors.Actor(
                    self.script, args, self.run.envs.spec, index, step
                )
        self.played.append([actor.play(weights, step)[0] for actor in self.actors.values()])
        return self.played[-1]

    def close(self):
        for actor in self.actors.values():
            actor.envs.close()


def train_with_actors(script, folder="run", lost=None, **flags):
    """Returns the result and the actors."""
    args_class, presets = actors.with_actors(script)
    if "resume" not in flags:
        flags = {"device": "cpu", "run_dir": folder, "num_steps": 8} | brief("dqn") | flags
    with Run(args_class(**flags), presets, actions="discrete", plays=False) as run:
        team = InProcess(script, run, lost)
        return actors.learn(script, run, team), team
