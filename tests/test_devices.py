"""Devices and precision. The `meta` device raises on any wait or mix of devices."""

import copy

from common.envs import Step
from common.replay import Batch, Replay, Sequences

import numpy as np
import pytest
import torch
from helpers import (
    ALL,
    BOX_PIXELS,
    BOX_VECTORS,
    CONTINUOUS,
    LESSONS,
    PIXELS,
    SEEING,
    VALUE,
    VECTORS,
    close,
    make_agent,
    metric,
    needs_box,
    random_batch,
    random_obs,
    scripts,
    train,
)
from torch import nn

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def extensions(script):
    flags = {name: True for name in ("double", "dueling", "noisy") if hasattr(script.Args, name)}
    return flags | ({"per": True, "n_step": 3} if hasattr(script.Args, "per") else {})


def spec_for(script, pixels):
    boxes = needs_box(script) or script.Args.algo == "a2c"
    return [[VECTORS, PIXELS], [BOX_VECTORS, BOX_PIXELS]][boxes][pixels]


def loss_inputs(script, agent, args, spec, device="cpu"):
    obs = random_obs(spec).to(device)
    batch = Batch(*(x.to(device) for x in random_batch(spec)))
    if hasattr(script, "Steps"):
        columns = batch._asdict() | {"terminal": batch.rewards > 0.5, "returns": batch.rewards}
        columns["next_actions"] = batch.actions.flip(0)
        return [agent, script.Steps(*map(columns.get, script.Steps._fields)), args]
    if args.algo == "acer":
        obs, ones = torch.stack([obs] * 3), torch.ones(2, 5, device=device)
        policy = torch.rand(2, 5, 3, device=device).softmax(2)
        sequences = Sequences(obs, batch.actions.expand(2, 5), policy, *[ones] * 4)
        return [agent, copy.deepcopy(agent), sequences, args]
    if not hasattr(script, "Rollout"):
        return [agent, copy.deepcopy(agent), batch, *[args] * (args.algo != "ddpg")]
    with torch.no_grad():
        actions = agent.draw(agent.features(obs))
    rollout = script.Rollout(
        obs, actions, *-torch.rand(len(script.Rollout._fields) - 2, 5).to(device)
    )
    return [
        agent,
        rollout,
        *[torch.tensor(0.2, device=device)] * (args.algo in ("ppo", "gail")),
        args,
    ]


def loss_function(script):
    return getattr(script, "compute_loss", None) or script.critic_loss


@scripts(*VALUE, *CONTINUOUS)
@pytest.mark.parametrize("pixels", [False, True])
@pytest.mark.parametrize("storage", ["meta", "cpu"])
def test_replay_and_update_never_wait_for_the_device(script, pixels, storage):
    spec = spec_for(script, pixels)
    agent, args = make_agent(script, spec, hidden_size=8, **extensions(script))
    target = copy.deepcopy(agent.to("meta"))
    replay = Replay(
        spec,
        capacity=50,
        num_envs=5,
        gamma=0.9,
        n_step=3,
        alpha=0.5,
        device="meta",
        storage_device=storage,
    )
    obs, ends = random_obs(spec).to(storage), np.arange(5) == 2
    step = Step(
        obs=obs,
        next_obs=obs,
        reward=np.ones(5, np.float32),
        terminal=ends,
        done=ends,
        episode_return=None,
        episode_length=None,
        info=None,
    )
    for _ in range(12):
        replay.add(obs, random_batch(spec).actions.to(storage), step)
    batch = replay.sample(7, beta=0.4)
    priorities, _ = script.update(agent, target, script.make_optimizers(agent, args), batch, args)
    script.move_target(target, agent, 0.5)
    if storage == "meta":  # from the host, this is the one wait that --buffer-device cpu costs
        replay.update_priorities(batch.indices, priorities)
    assert priorities.is_meta and priorities.shape == (7,)


@scripts(*LESSONS, "pqn", "acer")
@pytest.mark.parametrize("spec", [VECTORS, PIXELS])
def test_the_other_updates_never_wait_for_the_device(script, spec):
    agent, args = make_agent(script, spec)
    *networks, batch, _ = loss_inputs(script, agent.to("meta"), args, spec, "meta")
    optimizer = torch.optim.Adam(agent.parameters())
    optimizers = optimizer if args.algo == "acer" else {"optimizer": optimizer}
    assert script.update(*networks, optimizers, batch, args)["losses/loss"].is_meta


@scripts("a2c", "ppo")
@pytest.mark.parametrize("spec", [VECTORS, PIXELS, BOX_VECTORS])
def test_a_policy_update_never_waits_for_the_device(script, spec):
    agent, args = make_agent(script, spec)
    _, *inputs = loss_inputs(script, agent.to("meta"), args, spec, "meta")
    metrics = script.update(agent, script.make_optimizers(agent, args)["optimizer"], *inputs)
    assert metrics["losses/loss"].is_meta


@scripts(*SEEING)
def test_bfloat16_runs_the_convolutions_and_leaves_outputs_in_float32(script):
    spec, losses, kinds = spec_for(script, True), [], {}
    for precision in ("float32", "bfloat16"):
        torch.manual_seed(0)
        agent, args = make_agent(script, spec, precision=precision, **extensions(script))
        for name, layer in agent.named_modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.register_forward_hook(lambda _, __, y, n=name: kinds.update({n: y.dtype}))
        losses.append(loss_function(script)(*loss_inputs(script, agent, args, spec))[0])
        losses[-1].backward()
    for name, kind in kinds.items():
        if name.split(".")[-1] in ("output", "proposal", "actor", "critic"):
            assert kind == torch.float32, name
    assert torch.bfloat16 in kinds.values() and losses[1].dtype == torch.float32
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=0.05, abs=0.01)


@pytest.mark.slow
@scripts(*SEEING)
@pytest.mark.parametrize("pixels", [False, True])
def test_the_loss_traces_as_one_graph_and_act_exports(script, pixels):
    torch.compiler.reset()
    spec = spec_for(script, pixels)
    agent, args = make_agent(script, spec, hidden_size=8, **extensions(script))
    inputs, losses = loss_inputs(script, agent, args, spec), []
    whole = torch.compile(loss_function(script), fullgraph=True, backend="eager")
    for function in (loss_function(script), whole):
        torch.manual_seed(0)
        losses.append(function(*inputs)[0])
    close(losses[1], losses[0], "tracing changes the loss")
    obs = random_obs(spec)
    any_batch = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(agent.eval(), (obs,), dynamic_shapes=any_batch).module()
    for rows in (obs[:1], obs[:3]):
        close(exported(rows), agent.act(rows), "forward is not act")


@needs_cuda
@scripts(*ALL)
@pytest.mark.parametrize("compile", [False, True])
def test_a_cuda_run_resumes_and_loads_on_the_cpu(script, compile):
    torch.compiler.reset()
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
@scripts(*VALUE)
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
