"""a2c, ppo and ddpg, and what their children keep of them, against hand arithmetic."""

import copy
import dataclasses
import math

from common.replay import Batch
from common.run import Run

import numpy as np
import pytest
import torch
from helpers import (
    BOX_VECTORS,
    CONTINUOUS,
    LESSONS,
    PIXELS,
    POLICY,
    VALUE,
    VECTORS,
    checkpoint,
    close,
    make_agent,
    make_args,
    needs_box,
    random_batch,
    random_obs,
    scripts,
    train,
)
from torch import nn, tensor
from torch.distributions import Categorical


@scripts(*POLICY)
@pytest.mark.parametrize(
    "terminal, done, after, expected",
    [(0, 0, 3, [1.52, 1.3, 2]), (1, 1, 3, [0.6, -1, 2]), (0, 1, 10, [2.6, 4, 2])]
    + [(1, 0, 3, [0.6, -1, 2])],  # a lost life
)
def test_gae_at_each_kind_of_end(script, terminal, done, after, expected):
    numbers = tensor([[1.0, 1, 1], [1, 2, 3], [2, after, 8]])[:, :, None]
    ends = tensor([[0, terminal, 0], [0, done, 0]]).bool()[:, :, None]
    advantages = script.gae(*numbers, *ends, make_args(script, gamma=0.5, gae_lambda=0.8))
    close(advantages[:, 0], expected, "a time limit and a terminal step are confused")


def play(script, rig=lambda agent: None, env_kwargs=None, **flags):
    """One rollout in a counter env. Returns it, the agent, the flags and the env."""
    flags = {"num_steps": 8, "norm_obs": False, "norm_reward": False, "device": "cpu"} | flags
    args = script.Args(
        env_id="toy_envs:Counter-v0", env_kwargs=env_kwargs or {}, num_envs=2, **flags
    )
    with Run(args, script.PRESETS, actions="any") as run:
        agent = script.Agent(run.envs.spec, run.args)
        rig(agent)
        rollout, _ = script.collect(run, agent, run.start(agent=agent), np.zeros(2, np.float32))
        return rollout, agent, run.args, run.envs.backend.envs[0].unwrapped


@scripts(*POLICY)
@pytest.mark.parametrize("terminal, last_return", [(False, 2), (True, 1)])
def test_a_rollout_bootstraps_from_the_final_observation(script, terminal, last_return):
    def value_is_the_count(agent):
        agent.values = lambda obs, features=None: obs[:, 0]

    kwargs = {"terminal": terminal}
    rollout, *_ = play(script, value_is_the_count, kwargs, gamma=0.5, gae_lambda=0.0)
    close(rollout.obs[::2, 0], [0, 1] * 4, "a reset step is learned from")
    close(
        rollout.returns[::2], [1.5, last_return] * 4, "the reset observation is bootstrapped from"
    )


@scripts(*POLICY)
def test_rewards_are_divided_by_the_spread_of_the_discounted_return(script):
    rollout, *_ = play(script, env_kwargs={"terminal": True}, gamma=0.5, norm_reward=True)
    # The discounted sums are 1 and 1.5, whose deviation is 0.25.
    close(rollout.returns[2::4], [4] * 4, "rewards are centred, or sums outlive episodes", 1e-3)


@scripts(*POLICY)
def test_the_env_gets_the_clipped_action_and_the_learner_the_drawn_one(script):
    def far_out(agent):
        nn.init.constant_(agent.actor.bias, 2), nn.init.constant_(agent.log_std, -3)

    rollout, agent, args, env = play(script, far_out, {"box": True})
    close(np.array(env.actions), [[10, 3]] * 8, "actions are not clipped to the bounds")
    assert rollout.actions.min() > 1.5, "Likely mistake: the clipped action is stored"
    if args.algo == "ppo":
        metrics = script.compute_loss(agent, rollout, tensor(0.2), args)[1]
        close(metrics["losses/approx_kl"], 0, "the first ratio is not 1")


@scripts(*POLICY)
def test_actions_are_drawn_with_their_probabilities(script):
    agent, _ = make_agent(script, VECTORS)
    agent.actor = nn.Identity()
    logits = tensor([[7.0, 2, 1]]).log().expand(20_000, 3)
    close(agent.draw(logits).bincount() / 20_000, [0.7, 0.2, 0.1], "the noise's sign", 0.01)


@scripts(*POLICY)
def test_box_actions_are_drawn_from_the_policy_that_scores_them(script):
    agent, _ = make_agent(script, BOX_VECTORS)
    agent.actor = nn.Identity()
    nn.init.constant_(agent.log_std, math.log(0.5))
    means = torch.full((20_000, 2), 3.0)
    for actions in (agent.draw(means), agent.policy(means).sample()):
        close(actions.mean(0), [3, 3], "the mean is lost", 0.02)
        close(actions.std(0), [0.5, 0.5], "log σ or σ² for σ", 0.02)


