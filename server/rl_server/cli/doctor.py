"""Checks that a server could start with these settings. It changes nothing, so a server may be running."""

import contextlib
import http.client
import ipaddress
import os
import shutil
import socket
import ssl
from collections.abc import Callable, Iterator

import psutil

from rl_server.config import plugins
from rl_server.config.settings import Settings
from rl_server.gateway import tls
from rl_server.gateway.listener import WILDCARD_HOSTS, Listener
from rl_server.storage.data_folder import DataFolder
from rl_shared.errors import Error, InputError
from rl_shared.findings import Finding
from rl_shared.protocol.link import Link

_MIN_FREE_BYTES = 100 << 20
_TIMEOUT_S = 5.0


def examine(settings: Settings) -> Iterator[Finding]:
    """Yields one finding per check. A check returns its result and any advice, or raises `Error`."""
    checks: dict[str, Callable[[Settings], tuple[str, str]]] = {
        "Port": _check_port,
        "Data folder": _check_folder,
        "Your code": _check_plugins,
        "Device": _check_device,
    }
    if settings.address is not None:
        checks["Address"] = _check_address
    if settings.ray_address is not None:
        checks["Ray"] = _check_ray
    for subject, check in checks.items():
        try:
            yield Finding(subject, *check(settings))
        except Error as error:
            yield Finding(subject, str(error), failed=True)


def require_health(settings: Settings) -> None:
    """Raises `InputError` unless this machine's server with these settings passes its health check."""
    try:
        with socket.create_connection((settings.host, settings.port), _TIMEOUT_S) as sock:
            # Linux routes a connection to 0.0.0.0 to loopback, so the peer's address would mislead.
            bound_host = settings.host if settings.host in WILDCARD_HOSTS else sock.getpeername()[0]
            unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Nothing secret is sent.
            unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
            with contextlib.closing(http.client.HTTPConnection("localhost")) as server:
                server.sock = unverified.wrap_socket(sock) if tls.is_on(settings, bound_host) else sock
                server.request("GET", "/healthz")
                status = server.getresponse().status
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"no server answers on port {settings.port}: {error}") from error
    if status != 200:
        raise InputError(f"the server on port {settings.port} is not healthy; its log has the cause")


def foreign_address_note(settings: Settings) -> str:
    """Returns a note if `address` is a home network's, but not this machine's. That may be a mistake."""
    try:
        address = ipaddress.ip_address(Link.parse(settings.address or "").address[0])
    except (InputError, ValueError):  # It is not set, or it is a name.
        return ""
    own = (each.address.partition("%")[0] for found in psutil.net_if_addrs().values() for each in found)
    if not address.is_private or address.is_loopback or str(address) in own:
        return ""
    return (
        f"{address} is not an address of this machine. That is right behind Docker, WSL2 or a VM that "
        "forwards the port. Otherwise use one that `hostname -I` prints"
    )


def _check_address(settings: Settings) -> tuple[str, str]:
    host, _ = Link.parse(settings.address or "").address
    return f"join links will name {host}", foreign_address_note(settings)


def _check_device(settings: Settings) -> tuple[str, str]:
    from rl_server.training.devices import choose_device

    chosen, reason, fix = choose_device(settings)
    return f"{chosen}: {reason}", fix and f"For a GPU: {fix}"


def _check_ray(settings: Settings) -> tuple[str, str]:
    from rl_server.training.parallel.cluster import check_head

    assert settings.ray_address is not None
    check_head(settings.ray_address)
    return f"the head at {settings.ray_address} answers, and this machine runs a node", ""


def _check_port(settings: Settings) -> tuple[str, str]:
    if DataFolder(settings.data_dir).is_locked():
        require_health(settings)
        return f"this data folder's server runs on {settings.port}, and is healthy", ""
    with Listener(settings.host, settings.port) as listener:
        is_loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    hint = "Other machines can join only with --host 0.0.0.0" if is_loopback else ""
    return f"{settings.port} is free on {settings.host}", hint


def _check_folder(settings: Settings) -> tuple[str, str]:
    path = settings.data_dir.absolute()
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not os.path.isdir(nearest):  # noqa: PTH112 - Path.is_dir raises if permission is denied.
        raise InputError(f"{nearest} is not a folder. Choose another --data-dir")
    if not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
        advice = f"Choose another --data-dir, or: sudo chown -R {os.getuid()} on it"
        raise InputError(f"user {os.getuid()} cannot write to {nearest}. {advice}")
    if (free := shutil.disk_usage(nearest).free) < _MIN_FREE_BYTES:
        raise InputError(f"{path} has only {free / 1e6:.0f} MB free. Make room, or choose another --data-dir")
    return f"{path} can be written, with {free / 1e9:.1f} GB free", ""


def _check_plugins(settings: Settings) -> tuple[str, str]:
    loaded = [
        f"{key} = {name} loads" for key, name in plugins.named(settings).items() if plugins.load(key, name)
    ]
    return ", ".join(loaded) or "none is set", ""
