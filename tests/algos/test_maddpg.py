"""maddpg.py against known answers, and PettingZoo's envs as teams."""

from pathlib import Path

from algos import maddpg
from common.envs import Envs
from common.errors import UserError
from common.replay import Batch, Replay, Steps
from common.spaces import Spec
from tools import play

import pytest
import torch
from helpers import (
    close,
    make_agent,
    metric,
    onnx_actions,
    random_batch,
    scripts,
    train,
    train_briefly,
)
from PIL import Image
from torch import nn, tensor

pytest.importorskip("pettingzoo")
BOUNDS = {"action_shape": (2,), "action_low": (-1, -1), "action_high": (1, 1)}
TEAM = Spec(
    obs_shape=(5,), num_actions=2, discrete=False, extras={"team": ((2, 1), (3, 1))}, **BOUNDS
)
LISTENER = "mpe2.simple_speaker_listener_v4:parallel_env"


class Formula(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.forward = formula


def known_team(script):
    """Q₁ = a₁ + 2 a₂ + 3 a₁ a₂ and Q₂ = 0, with the stored actions (0.9, 0.2)."""
    agent, _ = make_agent(script, TEAM)
    first, second = Formula(lambda s, a, b: a + 2 * b + 3 * a * b), Formula(lambda s, a, b: 0 * a)
    agent.critic, obs, one = nn.ModuleList([first, second]), torch.zeros(1, 5), torch.ones(1)
    rewards, discounts = torch.tensor([[1.0, 0]]), torch.full((1, 2), 0.95)
    return agent, Batch(obs, torch.tensor([[0.9, 0.2]]), rewards, discounts, obs, one, one)


@scripts("maddpg")
def test_a_critic_bootstraps_from_every_agents_target_actor(script):
    (agent, batch), (target, _) = known_team(script), known_team(script)
    target.policy = lambda obs: torch.tensor([[0.5, 1]])
    error = script.critic_loss(agent, target, batch)[0].sqrt()
    close(error + 1.84, 4.8, "a stored action stands in for a target actor's")


@scripts("maddpg")
def test_an_actor_climbs_its_own_critic_with_the_others_actions_from_the_replay(script):
    (agent, batch), outputs = known_team(script), torch.zeros(1, 2, requires_grad=True)
    agent.outputs = lambda obs: outputs
    script.actor_loss(agent, batch).backward()
    close(outputs.grad, [[-1.6, 0]], "the others' actions come from their actors")


@scripts("maddpg")
@pytest.mark.parametrize("independent", [False, True])
def test_an_actor_sees_only_its_own_and_a_critic_all_unless_independent(script, independent):
    agent, _ = make_agent(script, TEAM, independent=independent)
    inputs = torch.randn(1, 5), torch.randn(1, 2)
    [[of_obs]] = torch.autograd.functional.jacobian(agent.act, inputs[0]).transpose(1, 2)
    assert (of_obs != 0).tolist() == [[1, 1, 0, 0, 0], [0, 0, 1, 1, 1]]
    slopes = torch.autograd.functional.jacobian(lambda s, a: agent.values(s, a, a)[0, 0], inputs)
    reached = [1, 1, 0, 0, 0, 1, 0] if independent else [1] * 7
    assert (torch.cat(slopes, 1)[0] != 0).tolist() == reached


@scripts("maddpg")
@pytest.mark.parametrize(
    "first_alive, runs_on, returns, discounts",
    [
        ([1, 1, 1], [1, 1, 1], [3, 30], [0.125, 0.125]),
        ([1, 0, 1], [1, 1, 1], [2, 30], [0, 0.125]),  # it dies, and is back for the third step
        ([1, 1, 0], [1, 1, 1], [3, 30], [0, 0.125]),
        ([1, 1, 0], [1, 0, 1], [2, 20], [0.25, 0.25]),  # a time limit after two steps
        ([0, 1, 1], [0, 1, 1], [1, 10], [0, 0.5]),  # both at once
    ],
)
def test_an_agents_return_stops_at_its_death_and_everyones_at_a_time_limit(
    script, first_alive, runs_on, returns, discounts
):
    rewards, alive = tensor([[1.0, 2, 4], [10, 20, 40]]).T, tensor([first_alive, [1.0] * 3]).T
    extras = {"team_outcomes": torch.stack([rewards, alive], 1)[:, None]}
    steps = Steps(None, None, None, None, tensor(runs_on)[:, None], extras)
    batch = script.own_returns(random_batch(TEAM, 1), steps, 0.5, tensor(0.0))
    close(batch.rewards, [returns], "a return runs on past an end")
    close(batch.discounts, [discounts], "the discount ignores a short window, or a death")


@scripts("maddpg")
def test_the_paper_preset_clips_gradients_at_a_half(script):
    agent, args = make_agent(script, TEAM, preset="paper")
    before = nn.utils.parameters_to_vector(agent.critic.parameters())
    loss = 1e4 * script.critic_loss(agent, agent, random_batch(TEAM))[0]
    script.descend(loss, agent.critic, torch.optim.SGD(agent.critic.parameters(), 1.0), args)
    after = nn.utils.parameters_to_vector(agent.critic.parameters())
    close((after - before).norm(), 0.5, "the gradient is not clipped", 1e-3)


@scripts("maddpg")
def test_each_agent_has_its_own_n_step_return_and_its_own_end(script):
    envs = Envs("team_envs:Uneven")
    assert envs.spec.extras["team"] == ((1, 1), (3, 2)) and envs.spec.action_low == (0, -3, -3)
    extras = {"team_outcomes": (2, 2)}
    replay = Replay(envs.spec, capacity=50, num_envs=1, gamma=0.5, n_step=2, extras=extras)
    obs, actions, steps = envs.reset(seed=0), torch.zeros(1, 3), []
    for _ in range(8):
        steps.append(envs.step(actions))
        replay.add(obs, actions, steps[-1], team_outcomes=script.team_outcomes(steps[-1]))
        obs = steps[-1].obs
    assert steps[3].done and not steps[3].terminal and steps[3].episode_return == (2 + 40) / 2
    batch = replay.sample(200)
    batch = script.own_returns(batch, replay.steps_from(batch.indices), 0.5, tensor(0.0))
    rows = torch.cat([batch.obs[:, 1:2], batch.rewards, batch.discounts], 1).unique(dim=0)
    expected = [[0, 1.5, 15, 0, 0.25], [1, 1, 15, 0, 0.25], [2, 0, 15, 0, 0.25], [3, 0, 10, 0, 0.5]]
    close(rows, expected, "the agents' rewards or ends are mixed")


@scripts("maddpg")
@pytest.mark.parametrize("constant", [0, 1000])
def test_each_agent_follows_its_own_reward(script, constant):
    flags = {"total_timesteps": 4000, "num_envs": 16, "train_frequency": 16, "batch_size": 64}
    flags["env_kwargs"] = {"constant": constant}
    train(script, env_id="team_envs:Rivals", hidden_size=32, actor_learning_rate=3e-3, **flags)
    actions = script.load("run").act(torch.tensor([[0.5, 0.5], [-0.5, 0.5]]))
    close(actions, [[0.5, -0.5], [-0.5, -0.5]], "the team's mean reward is learned", 0.2)


@pytest.mark.slow
def test_a_team_with_workers_and_time_resumes_plays_films_and_exports():
    pytest.importorskip("mpe2")
    flags = {"env_kwargs": {"continuous_actions": True}, "time_feature": True, "env_workers": 2}
    train(maddpg, env_id=LISTENER, per=True, **flags)
    result = maddpg.train(maddpg.Args(resume="run", total_timesteps=320, env_workers=0))
    assert play.play(play.Options(Path("run"))) == result["eval_returns"]
    play.main(["run", "--video=team.gif", "--seconds=0.3"])
    assert Image.open("team.gif").n_frames > 1
    obs = torch.randn(3, 15)
    close(onnx_actions("run", obs), maddpg.load("run").act(obs), "the export differs", 1e-4)


def test_a_team_of_one_has_its_image_flattened_and_is_told(capsys):
    kwargs = {"actions": "box", "kind": "image", "shape": [3, 12, 10]}
    train_briefly(maddpg, env_id="toy_envs:Random-v0", env_kwargs=kwargs)
    assert "is flattened" in capsys.readouterr().err
    maddpg.train(maddpg.Args(resume="run", total_timesteps=96))
    assert maddpg.load("run").spec.obs_shape == (360,)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ({"env_id": "team_envs:Mixed"}, "b has Box actions and others don't"),
        ({"env_id": LISTENER.replace("parallel_", "")}, "give its parallel_env"),
        ({"env_id": "team_envs:Uneven", "wrappers": ["ClipReward(0, 1)"]}, "in its factory"),
    ],
)
def test_what_a_team_cannot_be_is_refused(flags, cause):
    with pytest.raises(UserError, match=cause):
        train(maddpg, **flags)
    assert not Path("run").exists()


