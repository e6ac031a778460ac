"""dqn, c51, qr_dqn, iqn, fqf and mdqn, against hand arithmetic and tasks with exact answers."""

import copy
import itertools
import math

from common.replay import Batch
from common.spaces import Scaler, Spec

import numpy as np
import pytest
import torch
import toy_envs
from helpers import (
    DISTRIBUTIONAL,
    PIXELS,
    QUANTILE,
    TWINS,
    VALUE,
    VECTORS,
    checkpoint,
    close,
    make_agent,
    make_args,
    mostly_slow,
    one_of,
    random_batch,
    random_obs,
    same_weights,
    scripts,
    train,
    train_briefly,
)
from torch import nn, tensor

WITH_MAXIMUM = ("dqn", *DISTRIBUTIONAL)
MUNCHAUSEN = ("mdqn", "iqn", "fqf")
STATE = torch.eye(2)[:1]


def rigged(script, table, **flags):
    """An agent whose equally likely returns are table[state][action], for one-hot states."""
    table, algo = tensor(table, dtype=torch.float32), script.Args.algo
    states, actions, atoms = table.shape
    if algo == "c51":
        flags |= {"v_min": -20.0, "v_max": 20.0, "n_atoms": 81}
        table = (
            nn.functional.one_hot((2 * table + 40).long(), 81).float().mean(2).clamp(1e-20).log()
        )
    elif algo in QUANTILE:
        flags["num_quantiles"] = 64 if algo == "iqn" else atoms
    else:
        table = table.mean(2, keepdim=True)
    spec = Spec(obs_shape=(states,), num_actions=actions)
    agent, args = make_agent(script, spec, hidden_size=states, **flags)
    agent.table = nn.Parameter(table)
    agent.torso.forward = lambda obs: obs
    agent.head.forward = lambda features: agent.table[features.argmax(1)]

    def quantiles(features, fractions):
        index = (fractions * atoms).long().clamp(max=atoms - 1)[:, None]
        return agent.head(features).gather(2, index.expand(len(features), actions, -1))

    agent.quantiles = quantiles
    return agent, args


def steps(rewards, discounts, weights=None):
    """Action 0, from state 0 to state 1."""
    size = len(rewards)
    obs, next_obs = torch.eye(2)[:, None].expand(2, size, 2)
    weights = torch.ones(size) if weights is None else tensor(weights)
    actions = torch.zeros(size, dtype=torch.long)
    return Batch(obs, actions, tensor(rewards), tensor(discounts), next_obs, weights, actions)


def target_returns(script, agent, target, batch, args):
    """The different returns that the first step's target holds."""
    targets = script.compute_targets(agent, target, batch, args)
    if args.algo == "c51":
        return agent.atoms[targets[0] > 1e-4]
    return (targets[0] if args.algo == "fqf" else targets)[0].unique()


def as_seen_by(script, returns):
    returns = tensor(returns, dtype=torch.float32)
    return returns.unique() if script.Args.algo in DISTRIBUTIONAL else returns.mean()[None]


@scripts(*WITH_MAXIMUM)
def test_the_best_next_action_is_chosen_by_its_mean(script):
    agent, args = rigged(script, [[[0, 0]] * 3, [[0, 10], [4, 4], [1, 1]]])
    returns = target_returns(script, agent, agent, steps([0.0], [1.0]), args)
    close(returns, as_seen_by(script, [0, 10]), "the best action is taken per quantile")


@scripts(*WITH_MAXIMUM)
@pytest.mark.parametrize("double, expected", [(False, [3, 5]), (True, [1, 2])])
def test_double_lets_the_online_network_choose_and_the_target_value(script, double, expected):
    agent, args = rigged(script, [[[0, 0]] * 3, [[9, 9], [1, 1], [0, 0]]], double=double)
    target, _ = rigged(script, [[[0, 0]] * 3, [[0, 2], [4, 8], [1, 1]]])
    returns = target_returns(script, agent, target, steps([1.0], [0.5]), args)
    close(returns, as_seen_by(script, expected), "the wrong network picks or values the action")


@scripts(*VALUE)
def test_a_terminal_step_does_not_bootstrap(script):
    agent, args = rigged(script, [[[9, 9], [0, 0], [0, 0]], [[4, 8]] * 3])
    returns = target_returns(script, agent, agent, steps([3.0], [0.0]), args)
    close(returns, [3], "the target uses γ, not each step's own discount")


