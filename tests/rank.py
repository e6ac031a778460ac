"""What each process of a torchrun test does: train every script, and save what it ends up with."""

import copy
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from algos import dqn, ppo
from common.errors import UserError
from common.extras import compiling
from common.run import Run
from tools.scripts import import_script

import torch
import torch.distributed.nn  # before any group, for the reason in common/distributed.py
from helpers import ALL, VECTORS, flags_of, make_agent, needs_box, random_batch, train

torch.distributed.init_process_group("gloo")
rank, found, start_run = torch.distributed.get_rank(), {}, Run.start


def spy(run, **parts):
    obs = start_run(run, **parts)
    found["latest"] = {"obs": obs, "draw": torch.rand(1), "agent": parts["agent"].state_dict()}
    return obs


Run.start = spy
for algo in ALL:
    script = import_script(algo)
    kwargs = {
        "kind": "image",
        "shape": [3, 9, 9],
        "actions": "box" if needs_box(script) else "discrete",
    }
    flags = flags_of(script, per=True, n_step=2, noisy=True)
    train(script, algo, env_id="toy_envs:Random-v0", env_kwargs=kwargs, **flags)
    result = script.train(script.Args(resume=algo, total_timesteps=320))
    found[algo] = found["latest"] | {"result": result}
train(ppo, "vectors")
found["vectors"] = found["latest"]
compiling._compiled = lambda record, state: lambda: record(*state)  # without the slow C++ step
train(ppo, "compiled", compile=True)
found["compiled"] = found["latest"]
found["score"] = train(dqn, "score", stop_at_return=5.0, eval_every=64)
found["time"] = train(
    ppo, "time", total_timesteps=10**9, max_minutes=0.002 * (1 + 10**6 * (1 - rank))
)
try:
    train(dqn, "score")
except UserError as error:
    found["refusal"] = str(error)

torch.manual_seed(0)
(agent, args), batch, moments = make_agent(dqn), random_batch(VECTORS, 10), ppo.Moments((6,))
half = type(batch)(*(field.chunk(2)[rank] for field in batch))
dqn.update(agent, copy.deepcopy(agent), {"sgd": torch.optim.SGD(agent.parameters(), 1)}, half, args)
moments.update(half.obs)
found |= {"update": agent.state_dict(), "moments": moments.state_dict()}
torch.save(found, f"rank{rank}.pt")
torch.distributed.destroy_process_group()
