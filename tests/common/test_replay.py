"""The replay, against hand arithmetic and against a slow, obvious model."""

import io
import math
import random
import tracemalloc

from algos import dqn
from common.envs import Envs, Step
from common.errors import UserError
from common.replay import Replay
from common.spaces import Spec

import numpy as np
import pytest
import torch
from helpers import close, make_args
from torch import tensor

NUMBERS = Spec(obs_shape=(1,), num_actions=10**6)


def make_step(obs, next_obs, reward, terminal, done):
    ends = {"terminal": np.array(terminal, bool), "done": np.array(done, bool)}
    return Step(obs=obs, next_obs=next_obs, reward=np.float32(reward), **ends)


def filled(rewards, ends="", capacity=64, **options):
    """Observations count up. In `ends`, T is terminal and L a time limit; both reset to 100."""
    rewards = np.array(rewards).reshape(len(rewards), -1)
    envs = rewards.shape[1]
    played_with = {"probabilities": tensor([[0.25, 0.75]] * envs)} if "extras" in options else {}
    replay = Replay(NUMBERS, capacity=capacity, num_envs=envs, gamma=0.5, **options)
    obs = torch.zeros(envs, 1)
    for reward, end in zip(rewards, ends.ljust(len(rewards), "."), strict=True):
        after = obs + 1 if end == "." else torch.full_like(obs, 100)
        step = make_step(after, obs + 1, reward, [end == "T"] * envs, [end != "."] * envs)
        replay.add(obs, torch.zeros(envs, dtype=torch.long), step, **played_with)
        obs = after
    return replay


def contents(replay):
    """Each (observation, return, discount, next observation) that can be drawn."""
    batch = replay.sample(2000)
    columns = batch.obs[:, 0], batch.rewards, batch.discounts, batch.next_obs[:, 0]
    return set(zip(*(column.tolist() for column in columns), strict=True))


def frequencies(replay, slots):
    return replay.sample(40_000).indices.bincount(minlength=slots) / 40_000


def test_a_return_stops_at_a_terminal_step():
    assert contents(filled([1, 2, 100, 100], ".T", n_step=3)) == {(0, 2, 0, 2), (1, 2, 0, 2)}


def test_a_short_window_bootstraps_from_the_final_observation_with_its_own_discount():
    assert contents(filled([1, 2, 100, 100], ".L", n_step=3)) == {(0, 2, 0.25, 2), (1, 2, 0.5, 2)}


def test_the_reset_is_never_a_step():
    assert contents(filled([1, 1, 1], ".L")) == {(0, 1, 0.5, 1), (1, 1, 0.5, 2), (100, 1, 0.5, 101)}


@pytest.mark.parametrize("end, discount", [("L", 0.5), ("T", 0)])
def test_a_sequence_has_the_final_observation_as_a_row_with_no_step(end, discount):
    # The ring has wrapped, so the final observation's slot once held a step.
    rewards = [[reward, 10 * reward] for reward in range(12)]
    replay = filled(rewards, "." * 10 + end, 16, n_step=4, extras={"probabilities": (2,)})
    batch = replay.steps_from(replay.latest)
    played = batch.extras["probabilities"].sum(2)
    close(batch.obs[:, 0, 0], [9, 10, 11, 100, 101], "the rows are not the latest")
    close(played[:, 1], [1, 1, 0, 1], "the reset is learned from")
    real = played[:, 0].bool()
    close(batch.rewards[real], [[9, 90], [10, 100], [11, 110]], "envs are mixed")
    close(batch.discounts[real, 0], [0.5, discount, 0.5], "a time limit is taken for an end")
    close(batch.runs_on[real, 0], [1, 0, 1], "a trace runs into the next episode")
    close(batch.extras["probabilities"][0, 0], [0.25, 0.75], "μ is lost")


def test_a_drawn_sequence_never_crosses_the_write_position():
    replay = filled([0] * 29, capacity=10, n_step=4)
    drawn = set(map(tuple, replay.steps_from(replay.sample(200).indices).obs[..., 0].T.tolist()))
    assert drawn == {tuple(range(first, first + 5)) for first in range(20, 26)}


def test_returns_keep_to_their_env():
    assert {row[1] for row in contents(filled([[1, 10]] * 4, n_step=2))} == {1.5, 15}


def test_steps_are_drawn_in_proportion_to_their_mass():
    replay = filled([0] * 3, alpha=0.5)
    replay.update_priorities(tensor([0, 1, 2]), tensor([1.0, 1, 4]))
    close(frequencies(replay, 3), [0.25, 0.25, 0.5], "sampling ignores priorities", 0.01)


def test_draws_are_proportional_across_blocks():
    replay = filled([0] * 300, capacity=400, alpha=1.0)
    replay.update_priorities(tensor([0, 127, 128, 299]), tensor([100.0, 200, 304, 100]))
    drawn = frequencies(replay, 300)
    close(drawn[[0, 127, 128, 299]], [0.1, 0.2, 0.304, 0.1], "an off-by-one between blocks", 0.01)
    assert drawn.shape == (300,) and drawn.min() > 0


