"""Chooses the device to train on, and limits torch's CPU threads and the memory that threads keep."""

import ctypes
import os
from typing import NamedTuple

import torch

from rl_server.config.settings import Settings
from rl_server.training.gpus import Machine
from rl_shared.errors import InputError

_M_ARENA_MAX = -8
"""The number of that option of `mallopt`, in glibc's malloc.h."""


class Choice(NamedTuple):
    """The device to train on, and the reason for it. Immutable, so any thread may read it."""

    device: torch.device
    reason: str
    fix: str = ""
    """What the user can do to get a GPU, if none could be used."""


def choose_device(settings: Settings) -> Choice:
    """Chooses the device of the server's own process, where the learner trains if there is only one.

    Raises `InputError` if a GPU is required but none is usable, or if the GPUs are misconfigured or too few.
    """
    if settings.device == "cpu":
        return Choice(torch.device("cpu"), "the device is set to cpu")
    machine = Machine.here()
    if (obstacle := machine.obstacle()) is None:
        if settings.ray_address is None:
            require_a_gpu_each(settings.learners, len(machine.gpus), "torch can use")
        return Choice(torch.device("cuda", 0), f"torch can use the {machine.gpus[0]}")
    # If torch has working GPUs despite the obstacle, falling back to the CPU would be a silent slowdown.
    if settings.device == "cuda" or machine.gpus:
        raise InputError(f"cannot train on a GPU: {obstacle.cause}. {obstacle.fix}, or use --device cpu")
    return Choice(torch.device("cpu"), *obstacle)


def require_a_gpu_each(learners: int, gpus: int, where: str) -> None:
    """Raises `InputError` if there are fewer GPUs than learners, because Ray would wait for them for ever."""
    if learners > gpus:
        fewer = f"--learners {gpus}, or " if gpus else ""
        raise InputError(f"{learners} learners need a GPU each, but {where} {gpus}. Use {fewer}--device cpu")


def limit_threads(threads: int | None) -> None:
    """Sets the number of torch's CPU threads. The default is half the cores, and at most 4."""
    # On small networks torch's threads mostly spin, and they would starve the gateway and any local game.
    torch.set_num_threads(threads or max(1, min(4, (os.cpu_count() or 1) // 2)))


def share_one_heap() -> None:
    """Lets any thread reuse memory that another has freed. With images, that lowers the peak by a tenth."""
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
