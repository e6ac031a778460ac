"""The plain parts are slow, obvious models: common/'s fast ones must give their answers."""

from types import SimpleNamespace

from common import replay as fast_replay
from common import spaces as fast_spaces
from common.envs import Envs as FastEnvs
from tools.plain import wrappers
from tools.plain.atari import AtariEnvs, find_game
from tools.plain.envs import Envs, Spec
from tools.plain.flags import RunArgs
from tools.plain.replay import Replay, SumTree
from tools.plain.run import evaluate

import numpy as np
import pytest
import torch
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*share an object")  # as the counter env's do
ENVS = 3
VECTORS = {"obs_shape": (5,), "num_actions": 4}
BOX = {"obs_shape": (5,), "num_actions": 2, "discrete": False}
STACKS = {"obs_shape": (4, 3, 3), "num_actions": 4, "stack": 4}
GAME = {"obs_shape": (4, 84, 84), "num_actions": 4, "stack": 4}


def specs(fields):
    """common/'s, and the plain one."""
    return fast_spaces.Spec(**fields), Spec(**fields, pixels=len(fields["obs_shape"]) == 3)


def play(spec, count, *replays):
    """Random steps, with true ends, time limits and lost lives. Each has an `id` as an extra."""

    def advance(obs):
        if not spec.pixels:
            return torch.randn(obs.shape)
        return torch.cat([obs[:, 1:], torch.randint_like(obs[:, :1], 1, 256)], dim=1)

    blank = torch.zeros(ENVS, *spec.obs_shape, dtype=torch.uint8)
    obs = advance(blank)
    for index in range(count):
        actions = torch.randint(4, (ENVS,)) if spec.discrete else torch.rand(ENVS, 2)
        terminal, done = (torch.rand(2, ENVS) < 0.15).numpy()
        reward = torch.randn(ENVS).numpy()
        step = SimpleNamespace(next_obs=advance(obs), reward=reward, terminal=terminal, done=done)
        step.resets = False
        extras = {"id": index * ENVS + np.arange(ENVS), "cost": torch.randn(ENVS, 2)}
        for replay in replays:
            replay.add(obs, actions, step, **extras)
        obs = step.next_obs.clone()
        obs[done] = advance(blank)[done]


def filled(fields, count, *, capacity=999, plain_capacity=999, **options):
    options |= {"num_envs": ENVS, "gamma": 0.9, "extras": {"id": (), "cost": (2,)}}
    fast_spec, spec = specs(fields)
    fast = fast_replay.Replay(fast_spec, capacity=capacity, **options)
    plain = Replay(spec, capacity=plain_capacity, **options)
    play(spec, count, fast, plain)
    return fast, plain


def rows_by_id(batch):
    return {int(name): row for row, name in enumerate(batch.extras["id"].tolist())}


@pytest.mark.parametrize("capacity", [999, 60], ids=["roomy", "overwritten"])
@pytest.mark.parametrize("n_step", [1, 2, 5])
@pytest.mark.parametrize("fields", [VECTORS, BOX, STACKS], ids=["vectors", "box", "stacks"])
def test_the_fast_replay_samples_the_textbooks_transitions(fields, n_step, capacity):
    fast, plain = filled(fields, 40, capacity=capacity, n_step=n_step)
    batch, model = fast.sample(2000), plain.sample(2000)
    known, sampled = rows_by_id(model), rows_by_id(batch)
    rows = [known[int(name)] for name in batch.extras["id"]]
    for field in ("obs", "actions", "rewards", "discounts", "next_obs", "weights"):
        assert_close(getattr(batch, field), getattr(model, field)[rows], msg=field)
    assert_close(batch.extras["cost"], model.extras["cost"][rows])
    # The newest n steps of an env may wait for later ones, and the oldest may be overwritten.
    oldest = 0 if capacity == 999 else 40 - 10
    assert sampled.keys() >= set(range(oldest * ENVS, (40 - n_step) * ENVS))


def test_the_fast_replay_stores_frames_as_the_scaler_shrinks_them():
    shrink = wrappers.Scaler(specs(GAME)[1], halve=True).shrink
    fast, plain = filled(GAME, 6, shrink=shrink)
    batch, model = fast.sample(20), plain.sample(200)
    rows = [rows_by_id(model)[int(name)] for name in batch.extras["id"]]
    assert batch.obs.shape == (20, 4, 42, 42)
    assert_close((batch.obs, batch.next_obs), (model.obs[rows], model.next_obs[rows]))