def test_an_agent_that_is_back_is_not_terminal_and_keeps_the_episode_going():
    envs = Envs("team_envs:Comeback")
    envs.reset(seed=0)
    steps = [envs.step(torch.zeros(1, 2)) for _ in range(12)]
    assert [step.done.item() for step in steps] == [False] * 11 + [True]
    terminals = torch.tensor([step.info[0]["terminals"].tolist() for step in steps])
    assert terminals.nonzero().tolist() == [[1, 0], [2, 0], [4, 1], [5, 1]]
    assert steps[-1].episode_return == 10 and not steps[-1].terminal


def test_each_agents_score_and_last_info_are_logged():
    train(maddpg, env_id="team_envs:Unfair", log_info=["age"])
    expected = {"episodic_return": 0, "episodic_return/a": 24, "episodic_return/b": -24}
    expected |= {"is_success": 0.5, "is_success/a": 1, "is_success/b": 0}
    expected |= {"age": 7.5, "age/a": 12, "age/b": 3}
    for group in ("charts", "eval"):
        for name, value in expected.items():
            assert {x for _, x in metric(f"{group}/{name}")} == {value}, name


@scripts("maddpg")
def test_each_part_is_sampled_one_hot_from_its_own_softmax_and_passes_a_gradient(script):
    logits = torch.tensor([[1.0, 3, 2, 2, 4]]).log().requires_grad_()
    samples = script.gumbel_softmax(logits.expand(8000, 5), [2, 3])
    close(samples, samples.round(), "the replay would get a soft action")
    close(samples.mean(0), [0.25, 0.75, 0.25, 0.25, 0.5], "one softmax covers both parts", 0.02)
    [slopes] = torch.autograd.grad(samples[:, 0].mean(), logits)
    assert slopes[0].sign().tolist() == [1, -1, 0, 0, 0]
    assert script.likeliest(logits, [2, 3]).tolist() == [[0, 1, 0, 0, 1]]


@scripts("maddpg")
def test_a_team_learns_discrete_and_multi_discrete_actions(script):
    flags = {"total_timesteps": 2400, "num_envs": 16, "batch_size": 64, "train_frequency": 16}
    train(script, env_id="team_envs:Keys", actor_learning_rate=1e-2, learning_rate=1e-2, **flags)
    cues = torch.tensor([[0.5, -0.5], [-0.5, 0.5]])
    assert script.load("run").act(cues).tolist() == [[6, 0, 2], [5, 1, 0]]


@scripts("maddpg")
def test_a_lone_agent_takes_discrete_actions_and_no_noise(script):
    train(script, env_id="toy_envs:Counter-v0", env_kwargs={"start": -1})  # the env asserts it
    assert script.load("run").act(torch.zeros(5, 1)).shape == (5,)
    with pytest.raises(UserError, match="--end-noise has no effect on discrete actions"):
        train(script, "other", env_id="CartPole-v1", end_noise=0.3)