@pytest.mark.parametrize(
    "steps, ages", [(384, [256, 128, 0]), (768, [128, 0, 384, 256])], ids=["filling", "wrapped"]
)
def test_with_recency_a_blocks_share_falls_with_its_age_and_no_weight_undoes_that(steps, ages):
    replay = filled([0] * steps, capacity=512, recency=20 * 128, alpha=0.5)
    shares = 1 / (128 + tensor(ages))
    sampled = frequencies(replay, 512).view(4, 128).sum(1)[: len(ages)]
    assert (sampled - shares / shares.sum()).abs().max() < 0.01
    assert replay.sample(64).weights.tolist() == [1] * 64


@pytest.mark.parametrize("recency, even", [(700, True), (800, False)])
def test_sampling_is_even_again_after_the_recency_steps_in_a_resumed_replay_too(recency, even):
    replay, resumed = (filled([0] * x, capacity=512, recency=recency) for x in (768, 1))
    resumed.load_state_dict(replay.state_dict())
    for each in (replay, resumed):
        shares = frequencies(each, 512).view(4, 128).sum(1)
        assert ((shares - 0.25).abs().max() < 0.01) == even


def test_totals_do_not_drift():
    replay = filled([0] * 2, alpha=1.0)
    for priority in (1e8, 0.0):
        replay.update_priorities(tensor([1]), tensor([priority]))
    close(replay._block_masses.sum(), 1, "totals are updated by differences")
    close(frequencies(replay, 2), [1, 0], "an empty slot is drawn", 1e-4)


def test_an_index_given_twice_counts_once():
    replay = filled([0] * 2, alpha=1.0)
    replay.update_priorities(tensor([0, 0]), tensor([3.0, 5]))
    close(replay._block_masses.sum(), 6, "both priorities were added")


def test_a_new_step_gets_the_largest_mass():
    replay, obs = filled([0] * 2, alpha=0.5), torch.zeros(1, 1)
    replay.update_priorities(tensor([0]), tensor([9.0]))
    replay.add(obs, tensor([0]), make_step(obs, obs, [0], [False], [False]))
    close(replay._masses[0, :4], [3, 1, 3, 0], "α is applied twice")


@pytest.mark.parametrize("beta, expected", [(1, [1, 0.5]), (0.5, [1, 0.5**0.5])])
def test_weights_are_scaled_by_the_batchs_largest(beta, expected, monkeypatch):
    replay = filled([0] * 3, capacity=8, alpha=1.0)
    replay.update_priorities(tensor([0, 1, 2]), tensor([1.0, 2, 4]))
    monkeypatch.setattr(torch, "rand", lambda *_, **__: tensor([[0, 0], [0.3, 0.9]]))
    close(replay.sample(2, beta=beta).weights, expected, "scaled by another maximum")


def test_a_buffer_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(UserError, match=r"needs 7088\.0 GB.*--buffer-size"):
        Replay(
            Spec(obs_shape=(4, 84, 84), num_actions=2, stack=4), capacity=10**9, num_envs=1, gamma=1
        )


