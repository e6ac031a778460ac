"""ddpg, td3 and sac, against hand arithmetic and tasks with exact answers."""

import copy
import math

from common.replay import Batch

import pytest
import torch
from helpers import (
    BOX_VECTORS,
    CONTINUOUS,
    TWINS,
    checkpoint,
    close,
    make_agent,
    make_args,
    mostly_slow,
    one_of,
    random_batch,
    same_weights,
    scripts,
    train,
    train_briefly,
)
from torch import nn, tensor
from torch.distributions import Normal, TanhTransform, TransformedDistribution

STATE = torch.eye(2)[:1]


@scripts(*CONTINUOUS, "her", "maddpg")
def test_an_output_of_zero_is_the_middle_of_the_bounds(script):
    agent, _ = make_agent(script, BOX_VECTORS)
    actions = agent.to_env(tensor([[0.0, 0], [-1, 1], [1, -1]]))
    close(actions, [[5, 1], [0, 3], [10, -1]], "the bounds are taken to be symmetric")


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


@scripts("ddpg", "td3", "maddpg")
def test_ou_noise_persists_within_an_episode_only(script, monkeypatch):
    drifted = script.next_noise(
        torch.full((8000, 2), 10.0), make_args(script, BOX_VECTORS, noise="ou")
    )
    close(drifted.mean(), 8.5, "θ is not 0.15", 0.05)
    seen = []
    monkeypatch.setattr(script, "next_noise", lambda x, _: seen.append(x[0, 0].item()) or x + 1)
    train_briefly(script, env_kwargs={"length": 3}, noise="ou")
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


@scripts("ddpg")
def test_the_critic_stays_curved_in_the_action_however_large_its_features(script):
    agent, _ = make_agent(script, BOX_VECTORS)
    torch.nn.init.constant_(agent.critic.hidden[0].bias, 100)
    low, middle, high = agent.value(torch.zeros(3, 6), torch.tensor([[-9.0] * 2, [0, 0], [9, 9]]))
    assert abs(low + high - 2 * middle) > 1e-4, "Likely mistake: every hidden unit is always on"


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
    agent, args = make_agent(script, BOX_VECTORS, agreement=False)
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
    train_briefly(script, policy_frequency=3, train_frequency=2)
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
    agent.sample = lambda obs, noise: (tensor([[4.0, 9]]), tensor([-1.0]))
    target.values = lambda obs, actions: actions
    close(script.compute_targets(agent, target, steps(), args), [4.78], "the entropy's sign")


@scripts(*TWINS)
@pytest.mark.parametrize("agreement, weights", [(True, [1, 1 / 9]), (False, [1, 1])])
def test_the_critics_agreement_and_not_the_target_weighs_a_transition(
    script, agreement, weights, monkeypatch
):
    agent, args = make_agent(script, BOX_VECTORS, agreement=agreement)
    agent.values = lambda obs, actions: tensor([[0.0, 0], [0, 2]])
    batch = steps()._replace(weights=torch.ones(2))
    for y in (1.0, 50.0):
        monkeypatch.setattr(script, "compute_targets", lambda *_, y=y: torch.full((2,), y))
        expected = (weights[0] * 2 * y**2 + weights[1] * (y**2 + (y - 2) ** 2)) / 2
        close(script.critic_loss(agent, agent, batch, args)[0], expected, "a biased weight", 1e-3)


@scripts("sac")
def test_the_actor_climbs_the_lower_critic_through_its_sample(script):
    agent, _ = make_agent(script, BOX_VECTORS, alpha=0.2)
    drawn = tensor([[4.0, 9]], requires_grad=True), tensor([-1.0], requires_grad=True)
    assert all(part.requires_grad for part in agent.sample(torch.zeros(1, 6), torch.ones(1, 2)))
    agent.sample, agent.values = lambda obs, noise: drawn, lambda obs, actions: actions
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
@pytest.mark.parametrize("kind, correlation", [("ou", 0.6), ("gaussian", 0)])
def test_by_default_it_samples_the_policy_itself_and_has_one_step_targets(
    script, kind, correlation
):
    args, last = make_args(script, BOX_VECTORS, noise=kind), torch.randn(20_000)
    noise = script.next_noise(last, args)
    close(noise.std(), 1, "exploration is wider or narrower than π", 0.02)
    close((noise * last).mean(), correlation, "the drift", 0.02)
    assert args.n_step == 1


@scripts("sac")
def test_there_is_no_target_actor(script):
    train_briefly(script)
    assert not [name for name in checkpoint()["parts"]["target"] if name.startswith("actor")]


@scripts("sac")
def test_acting_scales_the_given_noise_by_the_policys_own_spread(script):
    agent, args = make_agent(script, BOX_VECTORS, learning_starts=0)
    agent.actor.forward = lambda obs: tensor([[0.5, 0, 0, 99]])  # log σ is -1.5 and 2
    actions = script.explore(agent, torch.zeros(1, 6), tensor([[2.0, -0.1]]), 1, args)
    close(actions.atanh(), [[0.94626, -0.73891]], "acting draws noise of its own", 1e-4)


@scripts("sac")
def test_init_from_takes_the_runs_alpha_unless_one_is_given(script):
    train_briefly(script, "first", alpha_learning_rate=0.05)
    train_briefly(script, "given", init_from="first", alpha=5.0, alpha_learning_rate=0.0)
    learned = script.load("first").log_alpha.exp()
    assert abs(learned - 0.01) > 1e-4
    for source, expected in [("first", learned), ("given", 0.01)]:  # whose α has other units
        train_briefly(script, f"{source}+", init_from=source, alpha_learning_rate=0.0)
        close(script.load(f"{source}+").log_alpha.exp(), expected, f"α is not that of {source}")
    close(script.load("given").log_alpha.exp(), 5, "α is not the one given")


@scripts(*mostly_slow("sac", *one_of("td3", "ddpg")))
def test_the_actor_finds_the_best_action_in_asymmetric_bounds(script):
    flags = {"num_envs": 16, "learning_rate": 1e-2, "total_timesteps": 4800, "hidden_size": 64}
    flags |= {"learning_starts": 1000, "train_frequency": 16, "batch_size": 64}
    train(script, env_id="toy_envs:Aim-v0", **flags)
    close(script.load("run").act(STATE), [[7, 0]], "a sign, or the actions' scale", 0.5)


@pytest.mark.slow
@scripts(*one_of(*CONTINUOUS))
def test_the_default_actor_is_not_pinned_to_a_corner_of_its_bounds(script):
    flags = {"total_timesteps": 16_000, "eval_every": 0, "eval_episodes": 1, "device": "cpu"}
    assert script.train(script.Args(env_id="toy_envs:Corner-v0", **flags))["eval_return"] > 0.9
