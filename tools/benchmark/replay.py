"""The benchmark's `replay` case: the buffer's size and cost at two capacities, beside an update."""

import copy
import time
from statistics import median

from common.envs import Step
from common.flags import apply_preset
from common.replay import Replay
from common.spaces import Spec
from tools.scripts import import_script

import numpy as np
import torch

SPEC = Spec(obs_shape=(4, 84, 84), num_actions=6, stack=4)
CAPACITIES = (100_000, 1_000_000)


def filled_replay(capacity: int, device: torch.device) -> Replay:
    envs = 1000
    replay = Replay(
        SPEC, capacity=capacity, num_envs=envs, gamma=0.99, n_step=3, alpha=0.5, device=device
    )
    obs = torch.randint(256, (envs, *SPEC.obs_shape), dtype=torch.uint8, device=device)
    zeros, no = np.zeros(envs, np.float32), np.zeros(envs, bool)
    step = Step(obs=obs, next_obs=obs, reward=zeros, terminal=no, done=no)
    for _ in range(capacity // envs):
        replay.add(obs, torch.zeros(envs, dtype=torch.long, device=device), step)
    return replay


def time_replay(device: torch.device, rounds: int) -> None:
    """The buffers take turns to feed the headline's update, so caches are as cold as in a run."""
    fqf = import_script("fqf")
    args = apply_preset(fqf.Args(precision="float32"), fqf.PRESETS, SPEC)
    agent = fqf.Agent(SPEC, args).to(device)
    target, optimizers = copy.deepcopy(agent), fqf.make_optimizers(agent, args)
    replays = {capacity: filled_replay(capacity, device) for capacity in CAPACITIES}

    def milliseconds() -> float:
        torch.zeros((), device=device).item()  # waits for the device
        return time.perf_counter() * 1000

    costs: dict[int, list[float]] = {capacity: [] for capacity in replays}
    updates = []
    for _ in range(rounds):
        for capacity, replay in replays.items():
            began = milliseconds()
            batch = replay.sample(args.batch_size)
            drawn = milliseconds()
            priorities, _ = fqf.update(agent, target, optimizers, batch, args)
            updates.append(milliseconds() - drawn)
            replay.update_priorities(batch.indices, priorities)
            costs[capacity].append(milliseconds() - began - updates[-1])
    print(f"\nReplay: drawing {args.batch_size} Atari steps and updating their priorities, on one")
    print(f"thread. The headline's update takes {median(updates):.1f} ms in float32.")
    for capacity, replay in replays.items():
        size = sum(table.nbytes for table in replay.tables().values()) / 1e9
        cost = median(costs[capacity])
        share = f"{cost / median(updates):.1%} of an update"
        print(f"- {capacity:,} steps: {size:.2f} GB, {cost:.2f} ms, {share}")
