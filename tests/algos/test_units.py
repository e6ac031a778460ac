"""Under a default preset, the units of rewards and features change nothing."""

import random

import pytest
import torch
from helpers import ALL, VALUE, checkpoint, close, flags_of, needs_box, one_of, scripts, train
from toy_envs import Measured


def play(script, folder, env_kwargs, **flags):
    """Every action of a short run, evaluation's included, and the agent that it ends with."""
    Measured.actions.clear()
    few = flags_of(script, update_epochs=1, num_minibatches=2, discriminator_updates=1)
    few |= {} if flags.get("noisy") else flags_of(script, exploration_steps=40)
    env = {"env_id": "toy_envs:Measured-v0", "env_kwargs": env_kwargs | {"box": needs_box(script)}}
    train(script, folder, total_timesteps=128, **env, **few, **flags)
    return list(Measured.actions), script.load(folder)


def check_units(script, env_kwargs, **flags):
    """Powers of two multiply without rounding, so the two runs must agree to the last bit."""
    powers = random.Random(f"{script.Args.algo} {env_kwargs} {flags}")
    reward, *features = (2.0**x for x in powers.sample([-12, 12, *range(-11, -5), 7, 9, 11], 4))
    actions, agent = play(script, "plain", env_kwargs, **flags)
    units = {"reward": reward, "features": features}
    scaled_actions, scaled = play(script, "scaled", env_kwargs | units, **flags)
    assert len({tuple(action) for action in actions}) > 1 and scaled_actions == actions
    for (name, weight), other in zip(agent.named_parameters(), scaled.parameters(), strict=True):
        assert torch.equal(weight, other), name
    if not env_kwargs.get("pixels"):
        obs = torch.randn(5, 3)
        if hasattr(agent, "q_values") and script.Args.algo != "acer":
            values = scaled.q_values(obs * torch.tensor(features)) / reward
            close(values, agent.q_values(obs), "values are not in the env's units")
        if hasattr(agent, "distribution"):
            returns = scaled.distribution(obs * torch.tensor(features))[0] / reward
            close(returns, agent.distribution(obs)[0], "returns are not in the env's units")


@scripts(*ALL)
def test_a_run_takes_the_same_actions_in_any_units(script):
    check_units(script, {})


@scripts(*one_of("fqf", "iqn"), "c51", "sac", "pqn", "ppo")
def test_so_does_one_whose_first_reward_comes_late_with_every_extension(script):
    flags = flags_of(script, per=True, n_step=3, dueling=True, noisy=True, munchausen=True)
    check_units(script, {"quiet": 14}, **flags)


@scripts("dqn", "c51", "qr_dqn", "iqn", "fqf", "a2c")
def test_and_one_on_images(script):
    check_units(script, {"pixels": True})


@scripts(*one_of("qr_dqn", "iqn", "fqf", "dqn"), "mdqn", "c51", "sac")
def test_a_flag_that_is_given_is_in_the_envs_units(script):
    given = flags_of(script, kappa=0.25, v_min=-3.0, v_max=5.0, alpha=0.5, alpha_learning_rate=0)
    if script.Args.algo == "mdqn":
        given |= {"munchausen_temperature": 0.5, "munchausen_clip": 0.25}
    actions, _ = play(script, "plain", {}, **given)
    scaled_actions, _ = play(script, "scaled", {"reward": 64}, **{x: 64 * given[x] for x in given})
    close(scaled_actions, actions, "the flag is taken as a multiple of the scale", 1e-3)
    weights = [checkpoint(name)["parts"]["agent"] for name in ("plain", "scaled")]
    name = next(name for name in reversed(weights[0]) if name.endswith("weight"))
    close(weights[1][name], weights[0][name], "the flag is taken as a multiple of the scale")


def play_raised(script, constant, **env_kwargs):
    few = flags_of(script, update_epochs=1, num_minibatches=2, exploration_steps=40, n_step=2)
    env_kwargs |= {"constant": constant, "box": needs_box(script)}
    env = {"env_id": "toy_envs:Raised-v0", "env_kwargs": env_kwargs}
    train(script, str(constant), total_timesteps=128, num_envs=4, **env, **few)
    return script.load(str(constant))


@scripts(*(name for name in ALL if name not in ("gail", "her")))
def test_a_constant_in_the_rewards_of_equally_long_episodes_changes_only_the_values(script):
    low, high = (play_raised(script, constant) for constant in (-32, 64))
    obs = torch.randn(20, 3)
    close(high.reward_scaler.scale, low.reward_scaler.scale, "the constant is in the scale", 0.02)
    if high.reward_scaler.base:
        values = [getattr(agent, "q_values", None) or agent.values for agent in (low, high)]
        gaps = values[1](obs) - values[0](obs)
        close(gaps, torch.full_like(gaps, 96 / (1 - high.reward_scaler.gamma)), "not c/(1-γ)", 0.3)
    else:
        for (name, weight), other in zip(low.named_parameters(), high.parameters(), strict=True):
            close(weight, other, name, 1e-3)


@pytest.mark.slow
@scripts(*one_of("ppo", "a2c", "acktr", "acer"), *one_of(*VALUE))
def test_a_small_gain_on_top_of_a_constant_reward_is_found(script):
    env = {"env_id": "toy_envs:Cue-v0", "env_kwargs": {"base": 0.9, "gain": 0.05}}
    script.train(script.Args(**env, total_timesteps=16_000, eval_episodes=1, run_dir="run"))
    assert script.load("run").act(torch.eye(4)).tolist() == [0, 1, 2, 3]
