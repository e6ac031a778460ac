"""Known answers for iqn and fqf."""

import math
from typing import Any

from common.spaces import Spec
from tools.answers.distributions import QuantileLoss
from tools.answers.questions import (
    Inputs,
    Lessons,
    Question,
    Readings,
    Roughly,
    causes,
    parts,
    shaped,
    tabulate,
)
from tools.answers.replayed_values import softmax
from tools.answers.stand_ins import Formula, make_agent, make_args

import torch
from torch import Tensor

FRACTIONS = {"fractions": [[0.0, 0.5, 1], [0.25, 0.1, 0.8]]}


class CosineEmbedding(Question):
    """self.frequencies is π i, and self.linear is W, with its bias."""

    function = "Embedding.forward"
    given = FRACTIONS | {"weight": [[0.5, 2, -1, 0.25]], "bias": [0.5]}
    mistakes = causes(
        no_relu="the ReLU is left out",
        no_pi="π is left out",
        pi_twice="π is applied twice: self.frequencies has it already",
        from_one="i counts from 1, and not from 0",
    )

    def ask(self, script: Any, x: Inputs) -> Readings:
        embedding = script.Embedding(1, make_args(script, num_cosines=4))
        embedding.linear.load_state_dict({"weight": x.weight, "bias": x.bias})
        return {"the embedding": embedding(x.fractions)}

    def model(self, x: Inputs, slip: str) -> Readings:
        def entry(row: int, column: int, _: int) -> Any:
            tau, first = x.fractions[row, column], int(slip == "from_one")
            angle = {"no_pi": 1, "pi_twice": math.pi**2}.get(slip, math.pi) * tau
            total = x.bias[0] + sum(w * (i * angle).cos() for i, w in enumerate(x.weight[0], first))
            return total if slip == "no_relu" else max(total, 0)

        return {"the embedding": tabulate(entry, 2, 3, 1)}


class ImplicitQuantiles(Question):
    """Multiply each state's features by self.embedding of each fraction. self.head turns
    [..., features] into [..., actions, 1], for self.reward_scaler.restore to scale. `fractions` is
    [batch, fractions], or [1, fractions] for all the states."""

    function = "Agent.quantiles"
    leaves: tuple[str, ...] = ("features",)
    given = FRACTIONS | {
        "features": [[1.0, 2, 0, -1, 1], [0, 1, 3, 1, -2]],
        "embedding": "1 + τ * slopes",
        "slopes": [2.0, 1, -1, 0, 3],
        "head": [[1.0, 0, 0, 1, 0], [0, 1, 0, 0, 1], [1, 0, 1, 0, 0], [0, -1, 0, 2, 0]],
    }
    mistakes = causes(
        added="the embedding is added to the features, and not multiplied into them",
        reshaped="the axes are reshaped where they should be transposed, which mixes the actions",
        first_row="every state gets the first state's fractions",
    )

    def agent(self, script: Any, x: Inputs, **flags: Any) -> Any:
        embedding = Formula(lambda fractions: 1 + fractions[..., None] * x.slopes)
        head = Formula(lambda mixed: (mixed @ x.head.T)[..., None])
        args, spec = make_args(script, **flags), Spec(obs_shape=(5,), num_actions=4)
        return make_agent(script, args, spec, embedding=embedding, head=head)

    def ask(self, script: Any, x: Inputs) -> Readings:
        agent = self.agent(script, x)
        shared = {
            "those at the first row of fractions": agent.quantiles(x.features, x.fractions[:1])
        }
        return x.with_gradients(agent.quantiles(x.features, x.fractions), "the quantiles") | shared

    def quantile(self, x: Inputs, i: int, action: int, tau: Any, slip: str) -> Tensor:
        embedded = 1 + tau * x.slopes
        mixed = x.features[i] + embedded if slip == "added" else x.features[i] * embedded
        return mixed @ x.head[action]

    def model(self, x: Inputs, slip: str) -> Readings:
        def at(fractions: Tensor) -> Tensor:
            table = tabulate(lambda i, a, k: self.quantile(x, i, a, fractions[i, k], slip), 2, 4, 3)
            return table.transpose(1, 2).reshape(2, 4, 3) if slip == "reshaped" else table

        first = x.fractions[[0, 0]]
        own = x.with_gradients(at(first if slip == "first_row" else x.fractions), "the quantiles")
        return own | {"those at the first row of fractions": at(first)}


class RiskValues(ImplicitQuantiles):
    """η is self.cvar, and self.fractions, [1, K], is spread evenly over 0 to 1."""

    function, leaves, needs = "Agent.risk_values", (), ("Agent.quantiles",)
    given = {name: x for name, x in ImplicitQuantiles.given.items() if name != "fractions"}
    given["cvar"] = 0.4
    mistakes = causes(
        neutral="η is left out, so this is the mean of all the returns",
        best="this is the mean of the best returns, and not of the worst",
        scaled="η multiplies the returns, and not the fractions",
    )

    def ask(self, script: Any, x: Inputs) -> Readings:
        agent = self.agent(script, x, cvar=x.cvar, num_policy_quantiles=5000)
        return {"the values": agent.risk_values(x.features)}

    def model(self, x: Inputs, slip: str) -> Readings:
        # The quantiles are a straight line in τ, so their mean is the one in the middle.
        middle = {"neutral": 0.5, "scaled": 0.5, "best": 1 - x.cvar / 2}.get(slip, x.cvar / 2)
        values = tabulate(lambda i, action: self.quantile(x, i, action, middle, ""), 2, 4)
        return {"the values": Roughly(values * x.cvar if slip == "scaled" else values, 0.05)}