@pytest.mark.parametrize(("alpha", "beta"), [(0.5, 0.4), (1.0, 1.0)])
def test_the_fast_replay_has_the_textbooks_priorities_and_weights(alpha, beta):
    replays, priorities = filled(VECTORS, 4, alpha=alpha), torch.rand(4 * ENVS) * 5 + 0.5
    for replay in replays:
        batch = replay.sample(500)
        halved = torch.rand(500) < 0.5  # of two priorities for one transition, the larger counts
        errors = priorities[batch.extras["id"].long()] / (1 + halved)
        replay.update_priorities(batch.indices, -errors)
    step = SimpleNamespace(next_obs=torch.zeros(ENVS, 5), reward=np.zeros(ENVS, "f"))
    step.terminal = step.done = step.resets = np.zeros(ENVS, bool)
    extras = {"id": 4 * ENVS + np.arange(ENVS), "cost": torch.zeros(ENVS, 2)}
    chances = torch.cat([priorities, priorities.max().expand(ENVS)]) ** alpha  # new ones' are last
    for replay in replays:
        replay.add(step.next_obs, torch.zeros(ENVS).long(), step, **extras)
        batch = replay.sample(20_000, beta=beta)
        ids = batch.extras["id"].long()
        assert_close(ids.bincount() / len(ids), chances / chances.sum(), atol=0.01, rtol=0)
        assert_close(batch.weights, (chances.min() / chances[ids]) ** beta)


@pytest.mark.parametrize("span, share", [(20, np.log(1.5) / np.log(2)), (0.9, 0.5)])
def test_both_replays_favour_recent_transitions_only_within_the_recency_steps(span, share):
    count = 400 * ENVS
    sizes = {"capacity": 2 * count, "plain_capacity": count, "recency": int(span * count)}
    for replay in filled(VECTORS, 400, **sizes):
        newer = (replay.sample(8000).extras["id"] >= count / 2).float().mean()
        assert abs(newer - share) < 0.025  # from the integrals of 1 / (1 + age), or even


def test_the_plain_replay_keeps_the_latest_transitions_and_each_frame_once():
    plain = filled(STACKS, 40, plain_capacity=30)[1]
    assert rows_by_id(plain.sample(1000)).keys() == set(range(90, 120))
    stored = [(*row.obs, *row.next_obs) for row in plain.transitions.values()]
    assert len({id(frame) for frames in stored for frame in frames}) < 3 * 30  # and not 8 * 30


@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_sum_tree_never_samples_an_empty_leaf(size):
    tree = SumTree(size)
    tree.put(np.array([size - 1]), 1e-9)
    assert set(tree.sample(100)) == {size - 1}


@pytest.mark.parametrize("options", [{}, {"standardise": False}], ids=str)
def test_the_fast_scaler_standardises_vectors_as_the_plain_one_does(options):
    fast_spec, spec = specs(VECTORS)
    fast, plain = fast_spaces.Scaler(fast_spec, **options), wrappers.Scaler(spec, **options)
    units, offsets = torch.tensor([1, 300, 1e-3, 1e-6, 0]), torch.tensor([2.0, -500, 0, 0, 7])
    for drift in range(6):
        later = torch.randn(50, 5) * 8 * units + offsets  # far enough out to be clipped
        assert_close(fast(later), plain(later), rtol=1e-4, atol=1e-4)
        obs = (torch.randn(8, 5) + drift / 4) * units + offsets
        fast.update(obs)
        plain.update(obs)


@pytest.mark.parametrize("halve", [False, True])
@pytest.mark.parametrize("standardise", [False, True])
def test_the_fast_scaler_reads_frames_as_the_plain_one_does(standardise, halve):
    (fast_spec, spec), options = specs(GAME), {"standardise": standardise, "halve": halve}
    fast, plain = fast_spaces.Scaler(fast_spec, **options), wrappers.Scaler(spec, **options)
    assert fast.shape == plain.shape
    for obs in torch.randint(256, (3, 2, 4, 84, 84), dtype=torch.uint8):
        fast.update(obs)
        plain.update(obs)
        assert_close(fast.shrink(obs), plain.shrink(obs))
        assert_close((fast(obs), fast(fast.shrink(obs))), (plain(obs), plain(obs)))


