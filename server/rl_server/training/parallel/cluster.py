"""Joins a Ray cluster, or starts a private one that keeps to loopback."""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import ray
from ray._common.network_utils import is_localhost
from ray._private import ray_constants
from ray._private.node import Node
from ray._private.services import find_node_ids
from ray.exceptions import RayError
from ray.train.torch import config as torch_backend

from rl_server.config.settings import Settings
from rl_server.training.devices import require_a_gpu_each
from rl_shared.errors import InputError

_ANSWER_S = 5.0


class Cluster(NamedTuple):
    on_gpus: bool
    """Whether the learners get a GPU each."""
    scratch: str | None
    """A folder that all of them can reach, if they are all on this machine."""

    def meeting(self) -> contextlib.AbstractContextManager[object]:
        """On one machine, new learners meet through a file. torch's own way opens a port to the network."""
        if self.scratch is None:
            return contextlib.nullcontext()
        url = f"file://{self.scratch}/meeting-{secrets.token_hex(8)}"

        def meet(**options: Any) -> None:
            from ray.train.torch.config import _setup_torch_process_group  # In the learner's process.

            _setup_torch_process_group(**options | {"init_method": url})

        return mock.patch.object(torch_backend, "_setup_torch_process_group", meet)


@contextlib.contextmanager
def connected(settings: Settings, *, has_gpu: bool) -> Iterator[Cluster]:
    with contextlib.ExitStack() as stack:
        # Ray's sockets go in there, and their paths must be short.
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="rl-ray-", dir="/tmp"))
        stack.callback(ray.shutdown)
        if settings.ray_address is None:
            own = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
            stack.enter_context(mock.patch.dict(os.environ, own, RAY_AUTH_TOKEN=secrets.token_hex(32)))
            with without_dashboard():
                count = settings.learners
                # Ray's own choice seldom fits a container's shared memory, and it then takes the disk.
                room = min(max(int(0.8 * shutil.disk_usage("/dev/shm").free), 128 << 20), 4 << 30)
                _init(
                    "local",
                    num_cpus=count,
                    num_gpus=count * has_gpu,
                    object_store_memory=room,
                    _temp_dir=scratch,
                )
            yield Cluster(has_gpu, scratch)
        else:
            _join(settings.ray_address)
            all_here = all(is_localhost(node["NodeManagerAddress"]) for node in ray.nodes())
            on_gpus = _check_room(settings)
            yield Cluster(on_gpus, scratch if all_here else None)


def without_dashboard() -> contextlib.AbstractContextManager[object]:
    """Ray starts that process even when told not to, and it then probes the clouds' metadata addresses."""
    return mock.patch.object(Node, "start_api_server")


def _init(address: str, **options: object) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR, **options)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray's own would turn a clean stop into a failure.


def check_head(address: str) -> None:
    """Ray itself would try for minutes."""
    try:
        socket.create_connection(_host_and_port(address), _ANSWER_S).close()
    except OSError as error:
        advice = "Use the address that `ray start --head` printed"
        raise InputError(f"no Ray head answers at {address}: {error}. {advice}") from error
    if not find_node_ids():
        raise InputError(f"this machine must be a node of the cluster; run `ray start --address {address}`")


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _join(address: str) -> None:
    check_head(address)
    # Other machines must be able to call back, so this process cannot keep to loopback.
    ray_constants.ENABLE_RAY_CLUSTER = not is_localhost(_host_and_port(address)[0])
    try:
        _init(address)
    except (OSError, RuntimeError, ValueError, RayError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {error}") from error


def _check_room(settings: Settings) -> bool:
    """Returns whether the learners go on GPUs."""
    cpus, gpus = (int(ray.cluster_resources().get(kind, 0)) for kind in ("CPU", "GPU"))
    on_gpus = settings.device == "cuda" or (settings.device == "auto" and gpus > 0)
    if on_gpus:
        require_a_gpu_each(settings.learners, gpus, "the Ray cluster has")
    elif settings.learners > cpus:
        raise InputError(f"{settings.learners} learners need a CPU each, but the Ray cluster has {cpus}")
    return on_gpus
