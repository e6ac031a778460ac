"""--env-workers changes nothing but where the envs step."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import closing
from pathlib import Path

from algos import dqn
from common.envs import Envs
from common.errors import RunError

import own_envs
import pytest
import torch
from helpers import (
    ROOT,
    brief,
    checkpoint,
    finish,
    metric,
    needs_box,
    python,
    same_weights,
    scripts,
    start,
    train,
    wait_for,
    words,
)
from run_helpers import living_env_processes, play_again, weights


@scripts("dqn", "ppo")
def test_workers_give_the_same_run_as_none(script):
    env = {"env_id": "own_envs:Masked", "action_mask": True} if script.Args.algo == "ppo" else {}
    env |= {"time_feature": True, "eval_every": 128, "eval_episodes": 3}
    results = [train(script, name, env_workers=n, **env) for name, n in (("none", 0), ("run", 3))]
    assert same_weights(*(weights(name) for name in ("none", "run")))
    assert metric("charts/episodic_return", "none") == metric("charts/episodic_return")
    assert results[0]["eval_returns"] == results[1]["eval_returns"] == play_again(script)
    assert not multiprocessing.active_children()


def test_workers_step_at_the_same_time_and_beside_the_caller():
    class Meeting(own_envs.Match):
        def step(self, action):  # which can't end until every worker, and the caller, has got here
            Path(f"here-{os.getpid()}").touch()
            deadline = time.monotonic() + 60
            while len(list(Path().glob("here-*"))) < 4 and time.monotonic() < deadline:
                time.sleep(0.01)
            return self.observe(), len(list(Path().glob("here-*"))), False, False, {}

    with closing(Envs(Meeting, num_envs=3, workers=3)) as envs:
        envs.reset(seed=0), envs.send(torch.zeros(3, dtype=torch.long)), Path("here-too").touch()
        assert envs.recv().reward.tolist() == [4, 4, 4]


@pytest.mark.slow
def test_workers_work_under_spawn():
    Path("program.py").write_text(f"""
import multiprocessing, sys
sys.path.insert(0, {str(ROOT)!r})
from plainrl.algos import dqn
from own_envs import Match
if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    flags = {brief(dqn) | {"num_envs": 1, "env_workers": 1, "eval_every": 100}}
    dqn.train(dqn.Args(env_id=lambda: Match(), run_dir="run", **flags))
""")
    python("program.py")
    train(dqn, "none", env_id=own_envs.Match, num_envs=1, eval_every=0)
    assert same_weights(*(checkpoint(name)["parts"]["agent"] for name in ("none", "run")))


@pytest.mark.parametrize(
    "how, error, cause",
    [
        ("raise", RuntimeError, r"(?s)odd_envs.py.*the solver diverged"),
        ("SIGKILL", RunError, "died.*-9"),
    ],
)
def test_a_worker_that_fails_saves_the_run_and_says_how(how, error, cause):
    with pytest.raises(error, match=cause):
        train(dqn, env_id="odd_envs:Breaks", env_kwargs={"at": 20, "how": how}, env_workers=2)
    assert checkpoint()["step"] == 76 and not multiprocessing.active_children()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_worker_outlives_a_run_that_is_killed_though_its_env_is_stuck():
    flags = ["--env-id=odd_envs:Slow", '--env-kwargs={"seconds": 1000}', "--env-workers=2"]
    process = start(sys.executable, ROOT / "algos/dqn.py", *flags, *words(brief(dqn)))
    wait_for(lambda: list(Path().glob("pid-*")), process)
    process.send_signal(signal.SIGKILL)
    finish(process, -9)  # which waits for all that share its output
    assert not living_env_processes()


@pytest.mark.slow
@scripts("dqn")
@pytest.mark.parametrize("envs, workers", [(1, 0), (4, 2)])
def test_each_evaluation_is_recorded(script, envs, workers):
    import imageio_ffmpeg

    flags = {"num_envs": envs, "env_workers": workers, "eval_every": 128, "capture_video": True}
    train(script, env_id="own_envs:Match", env_kwargs={"box": needs_box(script)}, **flags)
    videos = sorted(Path("run/videos").iterdir())
    assert [path.name for path in videos] == ["step-128.mp4", "step-256.mp4"]
    assert imageio_ffmpeg.count_frames_and_secs(videos[0])[0] == 1
