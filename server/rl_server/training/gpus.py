"""Finds out whether torch can use a GPU on this machine and, if it cannot, why.

Ray is not consulted, because its count of GPUs can differ from torch's.
"""

import ctypes
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

_VARIABLE = "CUDA_VISIBLE_DEVICES"


class Obstacle(NamedTuple):
    """Why no GPU can be used, and what the user can do about it. Immutable, so any thread may read it."""

    cause: str
    fix: str


@dataclass(frozen=True)
class Machine:
    """The facts about a machine that decide whether a GPU is usable. Immutable, so any thread may read it."""

    torch_version: str
    torch_cuda: str | None
    """The CUDA version that torch was built for, such as 13.0. None for a build without CUDA."""
    driver_cuda: tuple[int, int] | None
    """The newest CUDA version that the NVIDIA driver supports. None without a driver."""
    visible_devices: str | None
    """The value of CUDA_VISIBLE_DEVICES, or None if it is unset."""
    in_container: bool
    gpus: tuple[str, ...]
    """The names of the GPUs that torch can use."""
    torch_message: str = ""
    """The first line of torch's warning or error, if it can use no GPU."""

    @classmethod
    def here(cls) -> "Machine":
        """Inspects this machine. That initialises CUDA if there is a GPU."""
        contained = any(Path(marker).exists() for marker in ("/.dockerenv", "/run/.containerenv"))
        software = torch.__version__, torch.version.cuda, _driver_cuda()
        return cls(*software, os.environ.get(_VARIABLE), contained, *_try_gpus())

    def obstacle(self) -> Obstacle | None:
        """Returns the first problem to fix before training on a GPU, or None if there is no problem."""
        listed = [entry.strip() for entry in (self.visible_devices or "").split(",")]
        if self.visible_devices is not None and listed[0] in ("", "-1"):
            return Obstacle(
                f"{_VARIABLE} is {self.visible_devices!r}, which hides every GPU", f"Unset {_VARIABLE}"
            )
        # Some drivers accept a GPU that is listed twice, and two learners would then silently share it.
        if len(named := [entry for entry in listed if entry]) > len(set(named)):
            once = ",".join(dict.fromkeys(named))
            return Obstacle(
                f"{_VARIABLE} is {self.visible_devices!r}, which names a GPU twice", f"Set it to {once}"
            )
        return None if self.gpus else self._missing_software() or self._missing_gpu()

    def _missing_software(self) -> Obstacle | None:
        override = "start with `docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build`"
        if self.torch_cuda is None:
            reinstall = "Install a CUDA build: see https://pytorch.org/get-started/locally"
            cause = f"torch {self.torch_version} was built without CUDA"
            return Obstacle(cause, f"{reinstall}. In Docker, {override}" if self.in_container else reinstall)
        if self.driver_cuda is None and self.in_container:
            fix = f"Give the host the NVIDIA driver and the NVIDIA Container Toolkit, and {override}"
            return Obstacle("this container has no access to a GPU", fix)
        if self.driver_cuda is None:
            fix = "Install it, until `nvidia-smi` works. Under WSL2, install it in Windows"
            return Obstacle("there is no NVIDIA driver", fix)
        # A driver supports every CUDA release of its own major version.
        if self.driver_cuda[0] < int(self.torch_cuda.partition(".")[0]):
            has = "{}.{}".format(*self.driver_cuda)
            cause = f"the NVIDIA driver is too old: it supports CUDA {has}, and torch needs {self.torch_cuda}"
            return Obstacle(cause, f"Upgrade the driver, or install a torch built for CUDA {has} or older")
        return None

    def _missing_gpu(self) -> Obstacle:
        detail = f" ({self.torch_message})" if self.torch_message else ""
        if self.visible_devices is not None:
            cause = f"torch can use no GPU with {_VARIABLE} = {self.visible_devices!r}{detail}"
            return Obstacle(cause, "Compare it with `nvidia-smi -L`, or unset it")
        fix = "Check that `nvidia-smi` lists one that this torch supports. After a driver update, reboot"
        return Obstacle(f"the driver is there, but torch can use no GPU{detail}", fix)


def _driver_cuda() -> tuple[int, int] | None:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def _try_gpus() -> tuple[tuple[str, ...], str]:
    """Returns the names of the usable GPUs and, if there are none, the first line of torch's message."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            if torch.cuda.is_available():
                # A GPU too old or too new for this build is listed all the same, and fails at its first use.
                torch.ones(1, device="cuda").add(1).item()
                return tuple(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))), ""
            detail = str(warned[0].message) if warned else ""
        except RuntimeError as error:
            detail = str(error)
    return (), detail.strip().partition("\n")[0].partition(" (Triggered internally")[0]