@scripts(*VALUE)
def test_weights_scale_each_steps_loss_and_never_its_priority(script):
    flags = {"kappa": 1.0} if hasattr(script.Args, "kappa") else {}
    agent, args = rigged(script, [[[1, 1], [0, 0], [0, 0]], [[0, 0]] * 3], **flags)

    def loss(weights):
        torch.manual_seed(0)
        return script.compute_loss(agent, agent, steps([3.0, -5.0], [0.0, 0.0], weights), args)

    (first, priorities, _), (second, *_) = loss([1.0, 0.0]), loss([0.0, 1.0])
    mixed, mixed_priorities, _ = loss([0.25, 1.0])
    close(mixed, 0.25 * first + second, "the loss is not a weighted mean")
    close(mixed_priorities, priorities, "priorities are multiplied by the weights")
    assert priorities.shape == (2,) and (priorities > 0).all(), "priorities are signed"
    if args.algo in ("dqn", "mdqn"):  # Huber losses of 1.5 and 5.5
        close(first, 0.75, "[batch] weights broadcast against [batch, 1] losses")
        close(priorities, [2, 6], "the priority is not the absolute TD error")
    else:  # the two priorities are the two losses
        bonus = getattr(args, "fraction_ent_coef", 0) * math.log(2)
        close(first, (priorities[0] - bonus) / 2, "weights broadcast against the losses")


@scripts(*DISTRIBUTIONAL)
def test_errors_of_opposite_sign_do_not_cancel_in_a_priority(script):
    flags = {"kappa": 1.0} if hasattr(script.Args, "kappa") else {}
    agent, args = rigged(script, [[[0, 0]] * 3, [[-1, 1]] * 3], **flags)
    priorities = script.compute_loss(agent, agent, steps([0.0], [1.0]), args)[1]
    assert priorities > 0.1, "Likely mistake: the priority is the mean of signed errors"


@scripts(*VALUE)
def test_no_gradient_flows_through_the_target(script):
    agent, args = rigged(script, [[[1, 1], [0, 0], [0, 0]], [[2, 2], [0, 0], [0, 0]]])
    script.compute_loss(agent, agent, steps([1.0], [0.5]), args)[0].backward()
    gradient = agent.table.grad.abs().sum(2)
    assert gradient[0, 0] > 0, "Likely mistake: the prediction is detached"
    close(gradient.flatten()[1:], torch.zeros(5), "the target is not under torch.no_grad")


@scripts("c51")
@pytest.mark.parametrize(
    "reward, gamma, expected",
    [
        (0, 0.5, [0.1, 0.75, 0.15]),
        (0, 0, [0, 1, 0]),
        (5, 0.5, [0, 0, 1]),
        (0.25, 0.5, [0.05, 0.6, 0.35]),
    ],
)
def test_projection_keeps_all_the_mass(script, reward, gamma, expected):
    atoms = tensor([-1.0, 0, 1])
    projected = script.project(reward + gamma * atoms[None], tensor([[0.2, 0.5, 0.3]]), atoms)
    close(projected, [expected], "mass that lands on an atom is lost or doubled")


@scripts("c51")
@pytest.mark.parametrize("low, high, count", [(0, 1, 62), (-10, 10, 124)])
def test_projection_never_rounds_past_the_last_atom(script, low, high, count):
    atoms, even = torch.linspace(low, high, count), torch.full((1, count), 1 / count)
    projected = script.project(torch.full((1, count), float(high)), even, atoms)
    close(projected[0, -1], 1, "the upper index is not clamped")


@scripts(*QUANTILE)
@pytest.mark.parametrize(
    "targets, kappa, expected",
    [([0.5, 2, 3], 1, 0.854167), ([0.5, 3], 1, 0.90625), ([0.5, 3], 0, 1.25), ([3], 2, 1.25)],
)
def test_quantile_loss_sums_over_predictions_and_averages_targets(script, targets, kappa, expected):
    inputs = [tensor([[0.0, 1]]), tensor([[0.25, 0.75]]), tensor([targets], dtype=torch.float32)]
    if script.Args.algo == "fqf":
        inputs.append(torch.full((1, len(targets)), 1 / len(targets)))
    close(script.quantile_loss(*inputs, kappa), [expected], "axes swapped, or τ on the wrong side")


