"""An env's own figures, from its episodes' last infos."""

from algos import dqn

from helpers import checkpoint, metric, scripts, train
from run_helpers import learn


@scripts("dqn")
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
