"""A resume leaves no doubled step in either log, and deletes nothing."""

import shutil
from pathlib import Path

from algos import dqn

from helpers import metric, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter


def test_rows_logged_after_the_checkpoint_are_not_doubled():
    train(dqn, eval_every=64)
    shutil.copy("run/checkpoint.pt", "old.pt")
    for _ in range(2):
        shutil.copy("old.pt", "run/checkpoint.pt")
        with open("run/metrics.csv", "a") as file:
            file.write("51")  # a line cut short
        dqn.train(dqn.Args(resume="run", total_timesteps=512))
    steps = list(range(64, 513, 64))
    assert [step for step, _ in metric("eval/episodic_return")] == steps
    assert [
        e.step for e in EventAccumulator("run").Reload().Scalars("eval/episodic_return")
    ] == steps


def test_a_resume_keeps_the_users_own_tensorboard_file():
    train(dqn, total_timesteps=64)
    with SummaryWriter("run") as writer:
        writer.add_scalar("mine", 7, 32)
    before = {path: path.read_bytes() for path in Path("run").glob("events.*")}
    dqn.train(dqn.Args(resume="run", total_timesteps=128))
    assert len(before) == 2 and all(path.read_bytes() == data for path, data in before.items())
    board = EventAccumulator("run").Reload()
    assert [(event.step, event.value) for event in board.Scalars("mine")] == [(32, 7)]
    assert [event.step for event in board.Scalars("eval/episodic_return")] == [64, 128]
