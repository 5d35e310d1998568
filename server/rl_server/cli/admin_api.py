"""Calls the API of the server that runs on this machine with a given data folder."""

import contextlib
import http.client
import json
import socket
import ssl
from typing import Any
from urllib.parse import urlencode

from rl_server.app import ADMIN_TOKEN_FILE
from rl_server.config.settings import Settings
from rl_server.storage.data_folder import DataFolder
from rl_shared.errors import Error, InputError
from rl_shared.protocol.link import pin_of

_TIMEOUT_S = 60.0


class AdminApi:
    """The command's own thread owns it."""

    def __init__(self, settings: Settings) -> None:
        folder = DataFolder(settings.data_dir)
        self._link = folder.direct_address()
        if not folder.is_locked():
            raise InputError(f"no server is running with the data folder {folder.path}; start it first")
        self._token = settings.token or folder.read(ADMIN_TOKEN_FILE)

    def call(self, method: str, path: str, body: object = None, **query: object) -> Any:
        """Returns the answer's JSON, or raises `Error` with the server's own explanation."""
        headers = {"Authorization": f"Bearer {self._token}".encode(), "Content-Type": b"application/json"}
        given = urlencode({key: x for key, x in query.items() if x is not None}, errors="replace")
        try:
            with contextlib.closing(self._connect()) as server:
                server.request(method, f"{path}?{given}", None if body is None else json.dumps(body), headers)
                response = server.getresponse()
                answer = json.load(response)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Error(f"the server at {self._link.url} does not answer: {error}") from error
        if response.status in (401, 403):
            raise InputError("the server has another admin's token; pass it as --token, or set RL_TOKEN")
        if response.status != 200:
            raise Error(answer["detail"])
        return answer

    def _connect(self) -> http.client.HTTPConnection:
        host, port = self._link.address
        # A server on all addresses gives this machine's name, which need not resolve.
        host = "localhost" if host == socket.gethostname() else host
        if not self._link.secure:
            return http.client.HTTPConnection(host, port, _TIMEOUT_S)
        # An authority's certificate has the server's public name. The lock has shown that the port is its.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        server = http.client.HTTPSConnection(host, port, timeout=_TIMEOUT_S, context=context)
        server.connect()
        if self._link.pin not in (None, pin_of(server.sock.getpeercert(binary_form=True) or b"")):
            server.close()
            raise Error(f"{self._link.url} has another certificate than this data folder's server")
        return server
