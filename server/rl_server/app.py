"""Builds the server's parts and connects them. Nothing else knows about all of them."""

import contextlib
import dataclasses
import logging
import secrets
import socket
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from rl_server.config import plugins
from rl_server.config.settings import Settings
from rl_server.gateway import tls
from rl_server.gateway.listener import WILDCARD_HOSTS, Listener
from rl_server.storage.data_folder import DataFolder
from rl_server.storage.players import Players
from rl_shared.protocol.link import Link
from rl_shared.spaces.layout import Spaces

if TYPE_CHECKING:
    from rl_server.gateway.server import Server

_log = logging.getLogger(__name__)

ADMIN_TOKEN_FILE = "admin-token"


class BuiltServer(NamedTuple):
    """A server that holds its port and its data folder, and that the calling thread can now run."""

    server: "Server"
    address: Link
    """The join link, without a token."""


@contextlib.contextmanager
def build_server(
    settings: Settings, after_model_built: Callable[[], None] = lambda: None
) -> Iterator[BuiltServer]:
    """Leaving the context releases the port, the data folder and any Ray processes."""
    folder = DataFolder(settings.data_dir)
    # These steps come first, so that a mistake shows before the seconds that torch takes to load.
    with (
        folder.locked(),
        Listener(settings.host, settings.port) as listener,
        contextlib.ExitStack() as stack,
    ):
        identity = tls.identity(settings, listener.getsockname()[0])
        if (admin_token := settings.token) is None:
            admin_token = folder.read(ADMIN_TOKEN_FILE) or secrets.token_hex(16)
            folder.write(ADMIN_TOKEN_FILE, admin_token)
        Players(folder).ensure_default()
        server = _connect_parts(settings, listener, identity, admin_token, after_model_built, stack)
        local = _local_link(settings, listener, identity)
        address = local if settings.address is None else local.at(settings.address)
        folder.save_address(address, local)
        yield BuiltServer(server, address)


def _connect_parts(
    settings: Settings,
    listener: Listener,
    identity: tls.Identity | None,
    admin_token: str,
    after_model_built: Callable[[], None],
    stack: contextlib.ExitStack,
) -> "Server":
    # These imports take seconds, which the commands other than `serve` should not pay.
    from rl_server.gateway.auth import Auth
    from rl_server.gateway.server import Server
    from rl_server.gateway.state import AppState
    from rl_server.gateway.uplink import Uplink
    from rl_server.runs.manager import RunManager
    from rl_server.training.devices import choose_device, limit_threads, share_one_heap
    from rl_server.training.interface import Source

    auth = Auth(admin_token, Players(DataFolder(settings.data_dir)))
    device, reason, _ = choose_device(settings)
    _log.info("Using %s: %s", device, reason)
    limit_threads(settings.threads)
    share_one_heap()
    # Ray is imported last, so that a problem with the GPU shows first.
    from rl_server.training.parallel.distributed_learner import start_learners
    from rl_server.training.trainer import Trainer

    for key, name in plugins.named(settings).items():
        plugins.load(key, name)  # A mistake shows now, and not when the policy's first client comes.
    distributed = None
    if settings.learners > 1 or settings.ray_address:
        _log.info("Starting the learners on Ray")
        distributed = stack.enter_context(start_learners(settings, has_gpu=device.type == "cuda"))
        for rank, each in enumerate(distributed.workers):
            _log.info("Learner %d: process %d on %s, using %s", rank, each.pid, each.host, each.device)

    def make_trainer(own: Settings, spaces: Spaces, source: Source, steps: int) -> Trainer:
        factory = plugins.load("model.custom", own.model.custom)
        trainer = Trainer(own, device, factory, spaces, source, steps, distributed)
        after_model_built()
        return trainer

    state = AppState(
        manager=RunManager(make_trainer, settings),
        auth=auth,
        uplink=Uplink(settings.max_upload, settings.max_upload_per_client, secure=identity is not None),
        listener=listener,
        max_clients=settings.max_clients,
        learners=lambda: distributed.workers if distributed else [],
    )
    return Server(state, identity.context if identity else None)


def _local_link(settings: Settings, listener: Listener, identity: tls.Identity | None) -> Link:
    """Returns the link to the port itself, as opposed to a router or proxy in front of it."""
    bound_host, port = listener.getsockname()[:2]
    own_name = socket.gethostname() if bound_host in WILDCARD_HOSTS else settings.host
    address = Link.to(own_name, port, None, secure=identity is not None)
    return dataclasses.replace(address, pin=identity.pin if identity else None)