@scripts("fqf")
def test_targets_count_by_their_probability(script):
    inputs = tensor([[0.0]]), tensor([[0.5]]), tensor([[2.0, 10]]), tensor([[0.75, 0.25]])
    close(script.quantile_loss(*inputs, 0), [2], "uneven stairs are weighed evenly")


@scripts("fqf")
def test_the_fraction_gradient_is_the_wasserstein_distances(script):
    fractions = script.make_fractions(torch.zeros(1, 2, requires_grad=True))
    close(fractions.edges, [[0, 0.5, 1]], "the edges don't run from 0 to 1")
    at_edges, at_middles = fractions.edges[:, 1:-1] ** 2, fractions.middles**2
    loss = script.fraction_loss(fractions, at_edges, at_middles, make_args(script))
    slopes = torch.autograd.grad(loss.sum(), fractions.edges)[0]
    close(slopes, [[0, -0.125, 0]], "not 2 Z(τ) - Z(τ̂ left) - Z(τ̂ right), or not detached")


@scripts("fqf")
def test_the_entropy_bonus_evens_the_fractions_once(script):
    logits = tensor([[1.0, 0]], requires_grad=True)
    fractions, args = script.make_fractions(logits), make_args(script, fraction_ent_coef=2.0)
    close(fractions.entropy, [0.582203], "the entropy is not -Σ w log w")
    script.fraction_loss(fractions, torch.zeros(1, 1), torch.zeros(1, 2), args).backward()
    close(logits.grad, [[0.3932, -0.3932]], "the bonus has the wrong sign or size", 1e-4)


@scripts("fqf")
@pytest.mark.parametrize("silenced", ["quantile_loss", "fraction_loss"])
def test_each_of_the_two_losses_reaches_only_its_own_network(script, silenced, monkeypatch):
    agent, args = make_agent(script)
    nn.init.normal_(agent.proposal.weight, std=0.1)
    monkeypatch.setattr(script, silenced, lambda *_: torch.zeros(5))
    script.compute_loss(agent, agent, random_batch(VECTORS), args)[0].backward()
    moved = {n for n, w in agent.named_parameters() if w.grad is not None and w.grad.any()}
    own = {n for n, _ in agent.named_parameters() if ("proposal" in n) == ("quantile" in silenced)}
    assert moved == own, "Likely mistake: features or fractions are not detached"


@scripts(*MUNCHAUSEN)
@pytest.mark.parametrize(
    "now, later, expected",
    [([1, 1.5], [1, 2], 1.53), ([0, 10], [0, -10], -0.9), ([1, 1.5], [2, 2], 1.550586)],
)
def test_munchausen_targets(script, now, later, expected):
    flags = {} if script.Args.algo == "mdqn" else {"munchausen": True}
    target, args = rigged(script, [[[q] * 3 for q in now], [[q] * 3 for q in later]], **flags)
    agent, _ = rigged(script, [[[7] * 3, [0] * 3]] * 2)
    returns = target_returns(script, agent, target, steps([0.0], [0.99]), args)
    close(returns, [expected], "τ for α, no τ, no clip, a hard maximum, or the online network")


@scripts("iqn", "fqf")
def test_munchausens_policy_comes_from_the_means(script):
    agent, args = rigged(script, [[[9, 9], [0, 0]], [[0, 2], [1, 5]]], munchausen=True)
    returns = target_returns(script, agent, agent, steps([0.0], [1.0]), args)
    close(returns, [1, 5], "the softmax is taken per quantile, or without τ")


@scripts("iqn")
def test_risk_aversion_picks_the_next_action_too(script):
    agent, args = rigged(script, [[[0, 0]] * 3, [[0, 10], [4, 4], [1, 1]]], cvar=0.25)
    returns = target_returns(script, agent, agent, steps([0.0], [1.0]), args)
    close(returns, [4], "the target's action is risk-neutral")


