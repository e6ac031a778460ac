"""a2c and ppo, and what their children keep of them, against known answers."""

import dataclasses
import math

from common.run import Run

import numpy as np
import pytest
import torch
from helpers import (
    BOX_VECTORS,
    PIXELS,
    POLICY,
    VECTORS,
    close,
    flags_of,
    make_agent,
    make_args,
    mostly_slow,
    one_of,
    quick_rates,
    random_obs,
    scripts,
    train,
)
from torch import nn, tensor
from torch.distributions import Categorical

STATE = torch.eye(2)[:1]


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
    with Run(args, script.PRESETS, actions=args.actions) as run:
        agent = script.Agent(run.envs.spec, run.args)
        rig(agent)
        rollout, _ = script.collect(run, agent, run.start(agent=agent))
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
def test_rewards_are_divided_by_the_standard_deviation_of_the_discounted_return(script):
    env_kwargs = {"terminal": True, "length": 4}
    rollout, *_ = play(script, env_kwargs=env_kwargs, gamma=1.0, norm_reward=True)
    # The discounted sums are 1, 2, 3 and 4. The last step's return is its reward.
    close(rollout.returns.view(-1, 2)[3], [1.25**-0.5] * 2, "rewards are centred, or not scaled")


@scripts(*POLICY)
def test_the_env_gets_the_clipped_action_and_the_learner_the_drawn_one(script):
    def far_out(agent):
        nn.init.constant_(agent.actor.bias, 2), nn.init.constant_(agent.log_std, -3)

    rollout, agent, args, env = play(script, far_out, {"box": True})
    close(np.array(env.actions), [[10, 3]] * 8, "actions are not clipped to the bounds")
    assert rollout.actions.min() > 1.5, "Likely mistake: the clipped action is stored"
    if args.algo == "ppo":
        metrics = script.compute_loss(agent, rollout, 0.2, args)[1]
        close(metrics["losses/approx_kl"], 0, "the first ratio is not 1")


@scripts(*POLICY)
def test_actions_are_sampled_with_their_probabilities(script):
    def known_policy(agent):
        agent.actor.forward = lambda features: tensor([7.0, 2, 1]).log().expand(len(features), 3)

    rollout, agent, *_ = play(script, known_policy, num_steps=32)
    assert len(rollout.actions.unique()) == 3, (
        "Likely mistake: a rollout plays the likeliest action"
    )
    actions = agent.policy(torch.zeros(20_000), None).sample()
    close(actions.bincount() / 20_000, [0.7, 0.2, 0.1], "logits are taken for probabilities", 0.01)


@scripts(*POLICY)
def test_box_actions_are_sampled_with_the_policys_mean_and_standard_deviation(script):
    agent, _ = make_agent(script, BOX_VECTORS)
    agent.actor = nn.Identity()
    nn.init.constant_(agent.log_std, math.log(0.5))
    actions = agent.policy(torch.full((20_000, 2), 3.0), None).sample()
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
    loss = script.policy_loss(ratios, tensor([1.0, 1, -1, -1]), 0.2)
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
    clip = [0.2] * (args.algo == "ppo")
    loss, _ = script.compute_loss(agent, batch, *clip, args)
    close(loss, 0.25 * 2 - 0.1 * math.log(3), "a sign, or [batch] against [batch, 1]")


@scripts("ppo")
def test_the_logged_kl_clip_fraction_and_explained_variance_follow_their_definitions(script):
    rollout, agent, args, _ = play(script)
    batch = rollout._replace(log_probs=rollout.log_probs - tensor([math.log(2), 0] * 8))
    metrics = script.compute_loss(agent, batch, 0.2, args)[1]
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


@scripts(*POLICY)
def test_an_output_of_zero_is_the_middle_of_the_bounds(script):
    agent, _ = make_agent(script, BOX_VECTORS)
    actions = script.to_env(tensor([[0.0, 0], [-1, 1], [1, -1]]), agent)
    close(actions, [[5, 1], [0, 3], [10, -1]], "the bounds are taken to be symmetric")


@scripts(*POLICY)
def test_unbounded_actions_pass_through(script):
    spec = dataclasses.replace(BOX_VECTORS, action_low=(-math.inf, 0), action_high=(math.inf,) * 2)
    actions = script.to_env(tensor([[-7.0, -7]]), make_agent(script, spec)[0])
    close(actions, [[-7, 0]], "∞ is stretched")


@scripts(*mostly_slow(*POLICY, "vac", "acer"))
def test_the_policy_finds_a_small_mdps_best_actions(script):
    flags = {"total_timesteps": 4000, "num_envs": 16, "gamma": 0.5, "buffer_size": 6000}
    flags |= {"num_steps": 64 if script.Args.algo == "ppo" else 8, **quick_rates(script, 1e-2)}
    train(script, env_id="toy_envs:Chain-v0", **flags_of(script, **flags))
    close(script.load("run").act(torch.eye(3)), [0, 1, 1], "the advantage's sign, or γ")


@scripts(*mostly_slow("ppo", *one_of("a2c", "acktr")))
def test_the_policy_finds_the_best_action_in_asymmetric_bounds(script):
    flags = {"total_timesteps": 10_000, "num_envs": 16, "num_steps": 4}
    flags |= {**quick_rates(script, 2e-2), "eval_every": 0, "norm_obs": False}
    if script.Args.algo == "ppo":
        flags |= {"total_timesteps": 5000, "num_minibatches": 1, "update_epochs": 3}
    train(script, env_id="toy_envs:Aim-v0", **flags)
    close(script.load("run").act(STATE), [[7, 0]], "a sign, or the actions' scale", 0.5)


@pytest.mark.slow
@scripts(*one_of("acktr", "a2c", "ppo"))
def test_the_default_policy_is_not_pinned_to_a_corner_of_its_bounds(script):
    flags = {"total_timesteps": 60_000, "eval_every": 0, "eval_episodes": 1, "device": "cpu"}
    assert script.train(script.Args(env_id="toy_envs:Corner-v0", **flags))["eval_return"] > 0.9
