"""K-FAC and its trust region, against hand arithmetic and slow, obvious models."""

import time
from pathlib import Path

from common.errors import UserError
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
    actions = agent.policy(agent.features(obs), obs).sample()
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


@scripts("acktr")
def test_groups_step_at_their_own_learning_rates_within_one_trust_region(script):
    first, second, ones = *(nn.Parameter(torch.zeros(1, 1)) for _ in range(2)), torch.ones(1, 1)
    groups = [{"params": [first]}, {"params": [second], "lr": 4.0}]
    optimizer = script.KFAC(groups, {"lr": 3.0, "kl_clip": 1.0, "damping": 0.0})
    optimizer.observe(dict.fromkeys((first, second), (ones, ones, 1)), 1)
    first.grad, second.grad = ones, ones
    optimizer.step()  # [3, 4] has length 5, so ν is 0.2. Momentum lets a tenth of that through.
    close(torch.cat([first, second]), [[-0.06], [-0.08]], "only the first group counts")


@scripts("acktr")
def test_a_layer_too_wide_to_decompose_is_refused_at_once(script):
    arms, began = [[0.0]] * 5000, time.process_time()
    with pytest.raises(UserError, match="up to 4,096 wide, not 5,000"):
        train(script, env_id="toy_envs:Bandit-v0", env_kwargs={"arms": arms})
    assert time.process_time() - began < 10 and not Path("run").exists()
