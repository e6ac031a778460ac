"""Known answers for td3 and sac."""

import itertools
import math
from typing import Any

from tools.answers.deterministic import CriticLoss, continuous_inputs, networks, q_value
from tools.answers.questions import (
    Inputs,
    Lessons,
    Question,
    Readings,
    Roughly,
    causes,
    discounted,
    parts,
    shaped,
    tabulate,
)
from tools.answers.replayed_values import REPLAYED, WEIGHTS

import torch
from torch import Tensor

TWIN_SLIPS = causes(
    "gamma",
    "twice",
    "online",
    higher="the higher critic is taken, and not the lower",
    averaged="the critics are averaged, where the lower should be taken",
    first="only the first critic is used",
)
COPIES = 2000  # of each transition, where a target is random


def lower_value(x: Inputs, i: int, actions: Tensor, slip: str) -> Any:
    network = "" if slip == "online" else "target_"
    first, second = (q_value(x, i, k, actions, network, "next_") for k in range(2))
    wrong = {"higher": max(first, second), "averaged": (first + second) / 2, "first": first}
    return wrong.get(slip, min(first, second))


def sampled_targets(script: Any, agent: Any, target: Any, batch: Any, args: Any) -> Tensor:
    """[copies, batch]"""
    shaped(script.compute_targets(agent, target, batch, args), 4)  # before a broadcast grows large
    rows = torch.arange(4).repeat(COPIES)
    copies = batch._make(x[rows] if isinstance(x, Tensor) else x for x in batch)
    return shaped(script.compute_targets(agent, target, copies, args), len(rows)).reshape(-1, 4)


class SmoothedTargets(Question):
    """The noise is Gaussian with σ = args.policy_noise, fresh for each number in each action, and
    clipped to ±args.noise_clip. Keep the noisy action within ±1. batch.discounts is γⁿ, or 0 after
    a terminal step, and the critics work in units of agent.reward_scaler(batch.rewards)."""

    function, given = "compute_targets", networks(2) | REPLAYED | {"noise_clip": 0.5}
    mistakes = TWIN_SLIPS | causes(
        online_actor="the online actor picks the next action, and not the target actor",
        no_noise="the target's action gets no noise",
        unclipped="the noise is not clipped",
        unbounded="the noisy action is not kept between -1 and 1",
    )
    labels = (
        "the targets with almost no noise",
        "the lowest and the highest targets with a huge σ",
        "the targets' standard deviations with σ = 0.05",
    )

    def ask(self, script: Any, x: Inputs) -> Readings:
        def targets(sigma: float) -> Tensor:
            flags = {"policy_noise": sigma, "noise_clip": x.noise_clip}
            return sampled_targets(script, *continuous_inputs(script, x, **flags))

        results = targets(1e-9)[0], torch.stack(targets(1e6).aminmax(dim=0)), targets(0.05).std(0)
        return dict(zip(self.labels, results, strict=True))

    def target(self, x: Inputs, i: int, noise: Any, slip: str) -> Tensor:
        outputs = x.next_outputs if slip == "online_actor" else x.target_next_outputs
        limit = {"no_noise": 0, "unclipped": math.inf}.get(slip, x.noise_clip)
        actions = outputs[i].tanh() + torch.as_tensor(noise).clamp(-limit, limit)
        actions = actions if slip == "unbounded" else actions.clamp(-1, 1)
        return discounted(x, i, lower_value(x, i, actions, slip), slip)

    def model(self, x: Inputs, slip: str) -> Readings:
        corners, steps = list(itertools.product([-9.0, 9.0], repeat=3)), 0.05 * torch.eye(3)
        exact = tabulate(lambda i: self.target(x, i, 0.0, slip), 4)
        extremes = tabulate(lambda k, i: self.target(x, i, corners[k], slip), 8, 4).aminmax(dim=0)
        # Near the actor's action a target is a straight line in each of the noise's numbers.
        moves = tabulate(lambda k, i: self.target(x, i, steps[k], slip), 3, 4) - exact
        results = exact, torch.stack(extremes), Roughly(moves.norm(dim=0), 0.015)
        return dict(zip(self.labels, results, strict=True))


class TwinLoss(CriticLoss):
    """Return the mean of batch.weights times the sum of the two squared errors, and the mean of
    each transition's two absolute errors. The weights of args.agreement are not checked."""

    given, needs = networks(2) | REPLAYED | WEIGHTS | {"noise_clip": 0.5}, ("compute_targets",)
    mistakes = causes("unweighted", "summed", "signed", "broadcast")

    def call(self, script: Any, x: Inputs) -> Any:
        return script.critic_loss(*continuous_inputs(script, x, policy_noise=1e-9, agreement=False))

    def target(self, x: Inputs, i: int, critic: int, slip: str) -> Tensor:
        return SmoothedTargets().target(x, i, 0.0, "")


