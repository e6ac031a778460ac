"""A user's own simulator: how it is named, wrapped, stepped, read and acted on."""

import functools
import multiprocessing
import os
import signal
import sys
import time
from contextlib import closing
from pathlib import Path

from algos import dqn, ppo
from common.envs import Envs
from common.errors import RunError, UserError
from common.spaces import Reading, prepare_obs
from tools import play

import gymnasium as gym
import own_envs
import pytest
import torch
import toy_envs
from helpers import (
    POLICY,
    REWARDED,
    ROOT,
    brief,
    checkpoint,
    close,
    finish,
    flags_of,
    metric,
    mostly_slow,
    needs_box,
    onnx_actions,
    python,
    quick_rates,
    same_weights,
    scripts,
    start,
    train,
    wait_for,
    words,
)
from release.record import image


def play_again(script, folder="run"):
    own_copy = None if script.__name__.startswith("algos.") else script.__file__
    return play.play(play.Options(Path(folder), script=own_copy))


def learn(script, name, steps, env_kwargs=None, **flags):
    """Train half, resume for the rest, and return the score, which play must repeat."""
    kwargs = ({"box": True} if needs_box(script) else {}) | (env_kwargs or {})
    usual = {"num_envs": 16, "hidden_size": 32, "eval_episodes": 16} | quick_rates(script, 5e-3)
    usual |= {"batch_size": 64, "train_frequency": 16, "buffer_size": steps, "eval_every": 0}
    usual |= {"learning_starts": 320, "target_network_frequency": 160, "update_epochs": 2}
    usual |= {"num_steps": 16 if script.Args.algo == "ppo" else 4, "lr_schedule": "constant"}
    usual |= {"policy_frequency": 1, "relabel_share": 0.1, "action_penalty": 0.0}
    flags = flags_of(script, **usual | flags)
    train(script, env_id=f"own_envs:{name}", env_kwargs=kwargs, total_timesteps=steps // 2, **flags)
    result = script.train(script.Args(resume="run", total_timesteps=steps))
    assert play_again(script) == result["eval_returns"]
    return result["eval_return"]


@scripts(*mostly_slow(*REWARDED))
def test_a_wrapped_factory_is_learned_and_its_figures_are_logged(script):
    wrappers = ["own_envs:Bonus(amount=0.5)", "gymnasium.wrappers.ClipReward(-9, 2.25)"]
    score = learn(script, "make_match", 3200, wrappers=wrappers, log_info=["cue"], gamma=0.5)
    assert score == 2.25  # the prize of 2, plus the bonus, then the clip
    assert metric("eval/is_success")[-1] == (checkpoint()["step"], 1)
    wins = [value == 2.25 for _, value in metric("charts/episodic_return")]
    assert [value for _, value in metric("charts/is_success")] == wins and not all(wins)
    assert {value for _, value in metric("charts/cue")} == {0, 1, 2} and metric("eval/cue")


def test_a_key_that_is_missing_or_no_number_is_named_once(capsys):
    train(dqn, env_id="own_envs:Match", log_info=["words", "nothing"])
    output = capsys.readouterr().err
    assert output.count("no number under 'words'") == output.count("under 'nothing'") == 1


@pytest.mark.parametrize(
    "factory, resumes_by_name",
    [
        (own_envs.Match, True),
        (functools.partial(own_envs.Match, 3), False),
        (lambda: own_envs.Match(), False),
    ],
)
def test_args_takes_a_callable(factory, resumes_by_name):
    train(dqn, env_id=factory)
    if resumes_by_name:
        assert checkpoint()["args"]["env_id"] == "own_envs:Match" and play_again(dqn)
    else:
        with pytest.raises(UserError, match="given from Python"):
            dqn.train(dqn.Args(resume="run"))
    assert dqn.train(dqn.Args(resume="run", env_id=factory, total_timesteps=300))["steps"] == 300


def test_a_class_given_from_python_does_not_come_back_as_its_registered_namesake(monkeypatch):
    namesake = gym.envs.registration.EnvSpec("Match-v0", own_envs.Match, kwargs={"prize": 100})
    monkeypatch.setitem(gym.registry, "Match-v0", namesake)
    scores = train(dqn, env_id=own_envs.Match, eval_episodes=9)["eval_returns"]
    assert play_again(dqn) == scores and max(scores) == 1


def test_wrappers_whose_statistics_would_be_lost_get_a_warning(capsys):
    train(dqn, wrappers=["NormalizeReward", "NormalizeObservation"])
    assert capsys.readouterr().err.count("statistics start afresh") == 2


def test_a_class_is_not_mistaken_for_a_stock_env_and_a_registered_name_keeps_its_limit():
    Path("named.py").write_text(
        "import gymnasium as gym\n"
        "from own_envs import Halves as Named, Match as CartPole\nPong = CartPole\n"
        "gym.register('Named-v0', Named, max_episode_steps=4)"
    )
    Envs("Pong").close()  # which registers the games
    assert Envs("named:CartPole").spec.num_actions == Envs("named:Pong").spec.num_actions == 3
    assert Envs("named:Named").backend.facts.has_time_limit
    assert Envs("own_envs:Match", env_kwargs={"max_episode_steps": 3}).backend.facts.has_time_limit


@pytest.mark.parametrize(
    "flags, cause",
    [
        ({"env_id": "own_envs:Mtach"}, "Mtach"),
        ({"env_id": "builtins:dict"}, "must give a gymnasium.Env"),
        ({"wrappers": ["Nothing"]}, "gymnasium.wrappers has no Nothing"),
        ({"wrappers": ["TimeLimit(open('x', 'w'))"]}, "plain values"),
        ({"wrappers": ["TimeLimit"]}, "max_episode_steps"),
        ({"wrappers": ["TimeLimit(5)"], "env_id": "Pong"}, "no wrappers or workers"),
        ({"time_feature": True, "env_id": "Pong"}, "no effect on Atari"),
        ({"time_feature": True, **image(9)}, "a2c or ppo"),
        (
            {"action_mask": True, "env_id": "own_envs:Masked"},
            "masked actions: use a2c, acer, acktr, gail or ppo",
        ),
        ({"env_id": "own_envs:Dials"}, "MultiBinary actions: use a2c, acktr, gail or ppo"),
        ({"capture_video": True, "env_id": "odd_envs:Plain"}, "render mode"),
        ({"capture_video": True, "env_id": "own_envs:make_match"}, "must take render_mode"),
        ({"channel_order": "last"}, "no effect"),
    ],
)
def test_what_a_script_cannot_do_is_refused(flags, cause):
    with pytest.raises(UserError, match=cause):
        train(dqn, **flags)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "env_id, cause",
    [("CartPole-v1", r'needs info\["action_mask"\]'), ("Pendulum-v1", "Box actions")],
)
def test_a_mask_that_is_missing_or_useless_is_refused(env_id, cause):
    with pytest.raises(UserError, match=cause):
        train(ppo, env_id=env_id, action_mask=True)


