"""A mistake on the command line ends in a line or two."""

from pathlib import Path

import pytest
from helpers import ROOT, python
from run_helpers import refusal


@pytest.mark.parametrize(
    "command, cause",
    [
        ("dqn --env-id Pogn", "game Pong"),
        ("dqn --env-id Pong-v4", "ALE/Pong-v5"),
        ("dqn --env-id LunarLander-v2", "LunarLander-v3"),
        ("dqn --env-id nowhere:Env-v0", "nowhere"),
        ("dqn --env-id ./my_envs.py:Env-v0", "module's name"),
        ("dqn --start-e 0.5 --exploration-steps 9", "within the warm-up"),
        ("ddpg --preset paper --exploration-noise 0.9", "within the warm-up"),
        ("dqn --compile --device cpu", "C++ compiler"),
        ("dqn --env-id Pendulum-v1", "acktr, ddpg"),
        ("ddpg --env-id CartPole-v1", "c51, dqn"),
        (
            """ddpg --env-id toy_envs:Random-v0 --env-kwargs '{"actions": "unbounded"}'""",
            "use a2c, acktr, gail",
        ),
        ("dqn --env-kwargs gravity=3", "JSON"),
        ("""dqn --env-kwargs '{"gravity": 3}'""", "gravity"),
        ("""dqn --env-id Pong --env-kwargs '{"noop_max": -1}'""", "noop_max"),
        ("dqn --gamma 1.5", "--gamma"),
        ("dqn --learning-rate nan", "--learning-rate"),
        ("dqn --n-step 0", "--n-step"),
        ("dqn --seed -1", "--seed"),
        ("dqn --total-timesteps 1.5", "whole number"),
        ("dqn --buffer-size 10", "--buffer-size"),
        ("dqn --env-id Pong --num-envs 1 --buffer-size 1e9", "GB"),
        ("dqn --device cuda:99", "choose from cpu"),
        ("dqn --preset fast", "control, pixels"),
        ("dqn --preset paper", "no settings for vectors"),
        ("dqn --network nature", "--network"),
        ("dqn --per-alpha 0.7", "without --per"),
        ("dqn --noisy --end-e 0.1", "with --noisy"),
        ("dqn --terminal-on-life-loss", "outside Atari"),
        ("dqn --stop-at-return 5 --eval-every 0", "--stop-at-return"),
        ("dqn --resume nowhere", "not a run's folder"),
        ("mdqn --double", "--double"),
        ("iqn --munchausen --double", "no maximum"),
        ("fqf --munchausen --double", "no maximum"),
        ("c51 --v-min 3 --v-max 3", "--v-min"),
        ("ppo --num-envs 1 --num-steps 5 --num-minibatches 4", "--num-minibatches"),
        ("dqn --gamma much", "--gamma must be a finite number"),
        ("dqn --optimizer sgd", "adam or rmsprop"),
        ("dqn --learningrate 1", "did you mean --learning-rate?"),
        ("plot . --x days", "steps or time"),
        ("sweep --algos dqn --seeds 1 two", "--seeds must be a whole number"),
        ("fork dqn mine.txt", ".py"),
        ("fork dqn random.py", "would hide the module"),
        ("fork dqn torch.py", "would hide the module"),
        ("nonesuch", "unknown command"),
        ("play nowhere --bogus 3", "unknown argument --bogus"),
        ("play nowhere --env-kwargs n=9", "--env-kwargs must be a JSON object"),
        ("play nowhere", "there is no nowhere"),
        ("play nowhere --video a.avi", ".mp4"),
        ("plot nowhere", "no run"),
        ("plot . --out a.bmp", ".png"),
        ("sweep --algos nonesuch", "no script"),
        ("sweep --algos dqn --vary gamma", "FLAG=VALUE"),
        ("sweep --algos dqn -- --seed 3", "--seeds"),
        ("export nonesuch", "no script"),
        ("bench --cases nonesuch", "choose from"),
    ],
)
def test_a_mistake_gets_its_cause_and_leaves_no_folder(command, cause, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert cause in refusal(command, monkeypatch, capsys)
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_missing_extra_names_what_to_install():
    Path("Box2D.py").write_text("raise ImportError")
    output = python(ROOT / "algos/dqn.py", "--env-id=LunarLander-v3", status=2, PYTHONPATH=".")
    assert output.count("\n") == 1 and 'pip install "gymnasium[box2d]"' in output