@scripts(*VALUE)
def test_dueling_centres_each_rows_advantages(script):
    head = script.Head(3, 2, 1, make_args(script, dueling=True))
    head.action_stream.forward = lambda _: tensor([[1.0, 3], [10, 30], [0, 0]])
    head.state_stream.forward = lambda _: tensor([[0.0], [0], [5]])
    close(head(None)[..., 0], [[-1, 1], [-10, 10], [5, 5]], "the mean is over the wrong axis")


@scripts("iqn", "fqf")
def test_each_state_is_paired_with_its_own_fractions(script):
    agent, _ = make_agent(script, dueling=True)
    features, fractions = agent.features(random_obs(VECTORS)), torch.rand(5, 7)
    rows = [agent.quantiles(features[[i]], fractions[[i]]) for i in range(5)]
    close(agent.quantiles(features, fractions), torch.cat(rows), "a reshape mixes up the rows")


@scripts(*VALUE)
def test_the_agents_methods_agree_and_repeat(script):
    spec = Spec(obs_shape=(6,), num_actions=3, first_action=-1)
    agent, obs = make_agent(script, spec, noisy=True)[0].eval(), random_obs(spec)
    values = agent.q_values(obs)
    script.resample_noise(agent)
    close(agent.q_values(obs), values, "evaluation draws noise or fractions", 0)
    close(agent.act(obs), values.argmax(1) - 1, "Discrete's start is ignored")
    if script.Args.algo in DISTRIBUTIONAL:
        returns, probabilities = agent.distribution(obs)
        close(probabilities.sum(2), torch.ones(5, 3), "probabilities don't sum to 1")
        close((returns * probabilities).sum(2), values, "Q is not the distribution's mean")


@scripts(*VALUE)
def test_noise_starts_at_the_papers_size(script):
    layer = script.NoisyLinear(100, 7)
    close(layer.weight_sigma, torch.full((7, 100), 0.05), "σ is not 0.5 / √inputs")
    close(layer.bias_sigma, torch.full((7,), 0.05), "σ is not 0.5 / √inputs")


@scripts(*VALUE)
def test_noise_is_drawn_once_for_each_update_and_network(script):
    agent, args = make_agent(script, noisy=True, learning_rate=0.0)
    target, draws = copy.deepcopy(agent), []
    optimizers = script.make_optimizers(agent, args)
    for network in (agent, target):
        layer = network.head.action_stream[-1]
        layer.register_forward_hook(lambda layer, *_: draws.append(tuple(layer.noise.tolist())))
    for _ in range(2):
        script.update(agent, target, optimizers, random_batch(VECTORS), args)
    assert len(set(draws)) == 4, "Likely mistake: noise is stale, shared, or redrawn mid-update"


@scripts(*VALUE)
def test_noise_replaces_epsilon_after_the_warm_up(script):
    agent, args = make_agent(script, noisy=True, learning_starts=10)
    assert [script.epsilon_at(step, args) for step in (9, 10)] == [1, 0]
    obs = random_obs(VECTORS, 1)
    chosen = {int(script.explore(agent, obs, 0.0, args)) for _ in range(100)}
    assert len(chosen) > 1, "Likely mistake: acting never redraws the noise"


@scripts(*VALUE)
def test_each_env_explores_apart(script):
    agent, args = rigged(script, [[[9], [0], [0]]] * 2)
    actions = script.explore(agent, torch.eye(2)[[0] * 6000], 0.3, args)
    close(actions.bincount() / 6000, [0.8, 0.1, 0.1], "one ε draw serves every env", 0.02)


@scripts(*VALUE)
def test_every_mix_of_flags_takes_a_finite_update(script):
    names = [n for n in ("double", "dueling", "noisy", "munchausen") if hasattr(script.Args, n)]
    for switches in itertools.product([False, True], repeat=len(names)):
        flags = dict(zip(names, switches, strict=True))
        if flags.get("double") and flags.get("munchausen"):
            continue
        spec = PIXELS if flags["dueling"] and flags["noisy"] else VECTORS
        agent, args = make_agent(script, spec, hidden_size=16, **flags)
        target, optimizers = copy.deepcopy(agent), script.make_optimizers(agent, args)
        priorities, _ = script.update(agent, target, optimizers, random_batch(spec), args)
        assert priorities.isfinite().all(), flags
        assert all(weight.isfinite().all() for weight in agent.parameters()), flags
        assert not same_weights(agent.state_dict(), target.state_dict()), flags


