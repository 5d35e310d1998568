"""Refuses a policy whose update cannot fit in memory, before any game has played a batch for it.

The need is a lower bound and the room an upper bound, so nothing that could train is refused. An update that
fails all the same is reported by `out_of_memory.py`.
"""

import contextlib
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from pydantic import ByteSize
from torch import Tensor

from rl_server.training.algo.learner import Learner
from rl_server.training.interface import OutOfMemoryError

_BATCH_COPIES = 2
"""An update holds each observation at least as it was uploaded, and in the `RolloutBatch`."""
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def require_room(learner: Learner, *, runs_minibatches: bool) -> None:
    """Raises `OutOfMemoryError`, naming the setting to lower and a value that it must stay below.

    `runs_minibatches` is false if other processes, perhaps on other machines, take the gradient steps.
    """
    train, room = learner.settings.train, host_room()
    step_bytes = _BATCH_COPIES * learner.spaces.observations.dtype.itemsize
    _require("train.batch_size", train.batch_size, step_bytes, room, "the server's memory")
    if not runs_minibatches:
        return
    if learner.device.type == "cuda":
        room, place = torch.cuda.get_device_properties(learner.device).total_memory, "the GPU's memory"
    else:
        room, place = room - train.batch_size * step_bytes, "the memory that the batch leaves"
    steps = min(train.minibatch_size, train.batch_size)
    _require("train.minibatch_size", steps, activation_bytes(learner), room, place)


def host_room() -> int:
    """Returns the most bytes that this process could still allocate, if it had the machine to itself."""
    used, swap = psutil.Process().memory_info(), psutil.swap_memory().total
    rooms = [min([psutil.virtual_memory().total, *_cgroup_limits()]) + swap - used.rss]
    for kind, taken in (resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, getattr(used, "data", 0)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(limit - taken)
    return max(min(rooms), 0)


def activation_bytes(learner: Learner) -> int:
    """Returns what the backward pass keeps for each step of a minibatch, by measuring two small ones."""
    return max(_saved_bytes(learner, 4) - _saved_bytes(learner, 2), 0) // 2


def _saved_bytes(learner: Learner, rows: int) -> int:
    actor, critic, saved = learner.module.actor, learner.module.critic, {}

    def count(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()  # Slices of one tensor share it.
        saved[storage._cdata] = storage.nbytes()
        return tensor.detach()

    def predict() -> object:
        # A memory's share depends on how the steps are cut into rows, so it is left out.
        inputs = actor.example_inputs(rows)
        remembered = torch.zeros(rows, actor.network.memory_output_width, device=learner.device)
        return actor.network.body(inputs), critic(inputs, [remembered])

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        predict()
    # A module that keeps a tensor from a pass with gradients, as weight norm does, cannot be copied.
    with torch.no_grad():
        predict()
    return sum(saved.values())


def _cgroup_limits() -> Iterator[int]:
    """Yields the limits that Docker or systemd has put on this process's control group and its parents."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            for each in (Path(group), *Path(group).parents):
                # A group with no limit has no such file, or has "max" in it.
                with contextlib.suppress(OSError, ValueError):
                    yield int((_CGROUP_ROOT / controller / each.relative_to("/") / name).read_text())


def _require(setting: str, steps: int, step_bytes: int, room: int, place: str) -> None:
    if steps * step_bytes > room:
        needed, there = (ByteSize(each).human_readable(True, " ") for each in (steps * step_bytes, room))
        raise OutOfMemoryError(
            f"{setting} = {steps} needs at least {needed}, and {place} has room for {there}. Set it well "
            f"below {room // step_bytes}, shrink the observations, or give the server more memory"
        )