@scripts(*mostly_slow(*POLICY))
@pytest.mark.parametrize("binary", [False, True])
def test_each_part_of_a_multiple_action_is_learned(script, binary):
    assert learn(script, "Dials", 4096, {"binary": binary}) == 1
    agent, right = script.load("run"), [[-1, 5], [0, 6], [1, 5]]
    close(agent.act(torch.eye(3)), torch.eye(3)[:, None] if binary else right, "starts or shapes")
    if script.Args.algo == "ppo":
        close(onnx_actions("run", torch.eye(3)), agent.act(torch.eye(3)), "the export differs")


@scripts(*POLICY)
def test_the_branches_probabilities_multiply(script):
    spec = Envs("own_envs:Dials").spec
    agent = script.Agent(spec, script.Args(**script.PRESETS["control"]))
    agent.actor = torch.nn.Identity()
    logits = torch.tensor([[1.0, 1, 2, 1, 3]]).log()
    policy, drawn = agent.policy(logits), agent.draw(logits.expand(20_000, 5))
    close(policy.log_prob(torch.tensor([[2, 0]])).exp(), [0.5 * 0.25], "one softmax spans them")
    close(policy.entropy(), [1.039721 + 0.562335], "the padding has entropy")
    close(drawn[:, 1].bincount() / 20_000, [0.25, 0.75], "the padding is drawn", 0.01)


@scripts("acer")
def test_a_mask_is_obeyed_in_replayed_steps_too(script):
    assert learn(script, "Masked", 4096, {"branches": 1}, action_mask=True) == 1