@scripts(*VALUE)
@pytest.mark.parametrize("dueling", [False, True])
def test_the_small_network_starts_with_no_opinion_and_every_layer_learns(script, dueling):
    args = make_args(script, PIXELS, dueling=dueling, weight_decay=0.0, precision="float32")
    agent = script.Agent(PIXELS, args)
    values = agent.q_values(random_obs(PIXELS))
    close(values, values[0, 0].expand_as(values), "output weights do not start at zero")
    target, optimizers = copy.deepcopy(agent), script.make_optimizers(agent, args)
    for _ in range(2):  # the first update reaches the output layers alone
        script.update(agent, target, optimizers, random_batch(PIXELS), args)
    for (name, new), old in zip(agent.named_parameters(), target.parameters(), strict=True):
        assert not torch.equal(new, old), name


@scripts(*one_of("dqn", "mdqn"), *DISTRIBUTIONAL)
def test_an_agent_that_has_seen_no_reward_does_not_keep_to_its_first_action(script):
    args = make_args(
        script, PIXELS, dueling=script.Args.algo in ("c51", "fqf"), precision="float32"
    )
    agent = script.Agent(PIXELS, args)
    target, optimizers = copy.deepcopy(agent), script.make_optimizers(agent, args)
    agent.reward_scaler.update(torch.zeros(16))
    played = set()
    for _ in range(10):
        batch = random_batch(PIXELS)
        batch.rewards.zero_()
        script.update(agent, target, optimizers, batch, args)
        played.update(script.explore(agent, batch.obs, 0.0, args).tolist())
    assert len(played) > 1, "Likely mistake: values of exactly 0 have no error, so they stay tied"


@scripts(*one_of("dqn", "c51", "qr_dqn", "iqn", "mdqn"), "fqf")
def test_a_larger_adam_epsilon_keeps_the_head_alive_until_a_reward_comes(script):
    args = make_args(script, PIXELS, optimizer_eps=1e-4, precision="float32")
    agent = script.Agent(PIXELS, args)
    target, optimizers = copy.deepcopy(agent), script.make_optimizers(agent, args)
    batch = random_batch(PIXELS, size=8)
    batch.rewards.zero_()
    for _ in range(50):
        script.update(agent, target, optimizers, batch, args)
    seen = []
    agent.head.action_stream[0].register_forward_hook(
        lambda layer, inputs, output: seen.append(output)
    )
    agent.q_values(batch.obs)
    firing = (seen[0].flatten(0, -2) > 0).any(0).float().mean()
    assert firing > 0.6, "Likely mistake: the optimiser doesn't get `optimizer_eps`"


@scripts(*VALUE)
@pytest.mark.parametrize("frames, expected", [([1, 1], 2), ([1, -1], -4), ([1, 0], -1)])
def test_the_first_convolution_doubles_motion_and_halves_the_rest(script, frames, expected):
    conv = script.MotionConv(2, 1, 1, bias=False)
    conv.weight.data = torch.tensor([1.0, 3.0]).view(1, 2, 1, 1)  # plain: 4, -2 and 1
    output = conv(torch.tensor(frames).float().view(1, 2, 1, 1))
    close(output.item(), expected, "the mean is not over the frames")


@scripts(*one_of(*VALUE))
@pytest.mark.parametrize(
    "network, stack, places", [("small", 4, [0]), ("small", 1, []), ("nature", 4, [])]
)
def test_only_the_small_network_on_stacked_frames_looks_for_motion(script, network, stack, places):
    spec = Spec(obs_shape=(4, 40, 44), num_actions=3, stack=stack)
    layers = script.make_torso(Scaler(spec), make_args(script, spec, network=network))[0]
    assert [i for i, layer in enumerate(layers) if type(layer) is script.MotionConv] == places


@scripts(*one_of(*VALUE), "ddpg", *one_of(*TWINS))
def test_a_new_nature_network_passes_on_what_differs_between_images(script):
    """He et al. 2015: a gain of √2 undoes each ReLU. torch's default leaves 0.04."""
    spec = Spec(obs_shape=(4, 40, 44), num_actions=3)
    images = torch.randn(64, *spec.obs_shape)
    torso, _ = script.make_torso(Scaler(spec), make_args(script, spec, network="nature"))
    features = torso(images)
    assert 0.3 < features.std(0).mean() < 1


