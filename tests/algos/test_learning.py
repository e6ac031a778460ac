"""Whole training runs on tasks whose exact answers are known."""

import pytest
import torch
from helpers import (
    BOX_VECTORS,
    CONTINUOUS,
    DISTRIBUTIONAL,
    POLICY,
    VALUE,
    close,
    flags_of,
    make_agent,
    mostly_slow,
    needs_box,
    quick_rates,
    scripts,
    train,
)

STATE = torch.eye(2)[:1]


def learn(script, env, env_kwargs=None, updates=500, **flags):
    """Learn from random play."""
    usual = {"total_timesteps": 16 * updates, "num_envs": 16, "train_frequency": 16}
    usual |= {"hidden_size": 32, "batch_size": 64, "buffer_size": 50_000, "learning_rate": 1e-2}
    usual |= {"end_e": 1.0, "target_network_frequency": 320, "eval_every": 0}
    train(script, env_id=f"toy_envs:{env}-v0", env_kwargs=env_kwargs or {}, **usual | flags)
    return script.load("run")


def grid(script, low, high):
    return {"v_min": low, "v_max": high} if script.Args.algo == "c51" else {}


@scripts(*VALUE)
def test_q_values_match_a_small_mdps_exact_ones(script):
    flags = grid(script, -4.0, 4.0) or {"kappa": 20.0}  # squared errors settle soonest
    agent = learn(script, "Chain", gamma=0.5, per=True, **flags)
    exact = torch.tensor([[1, 0.5], [0, 1], [-1, 2]])
    if script.Args.algo == "mdqn":  # the worse action sinks by α times the clip
        exact -= 0.9 * (exact < exact.amax(1, keepdim=True))
    close(agent.q_values(torch.eye(3)), exact, "the loop feeds the loss the wrong things", 0.06)


@scripts(*VALUE)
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


def learn_without_replay(script, env, env_kwargs=None, **flags):
    usual = {"total_timesteps": 12_000, "num_envs": 16, "hidden_size": 32, "gamma": 0.5}
    usual |= {"end_e": 1.0, "q_lambda": 0.0, "num_steps": 4, "num_minibatches": 1, "eval_every": 0}
    flags = flags_of(script, **usual | flags, learning_rate=1e-2, buffer_size=4000)
    train(script, env_id=f"toy_envs:{env}-v0", env_kwargs=env_kwargs or {}, **flags)
    return script.load("run")


@scripts("vqn", "vsarsa", "pqn")
def test_random_play_teaches_the_best_policys_values_or_for_sarsa_its_own(script):
    moving_on = [0.0625, 0.25, 2] if script.Args.algo == "vsarsa" else [0.5, 1, 2]
    exact = torch.tensor([[1, 0, -1], moving_on]).T
    values = learn_without_replay(script, "Chain").q_values(torch.eye(3))
    close(values, exact, "the next state is valued by the wrong action", 0.06)


@scripts("vqn", "vsarsa", "vac", "pqn", "acer")
def test_values_bootstrap_through_a_time_limit_in_the_other_loops(script):
    kwargs, obs = {"length": 5}, torch.tensor([[3.0], [4.0]])
    agent = learn_without_replay(script, "Counter", kwargs, norm_reward=False, q_lambda=0.7)
    if script.Args.algo == "acer":
        features = agent.features(obs)
        values = (agent.policy(features, obs) * agent.action_values(obs, features)).sum(1)
    else:
        values = agent.values(obs) if script.Args.algo == "vac" else agent.q_values(obs).amax(1)
    # They would be 1.5 and 1. The last state is never left, so its value is only extrapolated.
    assert (values > 1.7).all(), "Likely mistake: a time limit is treated as terminal"


@scripts(*DISTRIBUTIONAL)
def test_a_two_peaked_return_is_recovered_through_a_bootstrap(script):
    flags = grid(script, -10.0, 10.0) or {"kappa": 0.05}
    arms = {"arms": [[-4.0, 8.0], [-10.0]], "delay": 1}
    agent = learn(script, "Bandit", arms, gamma=0.5, **flags)
    returns, probabilities = (part[0, 0] for part in agent.distribution(torch.eye(2)[1:]))
    masses = [probabilities[(returns - peak).abs() < 1].sum().item() for peak in (-2, 4)]
    close(masses, [0.5, 0.5], "the distribution collapses toward its mean", 0.15)


@scripts("iqn")
@pytest.mark.parametrize("cvar, arm", [(1.0, 0), (0.25, 1)])
def test_the_risk_averse_agent_takes_the_safe_arm(script, cvar, arm):
    agent = learn(script, "Bandit", {"arms": [[-5.0, 15.0], [1.0]]}, 300, cvar=cvar)
    assert agent.act(STATE) == arm, "Likely mistake: CVaR averages the wrong fractions"


