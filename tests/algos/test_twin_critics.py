"""td3 and sac, against hand arithmetic."""

import copy
import math

from common.replay import Batch

import pytest
import torch
from helpers import (
    BOX_VECTORS,
    TWINS,
    checkpoint,
    close,
    make_agent,
    random_batch,
    same_weights,
    scripts,
    train,
)
from torch import tensor
from torch.distributions import Normal, TanhTransform, TransformedDistribution


def steps(count=1):
    obs, ones = torch.zeros(count, 6), torch.ones(count)
    return Batch(obs, torch.zeros(count, 2), ones, 0.9 * ones, obs, ones, None)


@scripts("td3")
@pytest.mark.parametrize("action, expected", [(0.2, 5.86), (0.9, 6.4)])
def test_the_target_clips_its_noise_and_action_and_takes_the_lower_critic(
    script, action, expected, monkeypatch
):
    (agent, args), (target, _) = (make_agent(script, BOX_VECTORS) for _ in range(2))
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.full_like(x, 0.7 / args.policy_noise))
    target.policy = lambda obs: tensor([[action]])
    target.values = lambda obs, a: torch.cat([10 * a, 4 + 2 * a], dim=1)
    targets = script.compute_targets(agent, target, steps(), args)
    close(targets, [expected], "unclipped noise, averaged critics, or the online networks")


@scripts("td3")
def test_each_number_of_each_target_action_has_its_own_noise(script):
    agent, args = make_agent(script, BOX_VECTORS, noise_clip=9.0)
    agent.policy, agent.values = lambda obs: obs[:, :2], lambda obs, a: a.sum(1, keepdim=True)
    targets = script.compute_targets(agent, agent, steps(20_000), args)
    close(targets.std(), 0.9 * 0.2 * 2**0.5, "one draw is shared", 0.005)


@scripts(*TWINS)
def test_both_critics_learn_one_target_and_start_apart(script, monkeypatch):
    agent, args = make_agent(script, BOX_VECTORS)
    batch = random_batch(BOX_VECTORS, 3)._replace(weights=tensor([1.0, 0, 0.5]))
    first, second = agent.values(batch.obs, batch.actions).T
    assert not torch.isclose(first, second).any()
    assert not script.compute_targets(agent, agent, batch, args).requires_grad
    agent.values = lambda obs, actions: tensor([[0.0, 2], [5, 5], [1, 4]])
    monkeypatch.setattr(script, "compute_targets", lambda *_: torch.ones(3))
    loss, priorities = script.critic_loss(agent, agent, batch, args)
    close(loss, (2 + 0 + 4.5) / 3, "weights broadcast, or a critic is left out")
    close(priorities, [1, 4, 1.5], "priorities are weighted, or signed errors cancel")


@scripts(*TWINS)
@pytest.mark.parametrize("full", [False, True])
def test_the_actor_and_the_targets_move_only_in_a_full_update(script, full):
    agent, args = make_agent(script, BOX_VECTORS)
    before, target = copy.deepcopy(agent), copy.deepcopy(agent)
    optimizers = script.make_optimizers(agent, args)
    script.update(agent, target, optimizers, random_batch(BOX_VECTORS), args, full)
    pairs = [(agent.actor, before.actor), (target.critic, before.critic)]
    pairs += zip(agent.critic, before.critic, strict=True)
    moved = [not same_weights(new.state_dict(), old.state_dict()) for new, old in pairs]
    assert moved == [full, full, True, True]
    assert all(weight.grad is None for weight in agent.parameters())


@scripts(*TWINS)
def test_one_update_in_policy_frequency_is_full(script, monkeypatch):
    calls = []
    monkeypatch.setattr(script, "update", lambda *args: calls.append(args[-1]) or (None, {}))
    train(script, policy_frequency=3, train_frequency=2)
    assert calls[:6] == [False, False, True] * 2


@scripts("sac")
def test_the_log_probability_allows_for_the_tanh(script):
    zeros = torch.zeros(1, 1)
    close(script.squashed_gaussian(zeros, zeros, zeros + 0.5)[1], [-0.8037], "no correction", 1e-4)
    means, log_stds, noise = torch.randn(3, 5, 2, dtype=torch.float64) / 2
    actions, log_probs = script.squashed_gaussian(means, log_stds, noise)
    known = TransformedDistribution(Normal(means, log_stds.exp()), TanhTransform())
    close(log_probs, known.log_prob(actions).sum(1), "σ's term, or the sum over the action")
    far = script.squashed_gaussian(zeros + 30, zeros, zeros)[1]
    close(far, [60 - math.log(4) - 0.918939], "log(1 - tanh²) underflows", 1e-3)


@scripts("sac")
def test_the_soft_target_pays_for_entropy_under_the_online_policy(script):
    (agent, args), (target, _) = (make_agent(script, BOX_VECTORS, alpha=0.2) for _ in range(2))
    agent.draw = lambda obs: (tensor([[4.0, 9]]), tensor([-1.0]))
    target.values = lambda obs, actions: actions
    close(script.compute_targets(agent, target, steps(), args), [4.78], "the entropy's sign")


@scripts("sac")
def test_the_actor_climbs_the_lower_critic_through_its_draw(script):
    agent, _ = make_agent(script, BOX_VECTORS, alpha=0.2)
    drawn = tensor([[4.0, 9]], requires_grad=True), tensor([-1.0], requires_grad=True)
    assert all(part.requires_grad for part in agent.draw(torch.zeros(1, 6)))
    agent.draw, agent.values = lambda obs: drawn, lambda obs, actions: actions
    loss, entropy = script.actor_loss(agent, steps())
    on_actions, on_log_probs = torch.autograd.grad(loss, drawn)
    close([*on_actions[0], *on_log_probs, entropy], [-1, 0, 0.2, 1], "a sign, or the higher critic")


@scripts("sac")
@pytest.mark.parametrize("entropy, slope", [(1.0, 0.6), (-2.0, 0), (-3.0, -0.2)])
def test_alpha_holds_the_entropy_at_minus_one_for_each_number(script, entropy, slope):
    agent, args = make_agent(script, BOX_VECTORS, alpha=0.2)
    script.alpha_loss(agent, tensor(entropy), args).backward()
    close(agent.log_alpha.grad, slope, "α moves the wrong way")


@scripts("sac")
def test_there_is_no_target_actor(script):
    train(script)
    assert not [name for name in checkpoint()["parts"]["target"] if name.startswith("actor")]


@scripts("sac")
def test_acting_scales_the_given_noise_by_the_policys_own_spread(script):
    agent, args = make_agent(script, BOX_VECTORS, learning_starts=0)
    agent.actor.forward = lambda obs: tensor([[0.5, 0, 0, 99]])  # log σ is -1.5 and 2
    actions = script.explore(agent, torch.zeros(1, 6), tensor([[2.0, -0.1]]), 1, args)
    close(actions.atanh(), [[0.94626, -0.73891]], "acting draws noise of its own", 1e-4)