@scripts(*VALUE)
def test_a_new_nature_head_has_no_opinion(script):
    stream = script.make_stream(256, 3, make_args(script, PIXELS, network="nature", hidden_size=64))
    features = torch.randn(256, 256)
    close(stream(features), torch.zeros(256, 3), "an output layer starts with an opinion")


@scripts(*VALUE)
def test_the_default_network_halves_an_image_of_class_ids_and_keeps_them_apart(script):
    spec = Spec(obs_shape=(1, 84, 84), num_actions=4)
    scaler = make_agent(script, spec)[0].scaler
    images = torch.arange(4, dtype=torch.uint8).view(4, 1, 1, 1).expand(4, *spec.obs_shape)
    close(scaler.shrink(images), images[..., :42, :42], "the lowest two bits are dropped")


def learn(script, env, env_kwargs=None, updates=500, **flags):
    """Learn from random play."""
    usual = {"total_timesteps": 16 * updates, "num_envs": 16, "train_frequency": 16}
    usual |= {"hidden_size": 32, "batch_size": 64, "buffer_size": 50_000, "learning_rate": 1e-2}
    usual |= {"end_e": 1.0, "target_network_frequency": 320, "eval_every": 0}
    train(script, env_id=f"toy_envs:{env}-v0", env_kwargs=env_kwargs or {}, **usual | flags)
    return script.load("run")


def grid(script, low, high):
    return {"v_min": low, "v_max": high} if script.Args.algo == "c51" else {}


@scripts(*mostly_slow(*one_of(*WITH_MAXIMUM), "mdqn"))
def test_q_values_match_a_small_mdps_exact_ones(script):
    flags = grid(script, -4.0, 4.0) or {"kappa": 20.0}  # squared errors settle soonest
    flags |= {"munchausen_clip": 1.0} if script.Args.algo == "mdqn" else {}
    agent = learn(script, "Chain", gamma=0.5, per=True, **flags)
    exact = torch.tensor([[1, 0.5], [0, 1], [-1, 2]])
    if script.Args.algo == "mdqn":  # the worse action sinks by α times the clip
        exact -= 0.9 * (exact < exact.amax(1, keepdim=True))
    close(agent.q_values(torch.eye(3)), exact, "the loop feeds the loss the wrong things", 0.06)


@scripts(*one_of(*VALUE))
def test_values_bootstrap_through_a_time_limit(script):
    # Nothing ever ends but the clock, so every state is worth 1 / (1 - γ). State 2 is never left.
    flags = {"munchausen_temperature": 1e-3} if script.Args.algo == "mdqn" else {}
    agent = learn(
        script,
        "Counter",
        {"length": 5},
        300,
        gamma=0.5,
        n_step=3,
        **flags,
        **grid(script, 0.0, 4.0),
    )
    values = agent.q_values(torch.tensor([[3.0], [4.0]])).amax(1)
    close(values, [2, 2], "a time limit is treated as terminal", 0.1)


@scripts(*one_of(*VALUE))
def test_an_image_of_class_ids_is_learned_by_the_default_network(script):
    flags = {"total_timesteps": 1600, "num_envs": 8, "hidden_size": 64, "batch_size": 16}
    train(script, env_id="toy_envs:ClassIds-v0", precision="float32", end_e=1.0, **flags)
    assert checkpoint()["args"]["network"] == "tiny"
    images = torch.from_numpy(np.stack([toy_envs.ClassIds.image(x) for x in range(4)]))
    close(script.load("run").act(images[:, None]), [0, 1, 2, 3], "small ids are rounded to zero")


@pytest.mark.slow
@scripts(*DISTRIBUTIONAL)
def test_a_two_peaked_return_is_recovered_through_a_bootstrap(script):
    flags = grid(script, -10.0, 10.0) or {"kappa": 0.05}
    arms = {"arms": [[-4.0, 8.0], [-10.0]], "delay": 1}
    agent = learn(script, "Bandit", arms, 300, gamma=0.5, **flags)
    returns, probabilities = (part[0, 0] for part in agent.distribution(torch.eye(2)[1:]))
    masses = [probabilities[(returns - peak).abs() < 1].sum().item() for peak in (-2, 4)]
    close(masses, [0.5, 0.5], "the distribution collapses toward its mean", 0.15)