def reloaded(replay, fresh):
    torch.save(replay.state_dict(), file := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return fresh


def expected_sample(history, index, n_step, gamma):
    """The slow model: walk one env's list of steps."""
    total = 0.0
    for k, step in enumerate(history[index : index + n_step]):
        total += gamma**k * step["reward"]
        if step["terminal"] or step["done"]:
            break
    else:
        assert k == n_step - 1, "a step was drawn before its return was whole"
    return total, 0 if step["terminal"] else gamma ** (k + 1), step["next_obs"]


@pytest.mark.parametrize("seed", range(20))
def test_every_draw_matches_the_slow_model(seed):
    rng = random.Random(seed)
    envs, n_step, stack = rng.randint(1, 4), rng.randint(1, 5), rng.choice([1, 2, 4])
    rows, end_rate = stack + n_step + rng.randint(2, 40), rng.choice([0, 0.1, 0.5, 1])
    spec = Spec(obs_shape=(stack, 2, 3), num_actions=10**6, stack=stack)
    options = {"capacity": rows * envs, "num_envs": envs, "n_step": n_step}
    options |= {"gamma": 0.5, "alpha": rng.choice([0, 0.6]), "extras": {"cost": (2,)}}
    replay, histories = Replay(spec, **options), [[] for _ in range(envs)]
    blank = torch.zeros(envs, stack, 2, 3, dtype=torch.uint8)

    def advance(stacks):
        return torch.cat([stacks[:, 1:], torch.randint(1, 256, (envs, 1, 2, 3)).byte()], 1)

    obs = advance(blank)
    for time in range(90):
        done = [rng.random() < end_rate for _ in range(envs)]
        terminal = [rng.random() < (0.5 if over else 0.1) for over in done]  # or a lost life
        rewards, next_obs = [rng.randint(-9, 9) for _ in range(envs)], advance(obs)
        after = torch.where(tensor(done).view(-1, 1, 1, 1), advance(blank), next_obs)
        names = time * envs + torch.arange(envs)  # as actions, they identify the step drawn
        costs = torch.stack([names, -names], 1)  # a field of the user's own
        replay.add(obs, names, make_step(after, next_obs, rewards, terminal, done), cost=costs)
        for env, history in enumerate(histories):
            history.append({"obs": obs[env], "next_obs": next_obs[env], "reward": rewards[env]})
            history[-1] |= {"terminal": terminal[env], "done": done[env]}
        obs = after
        if rng.random() < 0.04:  # a resume cuts the open episodes, as a time limit would
            replay, obs = reloaded(replay, Replay(spec, **options)), advance(blank)
            for history in histories:
                history[-1]["done"] = True
        if not replay.ready:
            continue
        batch = replay.sample(8)
        close(
            batch.extras["cost"].T,
            [x.tolist() for x in (batch.actions, -batch.actions)],
            "an extra is another step's",
        )
        for row, name in enumerate(batch.actions.tolist()):
            index, env = divmod(name, envs)
            total, discount, last = expected_sample(histories[env], index, n_step, 0.5)
            assert torch.equal(batch.obs[row], histories[env][index]["obs"])
            assert torch.equal(batch.next_obs[row], last)
            assert math.isclose(batch.rewards[row], total, abs_tol=1e-5)
            assert batch.discounts[row] == discount
        replay.update_priorities(batch.indices, torch.rand(8) + 0.5)

    drawn = set(replay.sample(8000).actions.tolist())
    for env, history in enumerate(histories):  # and nothing that should be there is missing
        slots = 1
        for index in reversed(range(90)):
            slots += 1 + (history[index]["done"] and index < 89)
            if n_step < slots <= rows - stack:
                assert index * envs + env in drawn


def test_extras_must_be_given_as_declared_and_under_names_of_their_own():
    replay, obs = filled([0], extras={"probabilities": (2,)}), torch.zeros(1, 1)
    with pytest.raises(ValueError, match="extras are .'probabilities'."):
        replay.add(obs, tensor([0]), make_step(obs, obs, [0], [False], [False]))
    for name in ("actions", "heads"):
        with pytest.raises(ValueError, match="a replay's own"):
            Replay(NUMBERS, capacity=8, num_envs=1, gamma=1, extras={name: ()})


def test_from_flags_takes_its_count_of_envs_from_the_envs():
    envs = Envs("toy_envs:Counter-v0", num_envs=3)
    replay = Replay.from_flags(envs, make_args(dqn, num_envs=16, gamma=0.5))
    actions = torch.zeros(3, dtype=torch.long)
    replay.add(envs.reset(seed=0), actions, envs.step(actions))
    assert contents(replay) == {(0, 1, 0.5, 1)}


def test_real_atari_stacks_come_back_byte_for_byte():
    kwargs = {"max_num_frames_per_episode": 640}
    envs = Envs("Breakout", num_envs=3, env_kwargs=kwargs, terminal_on_life_loss=True)
    replay = Replay(envs.spec, capacity=900, num_envs=3, gamma=0.5)
    obs, steps, kinds = envs.reset(seed=0), [], set()
    for time in range(450):
        step = envs.step(torch.randint(4, (3,)))
        replay.add(obs, 3 * time + torch.arange(3), step)
        steps += zip(obs, step.next_obs, step.terminal, step.done, strict=True)
        obs = step.obs
    envs.close()
    for _ in range(15):
        batch = replay.sample(500)
        for row, name in enumerate(batch.actions.tolist()):
            seen, next_seen, terminal, done = steps[name]
            assert torch.equal(batch.obs[row], seen)
            # The emulator doesn't draw a game's last frame, which nothing bootstraps from.
            assert (terminal and done) or torch.equal(batch.next_obs[row], next_seen)
            kinds.add((terminal, done))
    assert kinds == {(False, False), (True, False), (False, True), (True, True)}


def test_frames_are_stored_once_and_saved_without_a_second_copy():
    spec = Spec(obs_shape=(4, 84, 84), num_actions=2, stack=4)
    replay = Replay(spec, capacity=10_000, num_envs=100, gamma=0.5)
    obs, no = torch.ones(100, 4, 84, 84, dtype=torch.uint8), [False] * 100
    for _ in range(100):
        replay.add(obs, torch.zeros(100, dtype=torch.long), make_step(obs, obs, no, no, no))
    assert sum(table.nbytes for table in replay.tables().values()) < 10_000 * 7300
    with torch.profiler.profile(profile_memory=True) as profile:  # whose start may import much
        tracemalloc.start()  # sees numpy and zlib; the profiler sees torch
        replay.state_dict()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak + max(event.cpu_memory_usage for event in profile.events()) < 10e6