@scripts(*POLICY)
@pytest.mark.parametrize("spec", [VECTORS, PIXELS])
def test_the_actors_features_do_not_change_the_values(script, spec):
    agent, obs = make_agent(script, spec)[0], random_obs(spec)
    given = agent.values(obs, agent.features(obs))
    close(given, agent.values(obs), "the critic reads the actor's features for its own")


@scripts("a2c", "acktr")
def test_the_policy_gradient_follows_the_advantage(script):
    close(script.policy_loss(tensor([-1.0, -2]), tensor([3.0, -1])), 0.5, "the sign, or a sum")


@scripts("ppo")
def test_clipping_stops_only_the_gains(script):
    ratios = tensor([1.5, 0.5, 1.5, 0.5], requires_grad=True)
    loss = script.policy_loss(ratios, tensor([1.0, 1, -1, -1]), tensor(0.2))
    close(loss, -(1.2 + 0.5 - 1.5 - 0.8) / 4, "max for min, or no clip")
    close(torch.autograd.grad(loss, ratios)[0], [0, -0.25, 0.25, 0], "both sides are clipped")


@scripts(*POLICY)
def test_the_loss_adds_the_critics_error_and_subtracts_entropy(script):
    rollout, agent, args, _ = play(script, vf_coef=0.25, ent_coef=0.1)
    assert not rollout.returns.requires_grad, "Likely mistake: the critic's target has a gradient"
    agent.policy, agent.values = (
        lambda *_: Categorical(torch.ones(16, 3)),
        lambda *_: torch.ones(16),
    )
    batch = rollout._replace(advantages=torch.zeros(16), returns=tensor([3.0, 1] * 8))
    clip = [tensor(0.2)] * (args.algo == "ppo")
    loss, _ = script.compute_loss(agent, batch, *clip, args)
    close(loss, 0.25 * 2 - 0.1 * math.log(3), "a sign, or [batch] against [batch, 1]")


@scripts("ppo")
def test_kl_and_clip_fraction(script):
    rollout, agent, args, _ = play(script)
    batch = rollout._replace(log_probs=rollout.log_probs - tensor([math.log(2), 0] * 8))
    metrics = script.compute_loss(agent, batch, tensor(0.2), args)[1]
    close(metrics["losses/approx_kl"], (1 - math.log(2)) / 2, "not the mean of r - 1 - log r")
    close(metrics["losses/clipfrac"], 0.5, "not the share of ratios outside 1 ± ε")
    batch = rollout._replace(returns=tensor([0.0, 4]), advantages=tensor([1.0, 3]))
    close(script.explained_variance(batch), 0.75, "not 1 - var(error) / var(return)")


@scripts("ppo")
def test_the_clip_range_anneals(script, monkeypatch):
    clips = []
    monkeypatch.setattr(script, "update", lambda *a: clips.append(round(float(a[3]), 3)) or {})
    train(script, total_timesteps=128, anneal_clip=True, clip_coef=0.2)
    assert list(dict.fromkeys(clips)) == [0.2, 0.15, 0.1, 0.05]


@scripts(*POLICY, *LESSONS, "pqn", "acer")
def test_moments_equal_those_of_all_the_data(script):
    moments, data = script.Moments((3,)), torch.randn(40, 3) * 5 + torch.arange(40)[:, None]
    for batch in data.split(8):
        moments.update(batch)
    close(moments.mean[0], data.mean(0), "the running mean", 1e-4)
    close(moments.variance[0], data.var(0, correction=0), "the means' spread is left out", 1e-3)


@scripts(*POLICY)
def test_statistics_are_saved_and_frozen(script):
    train(script, env_id="toy_envs:Counter-v0")  # half of the observations are 0, and half 1
    agent = script.load("run")
    agent.act(tensor([[50.0]]))
    close(agent.inputs(tensor([[1.5]])), [[2]], "statistics are not saved, or move in acting")


@scripts(*VALUE, *CONTINUOUS)
def test_the_warm_ups_statistics_are_saved_and_shared_with_the_target(script):
    kwargs = {"box": needs_box(script)}
    train(script, env_id="toy_envs:Counter-v0", env_kwargs=kwargs)  # observations are 0 or 1
    agent, parts = script.load("run"), checkpoint()["parts"]
    torso = getattr(agent, "actor", agent).torso
    torso.layers = nn.Identity()
    close(torso(tensor([[1.5]])), [[0.26**-0.5]], "statistics are not saved, or not applied")
    for name in (name for name in parts["target"] if name.endswith(("mean", "variance"))):
        close(parts["target"][name], parts["agent"][name], "the target sees other inputs")


