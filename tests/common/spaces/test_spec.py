"""The action spaces that are served, and their bounds."""

from algos import ddpg, ppo
from common.envs import Envs
from common.errors import UserError

import numpy as np
import odd_envs
import pytest
import torch
from helpers import POLICY, close, make_args, needs_box, onnx_actions, scripts, train
from run_helpers import learn


def test_actions_that_no_script_serves_are_refused():
    with pytest.raises(UserError, match="no script serves Tuple"):
        Envs("toy_envs:Random-v0", env_kwargs={"actions": "tuple"})


@scripts("sac", "ppo")
def test_actions_stay_inside_a_float64_box(script):
    kwargs = {"bound": 0.3, "dtype": "float64"}
    train(script, env_id="odd_envs:Bounded", env_kwargs=kwargs, total_timesteps=64)  # it asserts
    edges = to_env(script, torch.tensor([[-1.0, 1]]))[0].numpy()
    assert odd_envs.Bounded(**kwargs).action_space.contains(edges) and edges[1] > 0.2999


def to_env(script, actions):
    agent = script.load("run")
    return agent.to_env(actions) if needs_box(script) else script.to_env(actions, agent)


def test_bounds_of_the_largest_float_count_as_none():
    kwargs = {"bound": float(np.finfo("float32").max), "dtype": "float32"}
    with pytest.raises(UserError, match="unbounded Box actions: use a2c, acktr, gail"):
        train(ddpg, env_id="odd_envs:Bounded", env_kwargs=kwargs)
    train(ppo, env_id="odd_envs:Bounded", env_kwargs=kwargs)
    close(to_env(ppo, torch.tensor([[-7.0, 7]])), [[-7, 7]], "they are stretched")


@pytest.mark.slow
@scripts("ppo")
@pytest.mark.parametrize("binary", [False, True])
def test_each_part_of_a_multiple_action_is_learned(script, binary):
    assert learn(script, "Dials", 4096, {"binary": binary}) == 1
    agent, right = script.load("run"), [[-1, 5], [0, 6], [1, 5]]
    close(agent.act(torch.eye(3)), torch.eye(3)[:, None] if binary else right, "starts or shapes")
    if not binary:
        close(onnx_actions("run", torch.eye(3)), agent.act(torch.eye(3)), "the export differs")


@scripts(*POLICY)
def test_the_branches_probabilities_multiply(script):
    spec = Envs("own_envs:Dials").spec
    agent = script.Agent(spec, make_args(script, spec))
    agent.actor = torch.nn.Identity()
    logits = torch.tensor([[1.0, 1, 2, 1, 3]]).log()
    policy = agent.policy(logits, None)
    drawn = policy.sample([20_000])[:, 0]
    close(policy.log_prob(torch.tensor([[2, 0]])).exp(), [0.5 * 0.25], "one softmax spans them")
    close(policy.entropy(), [1.039721 + 0.562335], "the padding has entropy")
    close(drawn[:, 1].bincount() / 20_000, [0.25, 0.75], "the padding is drawn", 0.01)
