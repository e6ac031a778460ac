"""What a step holds, for any kind of env."""

from contextlib import closing

from common.envs import Envs

import pytest
import torch
from helpers import checkpoint, needs_box, scripts, train
from run_helpers import LOOPS, train_on


def first_action(obs):
    return torch.zeros(len(obs), dtype=torch.long)


@pytest.mark.parametrize("terminal", [False, True])
def test_a_step_holds_both_the_final_and_the_reset_observation(terminal):
    envs = Envs("toy_envs:Counter-v0", env_kwargs={"terminal": terminal})
    obs = envs.reset(seed=0)
    steps = [envs.step(first_action(obs)) for _ in range(3)]
    seen = [(s.next_obs.item(), s.obs.item(), s.terminal[0], s.done[0]) for s in steps]
    assert seen == [(1, 1, False, False), (2, 0, terminal, True), (1, 1, False, False)]
    assert steps[1].info == [{"count": 2}] and steps[1].episode_return == 2


@pytest.mark.parametrize("env_id", ["CartPole-v1", "ALE/Breakout-v5"])
def test_seeds_share_no_stream_and_repeat_at_any_thread_count(env_id):
    def streams(seed, threads):
        with closing(Envs(env_id, num_envs=2, threads=threads)) as envs:
            envs.reset(seed=seed)
            moves = [torch.full((2,), time % envs.spec.num_actions) for time in range(40)]
            played = torch.stack([envs.step(actions).obs for actions in moves], 1)
        return [stream.numpy().tobytes() for stream in played]

    first = streams(0, 1)
    assert len({*first, *streams(1, 1)}) == 4
    assert first == streams(0, 2)


def test_an_env_that_shares_a_games_name_is_gymnasiums():
    assert Envs("Blackjack-v1").spec.obs_shape == (32 + 11 + 2,)


@scripts(*LOOPS)
def test_a_discrete_spaces_start_is_respected(script):
    # The env asserts that each action is in its space.
    assert train(script, env_id="toy_envs:Counter-v0", env_kwargs={"start": -7})["eval_return"] == 2


@scripts(*LOOPS)
def test_ends_and_rewards_may_be_arrays_of_one(script):
    assert train_on(script, "ArrayEnds", total_timesteps=64)["eval_return"] == 5


@scripts(*LOOPS)
@pytest.mark.parametrize("poison", ["observation", "reward"])
def test_a_nan_from_the_env_stops_the_run_and_says_so(script, poison):
    kwargs = {"poison": poison, "at": 20, "box": needs_box(script)}
    with pytest.raises(Exception, match=f"the env gave a NaN.*{poison}"):
        train(script, env_id="toy_envs:Counter-v0", env_kwargs=kwargs, checkpoint_minutes=1e-9)
    assert 0 < checkpoint()["step"] <= 80
    assert all(weight.isfinite().all() for weight in script.load("run").parameters())