@scripts(*CONTINUOUS, *POLICY)
def test_an_output_of_zero_is_the_middle_of_the_bounds(script):
    agent, _ = make_agent(script, BOX_VECTORS)
    actions = agent.to_env(tensor([[0.0, 0], [-1, 1], [1, -1]]))
    close(actions, [[5, 1], [0, 3], [10, -1]], "the bounds are taken to be symmetric")


@scripts(*POLICY)
def test_unbounded_actions_pass_through(script):
    spec = dataclasses.replace(BOX_VECTORS, action_low=(-math.inf, 0), action_high=(math.inf,) * 2)
    close(make_agent(script, spec)[0].to_env(tensor([[-7.0, -7]])), [[-7, 0]], "∞ is stretched")


@scripts("ddpg", "td3")
def test_noise_scales_with_each_range_and_decays(script):
    flags = {
        "exploration_noise": 0.2,
        "end_noise": 0.0,
        "exploration_steps": 100,
        "noise": "gaussian",
    }
    agent, args = make_agent(script, BOX_VECTORS, learning_starts=1, **flags)
    agent.policy = lambda obs: torch.zeros(len(obs), 2)
    noise = script.next_noise(torch.full((8000, 2), 9.0), args)
    actions = agent.to_env(script.explore(agent, torch.zeros(8000, 6), noise, 50, args))
    close(actions.mean(0), [5, 1], "Gaussian noise remembers the last draw", 0.05)
    close(actions.std(0), [0.5, 0.2], "the noise ignores the bounds, or envs share it", 0.02)


@scripts("ddpg", "td3", "sac")
def test_ou_noise_persists_within_an_episode_only(script, monkeypatch):
    drifted = script.next_noise(
        torch.full((8000, 2), 10.0), make_args(script, BOX_VECTORS, noise="ou")
    )
    close(drifted.mean(), 8.5, "θ is not 0.15", 0.05)
    seen = []
    monkeypatch.setattr(script, "next_noise", lambda x, _: seen.append(x[0, 0].item()) or x + 1)
    train(script, env_id="toy_envs:Counter-v0", env_kwargs={"box": True, "length": 3}, noise="ou")
    assert seen[:7] == [0, 1, 2, 0, 1, 2, 0], "Likely mistake: the noise outlives its episode"


@scripts("ddpg")
def test_the_critics_gradient_stops_at_its_target(script):
    agent, _ = make_agent(script, BOX_VECTORS)
    values = tensor([1.0, 2], requires_grad=True)
    agent.value = lambda obs, actions: values[obs[:, 0].long()]
    obs, ones = torch.zeros(2, 6), torch.ones(2)
    batch = Batch(obs, None, tensor([1.0, -3]), ones / 2, obs + 1, tensor([1.0, 0]), None)
    loss, priorities = script.critic_loss(agent, agent, batch)
    close(loss, 0.5, "weights broadcast against the errors")
    close(priorities, [1, 3], "priorities are signed or weighted")
    close(torch.autograd.grad(2 * loss, values)[0], [-2, 0], "the target is not detached")


@scripts("ddpg", "td3")
def test_the_actor_climbs_the_critic_and_is_pulled_back_only_from_tanhs_flat_ends(script):
    agent, _ = make_agent(script, BOX_VECTORS)
    outputs = tensor([[0.0, 1.0], [30.0, -30.0]], requires_grad=True)
    agent.actor.forward, agent.value = lambda obs: outputs, lambda obs, actions: actions.sum(1)
    batch = random_batch(BOX_VECTORS, 2)._replace(weights=torch.ones(2))
    slopes = torch.autograd.grad(2 * script.actor_loss(agent, batch), outputs)[0]
    close(slopes[0], [-1, math.tanh(1) ** 2 - 1], "the gradient is not -dQ/da times tanh's slope")
    close(slopes[1], [55, -55], "a saturated actor can never come back")


@scripts("ddpg", "td3")
def test_the_actors_loss_leaves_the_critic_alone_and_clipping_bounds_a_step(script):
    agent, args = make_agent(script, BOX_VECTORS, max_grad_norm=1e-4)
    before, optimizer = copy.deepcopy(agent), torch.optim.SGD(agent.actor.parameters(), 1000)
    loss = 1e4 * script.actor_loss(agent, random_batch(BOX_VECTORS))
    script.descend(loss, agent.actor, optimizer, args)
    assert all(weight.grad is None for weight in agent.critic.parameters())
    old, new = (nn.utils.parameters_to_vector(each.parameters()) for each in (before, agent))
    close((new - old).norm(), 0.1, "the gradient is not clipped", 1e-3)
