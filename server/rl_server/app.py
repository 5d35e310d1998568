"""The only place that wires the server's parts together."""

import contextlib
import dataclasses
import logging
import secrets
import socket
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from rl_server.config import plugins
from rl_server.config.settings import Settings
from rl_server.gateway import tls
from rl_server.gateway.listener import EVERYWHERE, Listener
from rl_server.storage.data_folder import DataFolder
from rl_server.storage.players import Players
from rl_shared.protocol.link import Link
from rl_shared.spaces.layout import Spaces

if TYPE_CHECKING:
    from rl_server.gateway.server import Server

_log = logging.getLogger(__name__)

ADMIN_TOKEN_FILE = "admin-token"


class Ready(NamedTuple):
    server: "Server"
    address: Link
    """Without a token."""


@contextlib.contextmanager
def build_server(settings: Settings, settle: Callable[[], None] = lambda: None) -> Iterator[Ready]:
    """`settle` is called whenever a policy has been built."""
    folder = DataFolder(settings.data_dir)
    # These come first, so that a mistake shows before the seconds that torch takes to load.
    with (
        folder.claimed(),
        Listener(settings.host, settings.port) as listener,
        contextlib.ExitStack() as stack,
    ):
        identity = tls.identity(settings, listener.getsockname()[0])
        if (admin_token := settings.token) is None:
            folder.write(
                ADMIN_TOKEN_FILE, admin_token := folder.read(ADMIN_TOKEN_FILE) or secrets.token_hex(16)
            )
        Players(folder).begin()
        server = _server(settings, listener, identity, admin_token, settle, stack)
        local = _local_link(settings, listener, identity)
        address = local if settings.address is None else local.at(settings.address)
        folder.save_address(address, local)
        yield Ready(server, address)


def _server(
    settings: Settings,
    listener: Listener,
    identity: tls.Identity | None,
    admin_token: str,
    settle: Callable[[], None],
    stack: contextlib.ExitStack,
) -> "Server":
    from rl_server.gateway.auth import Auth
    from rl_server.gateway.server import Server
    from rl_server.gateway.state import AppState
    from rl_server.gateway.uplink import Uplink
    from rl_server.runs.manager import RunManager
    from rl_server.training.devices import choose_device, limit_threads

    auth = Auth(admin_token, Players(DataFolder(settings.data_dir)))
    device, reason, _ = choose_device(settings)
    _log.info("Using %s: %s", device, reason)
    limit_threads(settings.threads)
    from rl_server.training.parallel.distributed_learner import hired
    from rl_server.training.trainer import Trainer

    factory = plugins.load("model.custom", settings.model.custom)
    on_update = plugins.load("on_update", settings.on_update)
    group = None
    if settings.learners > 1 or settings.ray_address:
        _log.info("Starting the learners on Ray")
        group = stack.enter_context(hired(settings, has_gpu=device.type == "cuda"))
        for rank, member in enumerate(group.members):
            _log.info("Learner %d: %s", rank, "process {pid} on {host}, using {device}".format_map(member))

    def make_trainer(spaces: Spaces, source: Any, steps: int) -> Trainer:
        trainer = Trainer(settings, device, factory, spaces, source, steps, group)
        settle()
        return trainer

    manager = RunManager(make_trainer, settings, on_update)
    uplink = Uplink(settings.max_upload, settings.max_upload_per_client, secure=identity is not None)
    state = AppState(
        manager, auth, uplink, listener, settings.max_clients, lambda: group.members if group else []
    )
    return Server(state, identity.context if identity else None)


def _local_link(settings: Settings, listener: Listener, identity: tls.Identity | None) -> Link:
    bound_host, port = listener.getsockname()[:2]
    own_name = socket.gethostname() if bound_host in EVERYWHERE else settings.host
    address = Link.to(own_name, port, None, secure=identity is not None)
    return dataclasses.replace(address, pin=identity.pin if identity else None)