@pytest.mark.slow
@scripts("fqf")
def test_learned_fractions_beat_even_ones_on_a_skewed_reward(script):
    fractions = (torch.arange(1000) + 0.5) / 1000
    scale = 1000  # far above κ
    truth = scale * fractions**6  # the quantile function
    flags = {"hidden_size": 128, "learning_rate": 1e-3, "num_quantiles": 8, "kappa": 20.0}
    agent = learn(script, "Bandit", {"arms": [truth.tolist()]}, 1500, **flags)

    def distance(returns, widths):
        stairs = torch.searchsorted(widths.cumsum(0)[:-1], fractions)
        return (returns[stairs] - truth).abs().mean()

    returns, widths = (part[0, 0] for part in agent.distribution(STATE))
    count = len(widths)
    best_even = distance(
        scale * ((torch.arange(count) + 0.5) / count) ** 6, torch.ones(count) / count
    )
    assert widths[0] > 2 * widths[-1], "Likely mistake: the fractions don't move, or the wrong way"
    assert distance(returns, widths) < best_even


@scripts(*POLICY, "vac", "acer")
def test_the_policy_finds_a_small_mdps_best_actions(script):
    flags = {"total_timesteps": 6000, "num_envs": 16, "gamma": 0.5, "buffer_size": 6000}
    flags |= {"num_steps": 64 if script.Args.algo == "ppo" else 8, **quick_rates(script, 1e-2)}
    train(script, env_id="toy_envs:Chain-v0", **flags_of(script, **flags))
    close(script.load("run").act(torch.eye(3)), [0, 1, 1], "the advantage's sign, or γ")


@scripts("ddpg")
def test_the_critic_stays_curved_in_the_action_however_large_its_features(script):
    agent, _ = make_agent(script, BOX_VECTORS)
    torch.nn.init.constant_(agent.critic.hidden.bias, 100)
    low, middle, high = agent.value(torch.zeros(3, 6), torch.tensor([[-9.0] * 2, [0, 0], [9, 9]]))
    assert abs(low + high - 2 * middle) > 1e-4, "Likely mistake: every hidden unit is always on"


@scripts(*mostly_slow(*CONTINUOUS, *POLICY))
def test_the_policy_finds_the_best_action_in_asymmetric_bounds(script):
    flags = {"total_timesteps": 16_000, "num_envs": 16, "num_steps": 4}
    flags |= {**quick_rates(script, 2e-2), "eval_every": 0, "norm_obs": False}
    if script.Args.algo == "ppo":
        flags |= {"total_timesteps": 6000, "num_minibatches": 1, "update_epochs": 3}
    if needs_box(script):
        flags = {
            "num_envs": 16,
            "learning_rate": 1e-2,
            "total_timesteps": 8000,
            "learning_starts": 1000,
            "train_frequency": 16,
            "batch_size": 64,
            "hidden_size": 64,
        }
    train(script, env_id="toy_envs:Aim-v0", **flags)
    close(script.load("run").act(STATE), [[7, 0]], "a sign, or the actions' scale", 0.5)


@pytest.mark.slow
@scripts(*POLICY)
def test_the_default_policy_is_not_pinned_to_a_corner_of_its_bounds(script):
    flags = {"total_timesteps": 100_000, "eval_every": 0, "eval_episodes": 1, "device": "cpu"}
    assert script.train(script.Args(env_id="toy_envs:Corner-v0", **flags))["eval_return"] > 0.9


@pytest.mark.slow
@scripts(*CONTINUOUS)
def test_the_default_actor_is_not_pinned_to_a_corner_of_its_bounds(script):
    flags = {"total_timesteps": 16_000, "eval_every": 0, "eval_episodes": 1, "device": "cpu"}
    assert script.train(script.Args(env_id="toy_envs:Corner-v0", **flags))["eval_return"] > 0.9


@pytest.mark.slow
@scripts("dqn", *DISTRIBUTIONAL)
def test_the_defaults_learn_a_lotterys_mean_and_chance(script):
    flags = {"env_id": "toy_envs:Bandit-v0", "env_kwargs": {"arms": [[30.0, 0, 0, 0, 0]]}}
    script.train(script.Args(**flags, total_timesteps=20_000, run_dir="run", device="cpu"))
    agent = script.load("run")
    close(agent.q_values(STATE), [[6]], "κ is so wide that quantiles become expectiles", 1)
    if hasattr(agent, "distribution"):
        returns, probabilities = agent.distribution(STATE)
        close(probabilities[returns > 15].sum(), 0.2, "too few quantiles", 0.05)
