"""K-FAC, Retrace and the two trust regions, against hand arithmetic and slow, obvious models."""

import copy
import math

from common.replay import Sequences
from common.spaces import Spec

import pytest
import torch
from helpers import BOX_VECTORS, VECTORS, close, make_agent, random_obs, scripts, train
from torch import nn, tensor


def observed(script, weight, samples, kl_clip=1e-3):
    optimizer = script.KFAC([weight], {"lr": 0.25, "kl_clip": kl_clip, "damping": 0.01})
    optimizer.observe({weight: samples}, 1)
    return optimizer


@scripts("acktr")
@pytest.mark.parametrize("kl_clip, scale", [(1e-3, 0.1792), (1.0, 1)])
def test_the_natural_gradient_its_trust_region_and_its_momentum(script, kl_clip, scale):
    weight, natural = nn.Parameter(torch.zeros(1, 2)), tensor([[0.3984, 0.0999]])
    samples = tensor([[1.0, 0], [0, 2]]), tensor([[1.0], [-3]]), 2
    optimizer, weight.grad = observed(script, weight, samples, kl_clip), torch.ones(1, 2)
    close(optimizer.natural_gradient(weight, weight.grad), natural, "the batch's size", 1e-4)
    for share in (0.1, 0.29):
        optimizer.step()
        close(weight, -0.25 * share * scale * natural, "ν, or the momentum")


@scripts("acktr")
def test_the_eigenbases_solve_the_kronecker_system(script):
    inputs, gradients, weight = (
        torch.randn(9, 4),
        torch.randn(9, 3),
        nn.Parameter(torch.randn(3, 4)),
    )
    fisher = torch.kron(gradients.T @ gradients / 9, inputs.T @ inputs / 9)
    solved = torch.linalg.solve(fisher + 0.01 * torch.eye(12), weight.flatten()).view(3, 4)
    found = observed(script, weight, (inputs, gradients, 9)).natural_gradient(weight, weight)
    close(found, solved, "a transpose, or the factors are swapped", 1e-3)


@scripts("acktr")
def test_factors_are_running_means_and_their_eigenvectors_wait_their_turn(script):
    weight, ones = nn.Parameter(torch.zeros(1, 1)), torch.ones(1, 1)
    optimizer, seen = observed(script, weight, (ones, ones, 1)), []
    state = optimizer.state[weight]
    for _ in range(3):
        optimizer.observe({weight: (2 * ones, ones, 1)}, 3)
        seen.append([state["A"].item(), state["A values"].item()])
    close(seen, [[2.5, 1], [3, 1], [3.25, 3.25]], "the mean, or the refresh")


@scripts("acktr")
@pytest.mark.parametrize("spec", [VECTORS, BOX_VECTORS, Spec(obs_shape=(2, 5, 6), num_actions=3)])
def test_every_weights_samples_rebuild_each_steps_own_gradient(script, spec, monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.full_like(x, 0.7))
    agent, _ = make_agent(script, spec, hidden_size=8)
    obs = random_obs(spec, 4)
    actions = agent.draw(agent.features(obs)).detach()
    if not spec.discrete:
        nn.init.constant_(agent.log_std, -0.5)
    samples = script.fisher_samples(agent, obs, actions)
    assert samples.keys() == set(agent.parameters())
    assert all(weight.grad is None for weight in samples)
    for row in range(4):
        log_probs = agent.policy(agent.features(obs), obs).log_prob(actions)
        likelihood = log_probs[row] + 0.7 * agent.values(obs)[row]  # the noise is ∂/∂V
        gradients = torch.autograd.grad(likelihood, [*samples])
        for (x, g, size), expected in zip(samples.values(), gradients, strict=True):
            x, g = (part.view(size, -1, part.shape[1])[row] for part in (x.expand(len(g), -1), g))
            close((g.T @ x).view(expected.shape), expected, "a mean for a sum, or patches", 1e-4)


@scripts("acktr")
def test_a_convolutions_factors_give_its_fisher_matrix_when_places_are_independent(script):
    layer, count = nn.Conv2d(1, 2, 2, stride=2), 40_000
    inputs = torch.randn(count, 1, 2, 6) + 1
    gradients = torch.randn(count, 2, 1, 3) * tensor([1.0, 2])[:, None, None]
    samples = script.layer_samples(layer, inputs, gradients)[layer.weight]
    state = observed(script, layer.weight, samples).state[layer.weight]
    patches = (inputs[..., i : i + 2].flatten(2) for i in (0, 2, 4))
    each = sum(gradients[..., i] * patch for i, patch in enumerate(patches)).flatten(1)
    close(torch.kron(state["S"], state["A"]), each.T @ each / count, "the count of places", 0.6)


