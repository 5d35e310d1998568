"""The real server, on a thread of the test's own process, where it starts in a second."""

import json
import socket
import tempfile
import threading
import urllib.request

from rl_server import config
from rl_server.cli import build_server

TOKEN = "a secret/with:odd@characters"
SMALL = ("model.hidden=16", "train.batch_size=128", "train.epochs=2", "train.fragment_s=0.05", "device=cpu")


class Server:
    def __init__(self, *assignments, port=0, small=True):
        self._scratch = tempfile.TemporaryDirectory()
        own = f"data_dir={self._scratch.name}", "seed=0"
        self._server = build_server(
            config.load(assignments=[*(SMALL if small else ()), *own, *assignments]), TOKEN
        )
        self._listener = socket.create_server(("127.0.0.1", port))
        self.port = self._listener.getsockname()[1]
        self.url = f"ws://127.0.0.1:{self.port}"
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],), daemon=True)
        self._thread.start()

    def health(self):
        try:
            return self.get("/healthz", token=None)["status"] == "ok"
        except urllib.error.HTTPError as error:
            return error.code

    def get(self, path, token=TOKEN):
        return self._ask("GET", path, token)

    def patch(self, path, body, token=TOKEN):
        return self._ask("PATCH", path, token, json.dumps(body).encode())

    def _ask(self, method, path, token, data=None):
        headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {token}"} if token else {}
        )
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", data, headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)

    def client(self, name):
        (found,) = (client for client in self.get("/api/status")["clients"] if client["name"] == name)
        return found

    def policy(self, name="default"):
        """A policy's status, whose step counts must add up whenever anyone looks."""
        policy = self.get("/api/status")["policies"][name]
        counted = policy["steps_trained"] + policy["steps_queued"] + sum(policy["steps_dropped"].values())
        assert policy["steps_received"] == counted
        return policy

    def stop(self):
        self._server.should_exit = True
        self._thread.join()
        self._listener.close()
        self._scratch.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
