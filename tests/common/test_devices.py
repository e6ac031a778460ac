"""Devices and precision. The `meta` device raises on any wait or mix of devices."""

from common.envs import Step
from common.extras.compiling import CompiledUpdate
from common.replay import Replay
from tools.checking.updates import first_update, restored

import numpy as np
import pytest
import torch
from helpers import (
    ALL,
    PIXELS,
    SEEING,
    VECTORS,
    brief,
    close,
    flags_of,
    make_agent,
    metric,
    needs_box,
    random_batch,
    random_obs,
    scripts,
    train,
)
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
LOOPS = ("dqn", "ppo", "vqn")  # a replay, a rollout and one step
CPU, META = torch.device("cpu"), torch.device("meta")


def extensions(script):
    return flags_of(script, double=True, dueling=True, noisy=True, per=True, n_step=3)


def early_update(script, *, pixels=True, **flags):
    """The pickled arguments of the script's second update, on small images if it takes them."""
    flags = brief(script) | flags
    if script.Args.algo in SEEING:
        kwargs = {"kind": "image", "shape": [3, 40, 50]} if pixels else {}
        kwargs["actions"] = "box" if needs_box(script) else "discrete"
        flags |= {"env_id": "toy_envs:Random-v0", "env_kwargs": kwargs}
    return first_update(script, skipped=1, **flags)


def assert_updates_on_meta(script, saved):
    arguments = restored(saved, saved, META)
    networks = [x for x in tree_leaves(arguments) if isinstance(x, nn.Module)]
    for layer in nn.ModuleList(networks).modules():
        assert not any(isinstance(x, Tensor) for x in vars(layer).values()), "use a buffer"
    results = tree_leaves(script.update(**arguments))
    assert results and all(x.is_meta for x in results)


@scripts(*ALL)
def test_an_update_mixes_no_devices_and_never_waits(script):
    assert_updates_on_meta(script, early_update(script))


@scripts(*LOOPS)
def test_an_update_on_vectors_mixes_no_devices_and_never_waits(script):
    assert_updates_on_meta(script, early_update(script, pixels=False))


def meta_replay(spec, storage):
    options = {"capacity": 50, "num_envs": 5, "gamma": 0.9, "n_step": 3, "alpha": 0.5}
    replay = Replay(spec, **options, device="meta", storage_device=storage)
    obs, ends = random_obs(spec).to(storage), np.arange(5) == 2
    unused = dict.fromkeys(["episode_return", "episode_length", "info"])
    rewards = np.ones(5, np.float32)
    step = Step(obs=obs, next_obs=obs, reward=rewards, terminal=ends, done=ends, **unused)
    for _ in range(12):
        replay.add(obs, random_batch(spec).actions.to(storage), step)
    return replay


@pytest.mark.parametrize("spec", [VECTORS, PIXELS])
@pytest.mark.parametrize("storage", ["meta", "cpu"])
def test_the_replay_never_waits_for_the_device(spec, storage):
    replay = meta_replay(spec, storage)
    batch = replay.sample(7, beta=0.4)
    assert batch.obs.is_meta and batch.weights.is_meta
    if storage == "meta":  # from the host, this is the one wait that --buffer-device cpu costs
        replay.update_priorities(batch.indices, batch.rewards)


def test_a_prioritized_replay_on_the_host_can_be_sampled_in_a_compiled_update():
    replay = meta_replay(VECTORS, "cpu")
    sample = CompiledUpdate(lambda beta: replay.sample(7, beta=beta).weights, META, [])
    for beta in (0.4, 0.5):  # the second call gets β as a tensor on the device
        assert sample(beta).is_meta


@scripts(*LOOPS)
def test_bfloat16_runs_the_convolutions_and_leaves_outputs_in_float32(script):
    exact, kinds, losses = early_update(script, precision="float32"), {}, []
    for saved in (exact, early_update(script, precision="bfloat16")):
        arguments = restored(saved, exact, CPU)
        for name, layer in arguments["agent"].named_modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.register_forward_hook(lambda _, __, y, n=name: kinds.update({n: y.dtype}))
        torch.manual_seed(0)
        results = tree_leaves(script.update(**arguments))
        losses.append(torch.cat([x.flatten() for x in results]))
    for name, kind in kinds.items():
        if name.split(".")[-1] in ("output", "actor", "critic"):
            assert kind == torch.float32, name
    assert torch.bfloat16 in kinds.values() and all(x.dtype == torch.float32 for x in results)
    torch.testing.assert_close(*losses, rtol=0.05, atol=0.02)


@pytest.mark.slow
@scripts(*LOOPS)
def test_act_exports_for_any_batch_size(script):
    agent, _ = make_agent(script, PIXELS, hidden_size=8, **extensions(script))
    obs, any_batch = random_obs(PIXELS), ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(agent.eval(), (obs,), dynamic_shapes=any_batch).module()
    for rows in (obs[:1], obs[:3]):
        close(exported(rows), agent.act(rows), "forward is not act")


@needs_cuda
@scripts(*LOOPS, "sac")
@pytest.mark.parametrize("compile", [False, True])
def test_a_cuda_run_resumes_and_loads_on_the_cpu(script, compile):
    kwargs = {"kind": "image", "shape": [3, 40, 50]}
    kwargs["actions"] = "box" if needs_box(script) else "discrete"
    train(
        script,
        env_id="toy_envs:Random-v0",
        env_kwargs=kwargs,
        device="cuda",
        compile=compile,
        **extensions(script),
    )
    assert script.train(script.Args(resume="run", total_timesteps=320))["steps"] == 320
    assert (
        script.train(script.Args(resume="run", total_timesteps=384, device="cpu"))["steps"] == 384
    )
    assert not next(script.load("run").parameters()).is_cuda


@needs_cuda
@scripts("fqf")
@pytest.mark.parametrize("where", ["auto", "cpu"])
def test_atari_trains_on_cuda_with_the_buffer_on_either_side(script, where):
    train(
        script,
        env_id="Pong",
        env_kwargs={"max_num_frames_per_episode": 200},
        device="cuda",
        buffer_device=where,
        **extensions(script),
    )
    assert metric("losses/loss")