@scripts("acktr")
def test_acting_leaves_the_factors_alone(script, monkeypatch):
    sizes, observe = [], script.KFAC.observe

    def noting(optimizer, samples, every):
        sizes.append({size for _, _, size in samples.values()})
        observe(optimizer, samples, every)

    monkeypatch.setattr(script.KFAC, "observe", noting)
    train(script, fisher_batch_size=12)
    assert sizes == [{12}] * 8


def sequence(discounts, runs_on):
    columns = tensor([[1.0, 2], discounts, runs_on, [1, 1]])[:, :, None]
    return Sequences(None, None, None, *columns)


@scripts("acer")
@pytest.mark.parametrize(
    "ratio, discount, runs_on, expected",
    [(0.5, 0.9, 1, 3.97), (2, 0.9, 1, 5.14), (2, 0.9, 0, 2.8), (2, 0, 0, 1)],
)
def test_retrace_truncates_at_one_and_stops_at_each_kind_of_end(
    script, ratio, discount, runs_on, expected
):
    taken, values, ratios = (tensor(x)[:, None] for x in ([9.0, 3], [9.0, 2, 4], [0.1, ratio]))
    batch = sequence([discount, 0.9], [runs_on, 1])
    targets = script.retrace_targets(batch, taken, values, ratios)
    close(targets[:, 0], [expected, 5.6], "ρ is the wrong step's, or is cut at c")


@scripts("acer")
@pytest.mark.parametrize("c", [0.5, 2.0, 100.0])
def test_the_correction_makes_the_truncated_gradient_unbiased(script, c):
    policy, behaviour = tensor([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]])
    advantages = tensor([1.0, -2, -3])
    each = script.policy_gradient(
        policy, behaviour, torch.eye(3), advantages[:, None], advantages, c
    )
    close(behaviour @ each, advantages, "the correction's weight, or a missing π", 1e-3)
    close(each[0, 0] - each[1, 0], min(c, 7) / 0.7, "ρ is not truncated", 1e-3)


@scripts("acer")
def test_the_trust_region_acts_on_each_step_and_only_when_it_must(script):
    gradients = tensor([[0.0, -2], [0, 2]])
    limited = script.limit_kl(gradients, tensor([[0.8, 0.2]] * 2), torch.full((2, 2), 0.5), 1.0)
    close(limited, [[0.3765, -0.4941], [0, 2]], "k's sign, or one projection for all", 1e-4)


@scripts("acer")
@pytest.mark.parametrize("delta", [1e9, 0.0])
def test_on_policy_the_loss_has_a2cs_gradient_and_skips_final_observations(script, delta):
    agent, args = make_agent(script, ent_coef=0.1, trust_region=delta)
    average, logits = copy.deepcopy(agent), tensor([[1.0, 3]]).log().requires_grad_()
    q_values = tensor([[2.0, 6], [4, 8], [50, 50]], requires_grad=True)
    agent.policy, agent.action_values = (
        lambda *_: logits.softmax(1).expand(3, 2),
        lambda *_: q_values,
    )
    average.policy = lambda *_: tensor([[0.9, 0.1]] * 3)
    behaviour, numbers = tensor([[[0.25, 0.75]], [[0, 0]]]), [[1, 9], [0.5, 1], [0, 1], [1, 0]]
    batch = Sequences(
        torch.zeros(3, 1, 6), tensor([[0], [1]]), behaviour, *tensor(numbers)[:, :, None]
    )
    loss = script.compute_loss(agent, average, batch, args)[0]
    on_logits, on_values = torch.autograd.grad(loss, [logits, q_values])
    # z = 1 + 7 / 2 and V = 5, so the gain is -0.5. The entropy's slope is π₀ π₁ log 3.
    close(on_values, [[2 * args.vf_coef * (2 - 4.5), 0], [0, 0], [0, 0]], "a target moves")
    free = 0.5 * 0.75 - 0.1 * 0.1875 * math.log(3)
    if delta:
        close(on_logits, [[free, -free]], "a sign, or the final observation counts", 1e-4)
    else:
        assert abs(on_logits[0, 0]) < 0.1 * free, "Likely mistake: the average policy is ignored"


@scripts("acer")
def test_each_rollout_is_learned_from_once_and_brings_replays_after_the_start(script, monkeypatch):
    latest, draw = [], script.Replay.sequences
    monkeypatch.setattr(script, "update", lambda *_: {})
    monkeypatch.setattr(
        script.Replay, "sequences", lambda x, **kw: latest.append(kw["latest"]) or draw(x, **kw)
    )
    train(script, num_steps=1, total_timesteps=1200, replay_starts=400, replay_ratio=3.0)
    assert all(latest[:100]) and sum(latest) == 300
    close(latest.count(False) / 201, 3, "the replays are not Poisson with that mean", 0.35)


@scripts("acer")
def test_the_average_network_trails_the_agent(script):
    train(script, tau=1.0)
    parts = torch.load("run/checkpoint.pt")["parts"]
    for name in ("actor.weight", "obs_moments.mean"):
        close(parts["average"][name], parts["agent"][name], "it never moves")
