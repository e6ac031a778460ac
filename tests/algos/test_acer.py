"""Retrace, the truncated policy gradient and its trust region, against hand arithmetic."""

import copy
import math
from pathlib import Path

from common.errors import UserError
from common.replay import Steps

import pytest
import torch
from helpers import (
    checkpoint,
    close,
    make_agent,
    scripts,
    train,
    train_briefly,
)
from torch import tensor


def sequence(discounts, runs_on):
    return Steps(None, None, *tensor([[1.0, 2], discounts, runs_on])[:, :, None], {})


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
    behaviour, numbers = tensor([[[0.25, 0.75]], [[0, 0]]]), [[1, 9], [0.5, 1], [0, 1]]
    obs, actions = torch.zeros(3, 1, 6), tensor([[0], [1]])
    batch = Steps(obs, actions, *tensor(numbers)[:, :, None], {"probabilities": behaviour})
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
    latest, steps_from = [], script.Replay.steps_from

    def noting(replay, starts):
        latest.append(torch.equal(starts, replay.latest))
        return steps_from(replay, starts)

    monkeypatch.setattr(script, "update", lambda *_: {})
    monkeypatch.setattr(script.Replay, "steps_from", noting)
    train(script, num_steps=1, total_timesteps=1200, replay_starts=400, replay_ratio=3.0)
    assert all(latest[:100]) and sum(latest) == 300
    close(latest.count(False) / 201, 3, "the replays are not Poisson with that mean", 0.35)


@scripts("acer")
def test_the_average_network_trails_the_agent(script):
    train_briefly(script, tau=1.0)
    parts = checkpoint()["parts"]
    for name in ("actor.weight", "scaler.mean"):
        close(parts["average"][name], parts["agent"][name], "it never moves")


@scripts("acer")
def test_an_endless_replay_ratio_is_refused(script):
    with pytest.raises(UserError, match="--replay-ratio must be at most"):
        train(script, replay_ratio=1e30)
    assert not Path("run").exists()
