"""Where to train, and the reason."""

import os
from typing import NamedTuple

import torch

from rl_server.config.settings import Settings
from rl_server.training.gpus import Machine
from rl_shared.errors import InputError


class Choice(NamedTuple):
    device: torch.device
    reason: str
    fix: str = ""
    """What would get a GPU, if none could be used."""


def choose_device(settings: Settings) -> Choice:
    """For the server's own process: its encoder, and its learner if there is only one."""
    if settings.device == "cpu":
        return Choice(torch.device("cpu"), "the device is set to cpu")
    machine = Machine.here()
    if (obstacle := machine.obstacle()) is None:
        if settings.ray_address is None:
            require_a_gpu_each(settings.learners, len(machine.gpus), "torch can use")
        return Choice(torch.device("cuda", 0), f"torch can use the {machine.gpus[0]}")
    # torch could go on with these GPUs, so the CPU would be a silent step down.
    if settings.device == "cuda" or machine.gpus:
        raise InputError(f"cannot train on a GPU: {obstacle.cause}. {obstacle.fix}, or use --device cpu")
    return Choice(torch.device("cpu"), *obstacle)


def require_a_gpu_each(learners: int, gpus: int, where: str) -> None:
    """Ray would wait for the missing ones for ever."""
    if learners > gpus:
        fewer = f"--learners {gpus}, or " if gpus else ""
        raise InputError(f"{learners} learners need a GPU each, but {where} {gpus}. Use {fewer}--device cpu")


def limit_threads(threads: int | None) -> None:
    # On small networks torch's threads mostly spin, and they would starve the gateway and any local game.
    torch.set_num_threads(threads or max(1, min(4, (os.cpu_count() or 1) // 2)))