class Proposal(Question):
    """Return Fractions. The widths are the softmax of `logits`, [batch, N], the edges their running
    sum from 0, and the middles lie halfway between the edges."""

    function, leaves = "make_fractions", ("logits",)
    given = {"logits": [[1.0, 0, 0], [-1, 2, 0.5]]}
    names = ("edges", "middles", "widths", "entropy")
    mistakes = causes(
        entropy_sign="the entropy has the wrong sign: it is -Σ p log p",
        live_middles="the middles carry a gradient, so the quantile loss would move the fractions",
        live_widths="the widths carry a gradient",
        batch_softmax="the softmax is over the batch, and not over each state's logits",
    )

    def readings(self, x: Inputs, fractions: tuple[Tensor, ...]) -> Readings:
        readings = {f"the {name}": y for name, y in zip(self.names, fractions, strict=True)}
        for name, part in zip(self.names, fractions, strict=True):  # the widths' own sum is 1
            readings |= x.gradients(part.square(), f"the squared {name}")
        return readings

    def ask(self, script: Any, x: Inputs) -> Readings:
        return self.readings(x, parts(script.make_fractions(x.logits), *self.names))

    def model(self, x: Inputs, slip: str) -> Readings:
        widths = tabulate(lambda i: softmax(x.logits[i]), 2)
        if slip == "batch_softmax":
            widths = tabulate(lambda k: softmax(x.logits[:, k]), 3).T
        edges = tabulate(lambda i, k: widths[i, :k].sum(), 2, 4)
        middles = tabulate(lambda i, k: edges[i, k] + widths[i, k] / 2, 2, 3)
        entropy = tabulate(lambda i: -sum(p * p.log() for p in widths[i]), 2)
        middles = middles if slip == "live_middles" else middles.detach()
        widths = widths if slip == "live_widths" else widths.detach()
        entropy = -entropy if slip == "entropy_sign" else entropy
        return self.readings(x, (edges, middles, widths, entropy))


class WeightedQuantileLoss(QuantileLoss):
    """As in qr_dqn.py, each pair's cost is |τ - [target < quantile]| Huber(error) / κ, and κ may be
    0. Sum over the quantiles, [batch, N], and weigh the targets by their probabilities."""

    given = QuantileLoss.given | {
        "fractions": [[0.25, 0.75], [0.1, 0.6], [0.4, 0.9], [0.3, 0.8]],
        "probabilities": [[0.2, 0.5, 0.3], [0.1, 0.1, 0.8], [0.5, 0.25, 0.25], [0.3, 0.6, 0.1]],
    }
    mistakes = {name: x for name, x in QuantileLoss.mistakes.items() if name != "axes"}
    mistakes["equal"] = "the targets count equally, and not by their probabilities"

    def call(self, script: Any, x: Inputs, kappa: float) -> Any:
        return script.quantile_loss(x.quantiles, x.fractions, x.targets, x.probabilities, kappa)

    def probability(self, x: Inputs, i: int, j: int, slip: str) -> Any:
        own = x.probabilities[i, j]
        return {"equal": 1 / 3, "both_means": own / 2}.get(slip, own)


class FractionLoss(Question):
    """`at_edges` is Z at the N - 1 inner edges, and `at_middles` at the N middles. Only gradients
    count: ∂W/∂τ on the inner edges, none on Z, and -args.fraction_ent_coef on the entropy."""

    function, leaves = "fraction_loss", ("inner_edges", "entropy", "at_middles")
    given = {
        "inner_edges": [[0.25, 0.5, 0.75], [0.1, 0.3, 0.8]],
        "entropy": [1.39, 1.22],
        "at_edges": [[1.0, 4, 9], [-2, 0, 5]],
        "at_middles": [[0.25, 2, 7, 12], [-3, -0.5, 1, 6]],
        "fraction_ent_coef": 0.1,
    }
    mistakes = causes(
        "sign",
        entropy_sign="the entropy is a penalty, and should be a bonus",
        no_entropy="the entropy bonus is left out",
        live="a gradient reaches the quantiles: this loss should move only the fractions",
        mean="the edges are averaged, and not summed",
    )

    def ask(self, script: Any, x: Inputs) -> Readings:
        edges = torch.cat([torch.zeros(2, 1), x.inner_edges, torch.ones(2, 1)], dim=1)
        widths = edges.detach().diff()
        fractions = script.Fractions(edges, edges.detach()[:, 1:] - widths / 2, widths, x.entropy)
        args = make_args(script, fraction_ent_coef=x.fraction_ent_coef)
        losses = script.fraction_loss(fractions, x.at_edges, x.at_middles, args)
        return x.gradients(shaped(losses, 2))

    def model(self, x: Inputs, slip: str) -> Readings:
        def slope(i: int, k: int) -> Tensor:
            return 2 * x.at_edges[i, k] - x.at_middles[i, k] - x.at_middles[i, k + 1]

        slopes = tabulate(slope, 2, 3) * {"sign": -1, "mean": 1 / 3}.get(slip, 1)
        distance = ((slopes if slip == "live" else slopes.detach()) * x.inner_edges).sum()
        bonus = {"entropy_sign": -1, "no_entropy": 0}.get(slip, 1) * x.fraction_ent_coef
        return x.gradients(distance - bonus * x.entropy.sum())


LESSONS: Lessons = {
    "iqn": [CosineEmbedding(), ImplicitQuantiles(), RiskValues()],
    "fqf": [Proposal(), WeightedQuantileLoss(), FractionLoss()],
}