@pytest.mark.parametrize("by_returns", [False, True])
@pytest.mark.parametrize("unit", [1e-5, 1.0, 1e4])
def test_the_fast_reward_scaler_scales_as_the_plain_one_does(unit, by_returns):
    fast, plain = (x.RewardScaler(0.9, by_returns=by_returns) for x in (fast_spaces, wrappers))
    for rewards in torch.randn(5, 7, ENVS).relu() * unit * torch.arange(5).view(5, 1, 1):
        done = torch.rand(7, ENVS) < 0.2
        fast.update(rewards, done)
        plain.update(rewards, done)
        assert_close((fast.scale, fast.largest), (plain.scale, plain.largest), rtol=1e-4, atol=0)
        assert_close(fast(rewards), plain(rewards), rtol=1e-4, atol=0)


def test_the_moments_are_those_of_all_batches_together():
    scaler, batches = (
        wrappers.Scaler(specs(VECTORS)[1]),
        torch.randn(4, 6, 5) + torch.randn(4, 1, 5),
    )
    for batch in batches:
        scaler.update(batch)
    assert_close((scaler.variance, scaler.mean), torch.var_mean(batches, (0, 1), correction=0))


def flags(env_id, **more):
    return RunArgs(env_id=env_id, device="cpu", **{"terminal_on_life_loss": False} | more)


@pytest.mark.parametrize("terminal", [False, True])
def test_an_episodes_last_step_has_its_final_observation_and_no_reset_step_follows(terminal):
    envs = Envs(flags("toy_envs:Counter-v0", env_kwargs={"terminal": terminal}), 1)
    assert envs.reset((1,)).item() == 0
    steps = [envs.step(torch.tensor([0])) for _ in range(3)]
    seen = [[field.item() for field in step] for step in steps]
    assert seen == [[1, 1, 1, False, False, 1], [0, 2, 1, terminal, True, 2], seen[0]]


def test_no_two_envs_or_seeds_share_a_random_stream():
    envs = Envs(flags("CartPole-v1"), 4)
    starts = torch.cat([envs.reset(seed) for seed in [(1, 0), (2, 0), (1, 1, 0), (1, 0)]])
    assert len(starts.unique(dim=0)) == 12 and starts[:4].equal(starts[-4:])


def test_a_discrete_state_is_one_hot():
    assert Envs(flags("FrozenLake-v1"), 2).reset((1,)).tolist() == [[1] + [0] * 15] * 2


def test_an_evaluation_scores_one_episode_of_each_env_and_cuts_an_endless_one(capsys):
    envs = Envs(flags("toy_envs:Counter-v0"), 3)
    assert envs.max_steps == 10_000
    envs.max_steps = 20
    for env, length in zip(envs.vector.envs, [2, 9, -1], strict=True):
        env.unwrapped.length = length
    agent = SimpleNamespace(act=lambda obs: torch.zeros(3).long())
    assert evaluate(agent, envs, SimpleNamespace(eval_epsilon=0.5), (1,)).tolist() == [2, 9, 20]
    assert "cut at 20 steps" in capsys.readouterr().out


def test_games_have_their_usual_names():
    names = "MsPacman", "ms_pacman", "Ms Pacman", "MsPacmanNoFrameskip-v4", "ALE/MsPacman-v5"
    assert set(map(find_game, names)) == {"ms_pacman"} and not find_game("Blackjack-v1")


@pytest.mark.slow
def test_both_ataris_give_the_same_frames_clipped_rewards_lives_and_whole_games_raw_scores():
    plain = AtariEnvs(flags("SpaceInvaders", terminal_on_life_loss=True), 1)
    fast = FastEnvs("SpaceInvaders", num_envs=1, terminal_on_life_loss=True)
    seeds = np.random.default_rng((1,)).integers(2**31, size=1).tolist()
    assert plain.reset((1,)).equal(fast.reset_each(seeds))
    steps = []
    while not (steps and steps[-1].done):
        steps.append(plain.step(actions := torch.randint(6, (1,))))
        other = fast.step(actions)
        assert all((x == getattr(other, name)).all() for name, x in steps[-1]._asdict().items())
    assert sum(step.terminal.item() for step in steps) == 3
    assert steps[-1].episode_return >= 5 * sum(step.reward for step in steps) > 0