@scripts(*mostly_slow(*POLICY))
@pytest.mark.parametrize("branches", [1, 2])
def test_a_mask_is_obeyed_and_the_best_allowed_action_is_learned(script, branches):
    assert learn(script, "Masked", 4096, {"branches": branches}, action_mask=True) == 1
    agent, env = script.load("run"), own_envs.Masked(branches)
    starts = [env.reset(seed=seed) for seed in range(30)]
    obs = torch.cat(
        [prepare_obs(x, env.observation_space, spec=agent.spec, info=i) for x, i in starts]
    )
    assert set(agent.act(obs).flatten().tolist()) == {1, 2, 3}
    policy = agent.policy(agent.features(obs), obs)
    forbidden = (agent.act(obs) + 1) % 4
    close(policy.log_prob(forbidden).exp(), torch.zeros(30), "the loss's policy ignores the mask")
    if script.Args.algo == "a2c":
        close(onnx_actions("run", obs), agent.act(obs), "the export ignores the mask")


@scripts("ppo")
def test_the_first_ratio_is_one_under_a_mask(script):
    train(script, env_id="own_envs:Masked", action_mask=True, update_epochs=1, num_minibatches=1)
    close(metric("losses/approx_kl")[-1][1], 0, "the stored or the new probability has no mask")


@pytest.mark.slow
@scripts(*POLICY, "acer")
def test_an_image_in_a_dict_is_convolved_beside_the_vector(script, capsys):
    assert learn(script, "Camera", 6144, hidden_size=128, **quick_rates(script, 1e-3)) == 1
    assert "observation['camera'] (6, 8, 3) as 3 planes of 6x8" in capsys.readouterr().err
    agent, env = script.load("run"), own_envs.Camera()
    assert any(isinstance(layer, torch.nn.Conv2d) for layer in agent.modules())
    obs = prepare_obs(env.reset(seed=0)[0], env.observation_space, spec=agent.spec)
    assert agent.act(obs) == env.cue
    assert script.Args.algo != "ppo" or onnx_actions("run", obs) == env.cue


@scripts("dqn", "ddpg", "ppo")
def test_a_script_that_flattens_an_image_says_so(script, capsys):
    flags = {"preset": "control"} if script.Args.algo == "ppo" else {}
    train(script, env_id="own_envs:Camera", env_kwargs={"box": needs_box(script)}, **flags)
    assert capsys.readouterr().err.count("the image observation['camera'] is flattened") == 1


def test_the_time_feature_counts_each_envs_episode():
    envs = Envs(
        "toy_envs:Counter-v0",
        env_kwargs={"length": 3},
        num_envs=2,
        reading=Reading(time_feature=True),
    )
    envs.backend.envs[1].unwrapped.length = 2
    assert not envs.reset(seed=0).any()
    steps = [envs.step(torch.zeros(2, dtype=torch.long)) for _ in range(4)]
    close([step.next_obs[0, 1] for step in steps], [0.001, 0.002, 0.003, 0.001], "it counts on")
    close(
        [step.obs[0, 1] for step in steps], [0.001, 0.002, 0, 0.001], "a time limit doesn't reset"
    )
    close([step.obs[1, 1] for step in steps], [0.001, 0, 0.001, 0], "the envs share a counter")


@pytest.mark.slow
@scripts(*REWARDED)
def test_the_time_feature_lets_an_agent_tell_the_halves_apart(script):
    flags = {"gamma": 0.3, "n_step": 1, "v_min": 0.0, "v_max": 2.0}
    assert learn(script, "Halves", 6400, time_feature=True, **flags) > 9
    agent, env = script.load("run"), own_envs.Halves()
    env = toy_envs.WithGoals(env) if script.Args.algo == "her" else env
    raw, space = env.reset()[0], env.observation_space
    obs = torch.cat([prepare_obs(raw, space, spec=agent.spec, elapsed=t) for t in (4, 5)])
    assert agent.act(obs).round().flatten().tolist() == [0, 1]
    with pytest.raises(UserError, match="elapsed"):
        prepare_obs(raw, space, spec=agent.spec)


