"""her.py against known answers, and the goal interface as envs really write it."""

from algos import her
from common.envs import Envs
from common.errors import UserError

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from helpers import BOX_VECTORS, brief, close, make_agent, make_args, metric, scripts, train


class Line(toy_envs.Reach):
    """Achieves 0, 0.1, 0.2 and 0.3 whatever is done, and never its goal of 0.9."""

    def __init__(self, **kwargs):
        super().__init__(size=1, **kwargs)

    def is_near(self, achieved, desired):
        return np.linalg.norm(achieved - desired, axis=-1) < 0.05

    def reset(self, *, seed=None, options=None):
        self.place, self.goal, self.steps = np.zeros(1), np.array([0.9]), 9
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        return super().step(np.array([0.4]))


def filled(script, steps, env=Line, state=None, **flags):
    envs = Envs(env, num_envs=2)
    replay = script.Episodes(envs, make_args(script, envs.spec, batch_size=4000, **flags))
    if state:
        replay.load_state_dict(state)
    obs, actions = envs.reset(seed=0), torch.zeros(2, 1)
    for _ in range(steps):
        replay.add(obs, actions, step := envs.step(actions))
        obs = step.obs
    return replay


def outcomes(batch):
    """Each (place before, goal, reward, terminal) that was drawn."""
    assert torch.equal(batch.obs[:, 0], batch.next_obs[:, 0]), "s and s' have different goals"
    rows = torch.stack([batch.obs[:, 1], batch.obs[:, 0], batch.rewards, batch.terminal], 1)
    return {tuple(round(x, 2) for x in row) for row in rows.tolist()}


@scripts("her")
@pytest.mark.parametrize("steps, size", [(3, 100), (7, 100), (19, 8)])  # the last has wrapped
def test_a_step_takes_a_goal_achieved_later_in_its_own_episode(script, steps, size):
    batch = filled(script, steps, buffer_size=size).sample()
    second = {row[1:3] for row in outcomes(batch) if row[0] == 0.1}
    assert second == {(0.2, 0), (0.3, -1), (0.9, -1)}, "Likely mistake: off by one"
    close((batch.obs[:, 0] < 0.8).float().mean(), 0.8, "the share is wrong", 0.03)


@scripts("her")
def test_without_relabelling_every_goal_is_the_envs(script):
    assert {row[1:3] for row in outcomes(filled(script, 6, relabel_share=0.0).sample())} == {
        (0.9, -1)
    }


@scripts("her")
def test_a_new_goal_that_is_reached_is_terminal_if_the_env_says_so(script):
    rows = outcomes(filled(script, 3, lambda: Line(ends=True, miss=0.0, prize=5.0)).sample())
    assert {row[2:] for row in rows} == {(0, False), (5, True)}


@scripts("her")
def test_an_episode_that_a_resume_cut_gets_no_goal_from_the_next(script):
    replay = filled(script, 1, state=filled(script, 2).state_dict(), relabel_share=1.0)
    assert {row[:2] for row in outcomes(replay.sample())} == {(0, 0.1), (0, 0.2), (0.1, 0.2)}


@scripts("her")
@pytest.mark.parametrize(
    "low, high, reward, next_value, terminal, expected",
    [
        (-1, 0, -1, -3, False, -3.7),
        (-1, 0, -1, -3, True, -1),
        (-1, 0, 0, 2, False, 0),
        (-1, 0, -1, -30, False, -10),
        (0, 1, 1, 3, False, 3.7),  # which a clip to [-10, 0] would erase
        (0, 500, 500, 30, False, 10),
        (0, 0, 0, 3, False, 0),
    ],
)
def test_targets_stay_within_the_possible_returns(
    script, low, high, reward, next_value, terminal, expected
):
    (agent, args), (target, _) = (make_agent(script, BOX_VECTORS, gamma=0.9) for _ in range(2))
    agent.value = lambda obs, actions: torch.full((1,), 20.0)
    target.value = lambda obs, actions: torch.full((1,), float(next_value))
    obs, parts = torch.zeros(1, 6), ([reward * 1.0], [terminal])
    rewards, ends = map(torch.tensor, parts)
    batch = script.Batch(
        obs, torch.zeros(1, 2), rewards, ends, obs, torch.tensor([low, high * 1.0])
    )
    close(20 - script.critic_loss(agent, target, batch, args)[0].sqrt(), expected, "the clip", 1e-4)


@pytest.mark.slow
@scripts("her")
@pytest.mark.parametrize(
    "kwargs, share, learns",
    [({}, 0.8, True), ({"miss": 0.0, "prize": 0.001}, 0.8, True), ({}, 0.0, False)],
)
def test_relabelling_solves_a_sparse_task_at_any_reward_scale(script, kwargs, share, learns):
    flags = {"total_timesteps": 8000, "hidden_size": 64, "batch_size": 128, "buffer_size": 8000}
    flags |= {"num_envs": 8, "eval_episodes": 32, "gamma": 0.8, "action_penalty": 0.1}
    train(script, env_kwargs={"size": 4} | kwargs, relabel_share=share, **flags)
    [(_, success)] = metric("eval/is_success")
    assert success > 0.8 if learns else success < 0.2


@scripts("her")
def test_relabelled_goals_are_not_outliers_though_the_envs_goal_never_varies(script):
    script.train(script.Args(**brief(script) | {"env_id": Line}, run_dir="run", device="cpu"))
    scaled = script.load("run").obs_moments.standardise(torch.tensor([[0.2, 0.2], [0.9, 0.9]]))
    assert scaled[:, 0].abs().max() < 3  # the desired goal's column


def test_workers_relabel_as_one_process_does():
    results = [train(her, f"run{n}", env_workers=n, total_timesteps=64) for n in (0, 2)]
    assert metric("losses/loss", "run0") == metric("losses/loss", "run2") and all(results)


def test_an_env_without_goals_is_refused():
    with pytest.raises(UserError, match="needs a goal env.*ddpg"):
        her.train(her.Args(env_id="Pendulum-v1"))


def test_a_reward_that_needs_the_info_is_named():
    class Needy(Line):
        def compute_reward(self, achieved, desired, info):
            return info["cost"]

    envs = Envs(Needy)
    envs.reset(seed=0)
    with pytest.raises(UserError, match=r"reads info\['cost'\]"):
        envs.judge(np.zeros((3, 1)), np.zeros((3, 1)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "env_id, pays", [("FetchPush-v4", [0, -1]), ("PointMaze_UMaze-v3", [1, 0])]
)
def test_the_robotics_envs_are_found_and_judged(env_id, pays):
    pytest.importorskip("gymnasium_robotics")
    envs = Envs(env_id)
    obs, (raw, _) = envs.reset_each([3])[0].numpy(), gym.make(env_id).reset(seed=3)
    achieved, desired = (obs[place] for place in envs.backend.facts.goals)
    close([*achieved, *desired], [*raw["achieved_goal"], *raw["desired_goal"]], "wrong places")
    rewards, ends = envs.judge(np.stack([desired, desired + 1]), np.stack([desired, desired]))
    assert rewards.tolist() == pays and not ends.any()
