"""Finds out whether torch can use a GPU on this machine and, if it cannot, why.

Ray is not consulted, because its count of GPUs can differ from torch's.
"""

import ctypes
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from rl_server import builds

_VARIABLE = "CUDA_VISIBLE_DEVICES"
_GPU_OVERRIDE = "start with `docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build`"


class Obstacle(NamedTuple):
    """Why no GPU can be used, and what the user can do about it. Immutable, so any thread may read it."""

    cause: str
    fix: str


class Card(NamedTuple):
    """A GPU that the driver lists. Immutable, so any thread may read it."""

    name: str
    capability: tuple[int, int]
    """NVIDIA's compute capability, such as (6, 1)."""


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
    unsupported: Card | None = None
    """The first card that this build of torch has no code for."""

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
        if self.torch_cuda is None:
            cause = f"torch {self.torch_version} was built without CUDA"
            older = f"Use {builds.CUDA_12_BUILD} instead for a GTX 10xx or V100, or a driver older than 580"
            return Obstacle(cause, f"Install a CUDA build: {self._install(builds.CUDA_13_BUILD)}. {older}")
        if self.driver_cuda is None and self.in_container:
            fix = f"Give the host the NVIDIA driver and the NVIDIA Container Toolkit, and {_GPU_OVERRIDE}"
            return Obstacle("this container has no access to a GPU", fix)
        if self.driver_cuda is None:
            fix = "Install it, until `nvidia-smi` works. Under WSL2, install it in Windows"
            return Obstacle("there is no NVIDIA driver", fix)
        # A driver supports every CUDA release of its own major version.
        if self.driver_cuda[0] < int(self.torch_cuda.partition(".")[0]):
            has = "{}.{}".format(*self.driver_cuda)
            cause = f"the NVIDIA driver is too old: it supports CUDA {has}, and torch needs {self.torch_cuda}"
            fix = "Upgrade the driver"
            if self.driver_cuda[0] == 12:
                fix += ", or install the build for CUDA 12, which a GTX 10xx or V100 needs in any case: "
                fix += self._install(builds.CUDA_12_BUILD)
            return Obstacle(cause, fix)
        return self._wrong_build(self.unsupported) if self.unsupported else None

    def _wrong_build(self, card: Card) -> Obstacle:
        capability = "compute capability {}.{}".format(*card.capability)
        cause = f"torch's CUDA {self.torch_cuda} build has no code for the {card.name} ({capability})"
        if (build := builds.for_card(card.capability)) == builds.CPU_BUILD:
            return Obstacle(f"{cause}, and nor has any other", "Use a card of compute capability 5.0 or more")
        return Obstacle(f"{cause}, which needs the {build} build", f"Install it: {self._install(build)}")

    def _install(self, build: str) -> str:
        """Returns how to get that build of the installed release of torch."""
        index, release = builds.torch_index(build), self.torch_version.partition("+")[0]
        with_pip = f"`pip install torch=={release}+{build} --index-url {index}`"
        in_docker = f"In Docker, set TORCH_INDEX={index} in .env, and {_GPU_OVERRIDE}"
        return f"{with_pip}. {in_docker}" if self.in_container else with_pip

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


def _try_gpus() -> tuple[tuple[str, ...], str, Card | None]:
    """Returns the last three fields of `Machine`."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            if torch.cuda.is_available():
                names, unsupported = _list_cards()
                if names:
                    torch.ones(1, device="cuda").add(1).item()
                return names, "", unsupported
            detail = str(warned[0].message) if warned else ""
        except RuntimeError as error:
            detail = str(error)
    return (), detail.strip().partition("\n")[0].partition(" (Triggered internally")[0], None


def _list_cards() -> tuple[tuple[str, ...], Card | None]:
    """Returns the names of the cards before the first that torch has no code for, and that card.

    torch lists such a card all the same, and it fails at its first use. Learners take the cards in order.
    """
    names: list[str] = []
    for index in range(torch.cuda.device_count()):
        card = Card(torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index))
        if not _has_code_for(card):
            return tuple(names), card
        names.append(card.name)
    return tuple(names), None


def _has_code_for(card: Card) -> bool:
    """Machine code (sm_86) runs on later cards of its major version, and PTX (compute_86) on any later."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not targets or any(  # A build for AMD's cards has none of these.
        (int(major), int(minor)) <= card.capability
        and (kind == "compute" or int(major) == card.capability[0])
        for kind, major, minor in targets
    )