def alive(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().rsplit(")", 1)[1].split()[0] != "Z"


@scripts("dqn", "ddpg", "ppo")
def test_workers_give_the_same_run_as_none(script):
    env = {"env_id": "own_envs:Masked", "action_mask": True} if script.Args.algo == "ppo" else {}
    env |= {"time_feature": True, "eval_every": 128, "eval_episodes": 3}
    results = [train(script, name, env_workers=n, **env) for name, n in (("none", 0), ("run", 3))]
    assert same_weights(*(checkpoint(name)["parts"]["agent"] for name in ("none", "run")))
    assert metric("charts/episodic_return", "none") == metric("charts/episodic_return")
    assert results[0]["eval_returns"] == results[1]["eval_returns"] == play_again(script)
    assert not multiprocessing.active_children()


def test_workers_step_at_the_same_time_and_beside_the_caller():
    class Meeting(own_envs.Match):
        def step(self, action):  # which can't end until every worker, and the caller, has got here
            Path(f"here-{os.getpid()}").touch()
            deadline = time.monotonic() + 60
            while len(list(Path().glob("here-*"))) < 4 and time.monotonic() < deadline:
                time.sleep(0.01)
            return self.observe(), len(list(Path().glob("here-*"))), False, False, {}

    with closing(Envs(Meeting, num_envs=3, workers=3)) as envs:
        envs.reset(seed=0), envs.send(torch.zeros(3, dtype=torch.long)), Path("here-too").touch()
        assert envs.recv().reward.tolist() == [4, 4, 4]


@pytest.mark.slow
def test_workers_work_under_spawn():
    Path("program.py").write_text(f"""
import multiprocessing, sys
sys.path.insert(0, {str(ROOT)!r})
from plainrl.algos import dqn
from own_envs import Match
if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    flags = {brief(dqn) | {"num_envs": 1, "env_workers": 1, "eval_every": 100}}
    dqn.train(dqn.Args(env_id=lambda: Match(), run_dir="run", **flags))
""")
    python("program.py")
    train(dqn, "none", env_id=own_envs.Match, num_envs=1, eval_every=0)
    assert same_weights(*(checkpoint(name)["parts"]["agent"] for name in ("none", "run")))


@pytest.mark.parametrize(
    "how, error, cause",
    [
        ("raise", RuntimeError, r"(?s)odd_envs.py.*the solver diverged"),
        ("SIGKILL", RunError, "died.*-9"),
    ],
)
def test_a_worker_that_fails_saves_the_run_and_says_how(how, error, cause):
    with pytest.raises(error, match=cause):
        train(dqn, env_id="odd_envs:Breaks", env_kwargs={"at": 20, "how": how}, env_workers=2)
    assert checkpoint()["step"] == 76 and not multiprocessing.active_children()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_worker_outlives_a_run_that_is_killed_though_its_env_is_stuck():
    flags = ["--env-id=odd_envs:Slow", '--env-kwargs={"seconds": 1000}', "--env-workers=2"]
    process = start(sys.executable, ROOT / "algos/dqn.py", *flags, *words(brief(dqn)))
    wait_for(lambda: list(Path().glob("pid-*")), process)
    process.send_signal(signal.SIGKILL)
    finish(process, -9)  # which waits for all that share its output
    assert not any(alive(path.name[4:]) for path in Path().glob("pid-*"))


@pytest.mark.parametrize("seconds, workers, hints", [(0.01, 0, 1), (0.01, 2, 0)])
def test_a_run_that_mostly_waits_for_its_envs_suggests_workers(seconds, workers, hints, capsys):
    flags = {"env_workers": workers, "learning_starts": 200, "eval_episodes": 1}
    train(dqn, env_id="odd_envs:Slow", env_kwargs={"seconds": seconds}, **flags)
    assert capsys.readouterr().err.count("try --env-workers 4") == hints


@scripts("dqn", "ddpg", "ppo")
@pytest.mark.parametrize("envs, workers", [(1, 0), (4, 2)])
def test_each_evaluation_is_recorded(script, envs, workers):
    import imageio_ffmpeg

    flags = {"num_envs": envs, "env_workers": workers, "eval_every": 128, "capture_video": True}
    train(script, env_id="own_envs:Match", env_kwargs={"box": needs_box(script)}, **flags)
    videos = sorted(Path("run/videos").iterdir())
    assert [path.name for path in videos] == ["step-128.mp4", "step-256.mp4"]
    assert imageio_ffmpeg.count_frames_and_secs(videos[0])[0] == 1
