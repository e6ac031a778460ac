"""What each process of a torchrun test does: train every script, and save what it ends up with."""

import copy
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from algos import dqn, ppo
from common.errors import UserError
from common.extras import compiling
from common.run import Run
from common.spaces import Scaler
from tools.scripts import import_script

import torch
from helpers import (
    ALL,
    VECTORS,
    flags_of,
    make_agent,
    needs_box,
    random_batch,
    train,
    train_briefly,
)
from torch.utils._pytree import tree_map

train_briefly(dqn, "first")  # which meets the other process, and leaves it, by itself
found = {"threads": str([file.read_text() for file in Path("/proc/self/task").glob("*/comm")])}
torch.distributed.init_process_group("gloo")
rank, start_run = torch.distributed.get_rank(), Run.start


def spy(run, **parts):
    obs = start_run(run, **parts)
    found["latest"] = {"obs": obs, "draw": torch.rand(1), "agent": parts["agent"].state_dict()}
    return obs


Run.start = spy
for algo in ALL:
    script = import_script(algo)
    actions = "box" if needs_box(script) else "discrete"
    kwargs = {"kind": "image", "shape": [3, 9, 9], "actions": actions}
    flags = flags_of(script, per=True, n_step=2, noisy=True, num_steps=4)
    result = train_briefly(script, algo, env_id="toy_envs:Random-v0", env_kwargs=kwargs, **flags)
    if algo in ("dqn", "ppo", "vqn"):
        result = script.train(script.Args(resume=algo, total_timesteps=96))
    found[algo] = found["latest"] | {"result": result}
compiling._compiled = lambda record, state: lambda: record(*state)  # without the slow C++ step
for name in ("vectors", "compiled"):
    train(ppo, name, compile=name == "compiled", update_epochs=1)
    found[name] = found["latest"]
found["score"] = train(dqn, "score", stop_at_return=5.0, eval_every=64)
found["time"] = train(ppo, "time", total_timesteps=10**9, max_minutes=0.002 if rank else 1000)
try:
    train(dqn, "score")
except UserError as error:
    found["refusal"] = str(error)

torch.manual_seed(0)
(agent, args), batch, moments = make_agent(dqn), random_batch(VECTORS, 10), Scaler(VECTORS)
half = tree_map(lambda field: field.chunk(2)[rank], batch)
dqn.update(agent, copy.deepcopy(agent), {"sgd": torch.optim.SGD(agent.parameters(), 1)}, half, args)
moments.update(half.obs)
found |= {"update": agent.state_dict(), "moments": moments.state_dict()}
torch.save(found, f"rank{rank}.pt")
torch.distributed.destroy_process_group()
