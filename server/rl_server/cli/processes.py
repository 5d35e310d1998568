"""Runs a real server and real clients as child processes on loopback. No child outlives the parent."""

import contextlib
import http.client
import json
import os
import secrets
import subprocess
import sys
import time
from typing import Any

from rl_server.reaper import reaped
from rl_server.storage.data_folder import DataFolder
from rl_shared.errors import Error

_START_TIMEOUT_S = 120.0


class Processes(contextlib.ExitStack):
    """The child processes of a demo, benchmark or test. The thread that creates it owns it.

    Leaving its `with` block kills every child and removes their files.
    """

    def __init__(self) -> None:
        super().__init__()
        self.token = secrets.token_hex(16)
        self.port = 0
        self._flags: tuple[str, ...] = ()
        self.children: dict[str, subprocess.Popen[bytes]] = {}
        self._scope = self.enter_context(reaped("rl-demo-"))
        self._folder = self._scope.folder
        self.data_dir = self._folder / "data"

    def start_server(self, *flags: str) -> None:
        """Starts a server, and returns once it is listening."""
        self._flags = flags
        self.restart_server()

    def restart_server(self) -> None:
        """Starts a server with the same flags, folder and port. The caller must stop the old one first."""
        if "server" in self.children:
            self.children["server"].wait()
            (self.data_dir / "address").unlink()
        location_flags = "--port", str(self.port), "--data-dir", str(self.data_dir)
        self._start("server", "rl_server", "serve", *location_flags, *self._flags)
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not (self.data_dir / "address").exists():
            self.check()
            if time.monotonic() > deadline:
                raise Error(
                    f"the server did not start within {_START_TIMEOUT_S:.0f} s:\n{self.log('server')}"
                )
            time.sleep(0.1)
        self.port = DataFolder(self.data_dir).address().address[1]

    def start_client(self, env_id: str, *flags: str, port: int | None = None) -> None:
        """Starts a client. Pass `port` to connect through a proxy instead of directly to the server."""
        name, link = f"client-{len(self.children)}", f"ws://127.0.0.1:{port or self.port}"
        client_flags = ("--server", link, "--name", name, "--cache-dir", str(self._folder / name))
        self._start(name, "rl_client", "play", env_id, *client_flags, *flags)

    def status(self) -> dict[str, Any]:
        """Returns the server's answer to `/api/status`."""
        self.check()
        status: dict[str, Any] = json.loads(self.get("/api/status"))
        return status

    def get(self, path: str) -> bytes:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as server:
            server.request("GET", path, headers={"Authorization": f"Bearer {self.token}"})
            return server.getresponse().read()

    def wait_for_clients(self) -> None:
        """Returns once all have ended, as they do when training has finished. Raises if one has failed."""
        for name in self.children.keys() - {"server"}:
            if self.children[name].wait() == 0:
                del self.children[name]
        self.check()

    def check(self) -> None:
        """Raises `Error` if any child has exited."""
        for name, child in self.children.items():
            if child.poll() is not None:
                raise Error(f"{name} stopped with status {child.returncode}:\n{self.log(name)}")

    def log(self, name: str) -> str:
        """Returns the end of a child's output."""
        return (self._folder / f"{name}.log").read_text(errors="replace")[-4000:]

    def _start(self, name: str, module: str, *arguments: str) -> None:
        # The user's own RL_* variables are meant for their own server.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RL_")}
        environment |= self._scope.environment | {"RL_TOKEN": self.token}
        with (self._folder / f"{name}.log").open("ab") as log:
            child = self.children[name] = subprocess.Popen(
                [sys.executable, "-m", module, *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.callback(child.wait)
        self.callback(child.kill)
