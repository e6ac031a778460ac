"""The benchmark's plumbing. No test depends on a speed."""

import importlib.util
import json
import os
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import Mock

from common.errors import UserError
from tools import bench, bench_peers, bench_replay
from tools.bench_cases import CASES, our_args
from tools.bench_workers import Turn
from tools.scripts import import_script

import gymnasium as gym
import pytest
import torch
from helpers import ROOT, make_agent, python


def test_a_case_prints_its_speed_memory_and_where_the_time_goes():
    flags = ["--cases=ppo-cartpole", "--no-peers", "--seconds=0.2", "--turns=1"]
    cells = python(ROOT / "tools/bench.py", *flags).splitlines()[-1].strip("| ").split(" | ")
    assert cells[:2] == ["ppo-cartpole", "plainrl float32"] and float(cells[5]) > 0
    assert 50 < sum(int(share.strip("%")) for share in cells[6].split(" / ")) <= 102


def test_a_long_case_keeps_its_run_and_sets_it_beside_the_peers_million_steps(monkeypatch, capsys):
    command = {"env_id": "CartPole-v1", "total_timesteps": 640, "eval_every": 320}
    monkeypatch.setattr(bench, "COMMAND", command)
    monkeypatch.setattr(bench.Bench, "peer", lambda *_: Mock(finish=lambda: Turn(40, 0, {})))
    monkeypatch.setattr(bench, "time", Mock(perf_counter=Mock(side_effect=[100, 600])))
    with ExitStack() as stack:
        bench.Bench(bench.Options(seeds=[7]), stack).long("whole")
    cells = capsys.readouterr().out.strip("| \n").split(" | ")
    (saved,) = Path("runs").glob("CartPole-v1__fqf__7__*/result.json")
    score = json.loads(saved.read_text())["eval_return"]
    assert cells[:5] == ["whole", "7", f"{score:.1f}", "640", "500"]
    assert cells[6:] == ["40.0", "50"]  # 1M steps at 40 a second take 25,000 seconds


@pytest.mark.parametrize("case, seed", [("replay", "4"), ("whole", "-1")])
def test_seeds_that_are_negative_or_would_go_unused_are_refused(case, seed):
    with pytest.raises(UserError, match="--seeds"):
        bench.main(["--cases", case, "--seeds", seed])


def test_the_replay_case_gives_each_buffers_size(monkeypatch, capsys):
    monkeypatch.setattr(bench_replay, "CAPACITIES", (10_000, 20_000))
    bench_replay.time_replay(torch.device("cpu"), rounds=1)
    printed = capsys.readouterr().out  # a step takes 84 x 84 bytes, and a little more
    assert "10,000 steps: 0.07 GB" in printed and "20,000 steps: 0.14 GB" in printed


def test_a_peer_does_not_inherit_our_openmp_setting(monkeypatch):
    monkeypatch.setenv("GOMP_SPINCOUNT", "7")
    monkeypatch.setattr(bench.Bench, "start", lambda *_: os.environ["GOMP_SPINCOUNT"])
    with ExitStack() as stack:
        case = bench.Bench(bench.Options(), stack)
        assert (case.peer("sb3", CASES["dqn"]), case.ours("dqn", {})) == ("300000", "7")


@pytest.mark.skipif(not importlib.util.find_spec("tianshou"), reason="needs the bench extra")
@pytest.mark.parametrize("name", CASES)
def test_both_sides_train_networks_of_the_same_size(name):
    from common.envs import Envs

    case = CASES[name]
    spec = Envs(case.env).spec
    agent, _ = make_agent(import_script(case.algo), spec, **our_args(case))
    env = type("Pong", (), {"action_space": gym.spaces.Discrete(6)})
    env.observation_space = gym.spaces.Box(0, 255, spec.obs_shape)
    peer = bench_peers.tianshou_algorithm(case, env if case.atari else gym.make(case.env))
    theirs = sum(weight.numel() for key, weight in peer.named_parameters() if "_old" not in key)
    assert sum(weight.numel() for weight in agent.parameters()) == pytest.approx(theirs, rel=0.04)
