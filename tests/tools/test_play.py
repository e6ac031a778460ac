from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

from algos import dqn, fqf
from common.envs import Envs
from common.errors import RunError, UserError
from common.spaces import prepare_obs
from tools import fork, play, record
from tools.display import panel
from tools.scripts import import_script

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from helpers import RELEASE, checkpoint, scripts, train, train_briefly
from hosts import small_disk
from PIL import Image


@scripts("dqn", "ppo", "vqn", "sac")
def test_play_and_a_plain_gymnasium_loop_repeat_the_final_evaluation(script):
    result = train(script, total_timesteps=64, eval_episodes=3)
    own_copy = None if script.__name__.startswith("algos.") else script.__file__
    assert play.play(play.Options(Path("run"), script=own_copy)) == result["eval_returns"]
    agent, env = script.load("run"), gym.make(checkpoint()["args"]["env_id"])
    for seed, expected in zip(result["eval_seeds"], result["eval_returns"], strict=True):
        (obs, _), score, ends = env.reset(seed=seed), 0, ()
        while not any(ends):
            action = agent.act(prepare_obs(obs, env.observation_space))[0].numpy()
            obs, reward, *ends, _ = env.step(action)
            score += reward
        assert score == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("algo", ["dqn", "c51", "fqf", "ddpg"])
def test_a_gif_has_the_game_and_for_value_agents_a_panel(algo, capsys):
    run = RELEASE / f"{algo}-vectors"
    play.main([str(run), "--best", "--video=a b/-c:d.gif", "--seconds=0.2", "--seed=5"])
    picture = Image.open("a b/-c:d.gif")
    assert picture.size == (420 if algo == "ddpg" else 420 + panel.WIDTH, 420)
    assert picture.n_frames > 1 and "seed 5" in capsys.readouterr().out
    assert len(list(Path("a b").iterdir())) == 1


def test_an_atari_mp4_has_a_frame_for_each_step(capsys):
    kwargs = {"max_num_frames_per_episode": 200, "noop_max": 0}
    train(fqf, env_id="Pong", env_kwargs=kwargs, num_envs=1, total_timesteps=40, eval_episodes=1)
    play.main(["run", "--video=pong.mp4", "--seconds=2"])
    assert imageio_ffmpeg.count_frames_and_secs("pong.mp4")[0] == 30
    assert "Atari protocol: game=pong" in capsys.readouterr().out


def test_the_colour_twin_stays_in_step_with_sticky_actions():
    with closing(Envs("ALE/Breakout-v5", render=True)) as envs:
        envs.reset(seed=0)
        for _ in range(150):
            step = envs.step(torch.randint(4, (1,)))
            assert (envs.backend._twin._lives == step.info["lives"]).all()
            small = (
                Image.fromarray(envs.backend.render())
                .convert("L")
                .resize((84, 84), Image.Resampling.BOX)
            )
            assert np.abs(np.array(small, int) - step.obs[0, -1].numpy()).max() < 60


def test_a_peak_is_drawn_where_its_return_is():
    class Agent:
        def distribution(self, obs):
            return torch.tensor([[[0.0, 10]]]), torch.tensor([[[0.2, 0.8]]])

        def q_values(self, obs):
            return torch.tensor([[8.0]])

    drawing = panel.Panel(Agent(), ["only"])
    picture = np.array(drawing.draw(np.zeros((420, 420, 3), np.uint8), None, 0, ""))[:, 420:]
    heights = (picture == panel.CHOSEN).all(2).sum(0)
    low, middle, high = heights[drawing.place(np.array([0, 5, 10])).round().astype(int)]
    assert high / low == pytest.approx(4, rel=0.1) and middle <= 1


def test_a_window_shows_the_game(monkeypatch):
    import pygame

    shown = []
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(
        pygame.display, "flip", lambda: shown.append(pygame.display.get_window_size())
    )
    play.main([str(RELEASE / "dqn-vectors"), "--seconds=0.2"])
    assert shown == [(420 + panel.WIDTH, 420)] * 3


@pytest.mark.parametrize("tool, flag", [(play, "--no-window"), (record, "--out=demos")])
def test_the_checkpoint_is_read_once(tool, flag, monkeypatch):
    monkeypatch.setattr(torch, "load", load := Mock(wraps=torch.load))
    tool.main([str(RELEASE / "dqn-vectors"), "--episodes=1", flag])
    assert load.call_count == 1


def test_a_forks_run_is_played_only_by_the_file_that_the_user_names():
    fork.main(["dqn", "a folder/mine.py"])
    scores = train_briefly(import_script("a folder/mine.py"))["eval_returns"]
    with pytest.raises(UserError, match="made by mine.py: give that file with --script"):
        play.main(["run"])
    assert play.play(play.Options(Path("run"), script="a folder/mine.py")) == scores


def test_a_video_without_room_is_an_error_and_leaves_no_file():
    with small_disk("disk", 4) as disk:
        with pytest.raises(RunError, match="can't write disk/a.mp4"):
            play.main([str(RELEASE / "dqn-vectors"), "--video=disk/a.mp4", "--seconds=0.5"])
        assert not list(disk.iterdir())


def test_play_takes_other_env_kwargs(capsys):
    train_briefly(dqn)
    play.main(["run", "--env-kwargs", '{"length": 9}'])
    assert "mean 9.00" in capsys.readouterr().out


def test_envs_that_cannot_be_shown_or_played_are_refused():
    train_briefly(dqn, env_id="toy_envs:Counter-v0")
    for flag, cause in [("--video=a.gif", "render"), ("--env-id=CartPole-v1", "spaces differ")]:
        with pytest.raises(UserError, match=cause):
            play.main(["run", flag])
    assert [path.name for path in Path().iterdir()] == ["run"]