@pytest.mark.slow
@scripts("iqn")
@pytest.mark.parametrize("cvar, arm", [(1.0, 0), (0.25, 1)])
def test_the_risk_averse_agent_takes_the_safe_arm(script, cvar, arm):
    agent = learn(script, "Bandit", {"arms": [[-5.0, 15.0], [1.0]]}, 150, cvar=cvar)
    assert agent.act(STATE) == arm, "Likely mistake: CVaR averages the wrong fractions"


@pytest.mark.slow
@scripts("fqf")
def test_learned_fractions_beat_even_ones_on_a_skewed_reward(script):
    fractions = (torch.arange(1000) + 0.5) / 1000
    scale = 1000  # far above κ
    truth = scale * fractions**6  # the quantile function
    flags = {"hidden_size": 128, "learning_rate": 1e-3, "num_quantiles": 8, "kappa": 20.0}
    agent = learn(script, "Bandit", {"arms": [truth.tolist()]}, 1000, **flags)

    def distance(returns, widths):
        stairs = torch.searchsorted(widths.cumsum(0)[:-1], fractions)
        return (returns[stairs] - truth).abs().mean()

    returns, widths = (part[0, 0] for part in agent.distribution(STATE))
    count = len(widths)
    best_even = distance(
        scale * ((torch.arange(count) + 0.5) / count) ** 6, torch.ones(count) / count
    )
    assert widths[:4].sum() > 0.65, "Likely mistake: the fractions stay, or move the wrong way"
    assert distance(returns, widths) < best_even


@pytest.mark.slow
@scripts(*one_of(*QUANTILE, "dqn", "c51"))
def test_the_defaults_learn_a_lotterys_mean_and_chance(script):
    flags = {"env_id": "toy_envs:Bandit-v0", "env_kwargs": {"arms": [[30.0, 0, 0, 0, 0]]}}
    script.train(script.Args(**flags, total_timesteps=20_000, run_dir="run", device="cpu"))
    agent = script.load("run")
    close(agent.q_values(STATE), [[6]], "κ is so wide that quantiles become expectiles", 1)
    if hasattr(agent, "distribution"):
        returns, probabilities = agent.distribution(STATE)
        close(probabilities[returns > 15].sum(), 0.2, "too few quantiles", 0.05)


@scripts(*one_of(*VALUE), "fqf")
def test_weight_decay_leaves_the_noise_alone(script):
    agent, args = make_agent(script, noisy=True, weight_decay=0.5, learning_rate=1.0)
    before = copy.deepcopy(agent)
    for weight in agent.parameters():
        weight.grad = torch.zeros_like(weight)
    script.make_optimizers(agent, args)["optimizer"].step()
    for (name, weight), old in zip(agent.named_parameters(), before.parameters(), strict=True):
        kept = 1 if "sigma" in name or "proposal" in name else 0.5
        close(weight, kept * old, f"σ decays, or {name} doesn't")


@scripts("c51")
@pytest.mark.parametrize(
    "ends, atoms",
    [
        ({}, [-9, 0, 9]),
        ({"v_min": 1.0}, [1, 5.5, 10]),
        ({"v_min": -2.0, "v_max": 0.0}, [-2, -1, 0]),
    ],
)
def test_an_end_of_the_grid_that_no_flag_fixes_follows_the_largest_return(script, ends, atoms):
    agent, _ = make_agent(script, n_atoms=3, gamma=0.5, **ends)
    agent.reward_scaler.update(torch.tensor([[-4.0], [-4]]), torch.zeros(2, 1, dtype=torch.bool))
    close(agent.atoms, atoms, "it is not 1.5 times the size of -4 - 4 γ")


@scripts(*VALUE)
def test_the_recency_flag_reaches_the_replay(script, monkeypatch):
    made, make = [], script.Replay.from_flags

    def from_flags(*given, **options):
        made.append(make(*given, **options))
        return made[-1]

    monkeypatch.setattr(script.Replay, "from_flags", from_flags)
    train_briefly(script, recency=123)
    assert [replay._recency for replay in made] == [123]