class SquashedGaussian(Question):
    """Return the actions, [batch, actions], and log π, [batch], which must stay finite even where
    tanh rounds to 1."""

    function, leaves = "squashed_gaussian", ("means", "log_stds")
    given = {
        "means": [[0.0, 0.5, -1], [1, -0.25, 0]],
        "log_stds": [[0.0, -1, -0.5], [-2, 0.5, 0]],
        "noise": [[0.5, 1, 0.5], [-1, 0.75, -1.5]],
    }
    mistakes = causes(
        uncorrected="log π lacks its term for tanh, log(1 - tanh² u)",
        slope_sign="log(1 - tanh² u) is added, and should be subtracted",
        averaged="log π is averaged over an action's numbers, and should be summed",
        no_sigma="log N(u) lacks its -log σ",
        unsquashed="the action is u, and should be tanh(u)",
        infinite="1 - tanh² u rounds to 0 for a large u, and its logarithm is then infinite",
    )

    def readings(self, x: Inputs, actions: Tensor, log_probs: Tensor, finite: Any) -> Readings:
        values = {"the actions": actions, "log π": log_probs, "is log π finite at u = 20": finite}
        return values | x.gradients(actions, "the actions") | x.gradients(log_probs, "log π")

    def ask(self, script: Any, x: Inputs) -> Readings:
        results = (
            script.squashed_gaussian(means, x.log_stds, x.noise)
            for means in (x.means, torch.full((2, 3), 20.0))
        )
        near, far = (parts(result, "actions", "log π") for result in results)
        return self.readings(x, near[0], near[1], far[1].isfinite().all())

    def model(self, x: Inputs, slip: str) -> Readings:
        sigma = x.log_stds.exp()
        raw = x.means + sigma * x.noise
        density = (-(((raw - x.means) / sigma) ** 2) / 2).exp() / math.sqrt(2 * math.pi)
        density = density if slip == "no_sigma" else density / sigma
        stretch = (1 - raw.tanh() ** 2) ** {"uncorrected": 0, "slope_sign": -1}.get(slip, 1)
        log_probs = (density / stretch).prod(1).log() / (3 if slip == "averaged" else 1)
        actions = raw if slip == "unsquashed" else raw.tanh()
        return self.readings(x, actions, log_probs, slip != "infinite")


class EntropyTargets(Question):
    """agent.sample takes unit Gaussian noise, and α is agent.alpha(). There is no target actor.
    batch.discounts is γⁿ, or 0 after a terminal step, and the critics work in units of
    agent.reward_scaler(batch.rewards)."""

    function, needs = "compute_targets", ("squashed_gaussian",)
    given = networks(2) | REPLAYED | {"log_std": -5, "alpha": 0.5}
    mistakes = TWIN_SLIPS | causes(
        target_actor="the target network's actor picks a', but sac only moves its critics",
        entropy_sign="α log π is added, and should be subtracted",
        no_entropy="the entropy term, -α log π, is left out",
        no_alpha="α is left out",
        no_noise="a' is not sampled: its noise is zero",
    )

    def ask(self, script: Any, x: Inputs) -> Readings:
        for name in ("outputs", "next_outputs", "target_next_outputs"):  # σ is as low as it goes
            setattr(x, name, torch.cat([getattr(x, name), torch.full((4, 3), -20.0)], dim=1))
        agent, *others = continuous_inputs(script, x)
        agent.log_alpha.detach().fill_(math.log(x.alpha))
        return {"the mean targets": sampled_targets(script, agent, *others).mean(0)}

    def model(self, x: Inputs, slip: str) -> Readings:
        def target(i: int) -> Tensor:
            actions = (x.target_next_outputs if slip == "target_actor" else x.next_outputs)[
                i
            ].tanh()
            peak = -x.log_std - math.log(2 * math.pi) / 2
            normal = peak if slip == "no_noise" else peak - 0.5  # the mean of noise² / 2
            log_prob = sum(normal - math.log(1 - action**2) for action in actions)
            alpha = {"entropy_sign": -x.alpha, "no_entropy": 0, "no_alpha": 1}.get(slip, x.alpha)
            return discounted(x, i, lower_value(x, i, actions, slip) - alpha * log_prob, slip)

        return {"the mean targets": Roughly(tabulate(target, 4), 0.1)}


LESSONS: Lessons = {
    "td3": [SmoothedTargets(), TwinLoss()],
    "sac": [SquashedGaussian(), EntropyTargets()],
}
