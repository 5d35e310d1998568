"""Joins a Ray cluster, or starts a private one that listens on loopback only."""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import socket
import threading
from collections.abc import Iterator

import ray
from ray._common.network_utils import is_localhost
from ray._private import ray_constants
from ray._private.services import find_node_ids
from ray.exceptions import RayError

from rl_server.config.settings import Settings
from rl_server.reaper import reaped
from rl_server.training import NATIVE_JIT_SWITCH
from rl_server.training.devices import require_a_gpu_each
from rl_server.training.parallel.ray_workaround import kept_off_the_network
from rl_shared.errors import InputError

_ANSWER_S = 5.0


@contextlib.contextmanager
def connect(settings: Settings, *, has_gpu: bool) -> Iterator[bool]:
    """Connects this process to Ray, and yields whether each learner gets a GPU."""
    with contextlib.ExitStack() as stack:
        # Ray puts Unix sockets in this folder, and their paths must be short.
        scope = stack.enter_context(reaped("rl-ray-", "/tmp"))
        scratch = str(scope.folder)
        stack.callback(ray.shutdown)
        if settings.ray_address is None:
            stack.enter_context(kept_off_the_network(scratch))
            stack.enter_context(_environment(_private_variables()))
            with _environment(scope.environment):
                _start_private(settings.learners, has_gpu, scratch)
            yield has_gpu
        else:
            _join(settings.ray_address)
            if all(is_localhost(node["NodeManagerAddress"]) for node in ray.nodes()):
                stack.enter_context(kept_off_the_network(scratch))
            yield _choose_resources(settings)


def _private_variables() -> dict[str, str]:
    """Ray's and torch's own settings for the private Ray. Its processes inherit them."""
    return {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Ray's default is 15, at which learners get almost no CPU while anything else is running.
        "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112
    }


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _start_private(learners: int, has_gpu: bool, scratch: str) -> None:
    # Ray's default size seldom fits a container's shared memory, and Ray then falls back to the disk.
    store_bytes = min(max(int(0.8 * shutil.disk_usage("/dev/shm").free), 128 << 20), 4 << 30)
    resources = {"num_cpus": learners, "num_gpus": learners * has_gpu, "object_store_memory": store_bytes}
    _init("local", _temp_dir=scratch, **resources)


def _init(address: str, **options: object) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR, **options)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Ray's handler would turn a clean stop into a failure.


def check_head(address: str) -> None:
    """Raises at once if this machine cannot join the cluster. Ray itself would keep trying for minutes."""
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
    # Other machines must be able to call back, so this process cannot listen on loopback only.
    ray_constants.ENABLE_RAY_CLUSTER = not is_localhost(_host_and_port(address)[0])
    try:
        # A learner's process loads torch before this package, which is too late to set the variable there.
        _init(address, runtime_env={"env_vars": {NATIVE_JIT_SWITCH: os.environ[NATIVE_JIT_SWITCH]}})
    except (OSError, RuntimeError, ValueError, RayError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {error}") from error


def _choose_resources(settings: Settings) -> bool:
    """Returns whether the learners go on GPUs. Raises if the cluster has too few GPUs or CPUs for them."""
    cpus, gpus = (int(ray.cluster_resources().get(kind, 0)) for kind in ("CPU", "GPU"))
    on_gpus = settings.device == "cuda" or (settings.device == "auto" and gpus > 0)
    if on_gpus:
        require_a_gpu_each(settings.learners, gpus, "the Ray cluster has")
    elif settings.learners > cpus:
        raise InputError(f"{settings.learners} learners need a CPU each, but the Ray cluster has {cpus}")
    return on_gpus
