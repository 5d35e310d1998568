"""The real server, on a thread of the test's own process, where it starts in a second."""

import contextlib
import json
import ssl
import tempfile
import threading
import urllib.request
from pathlib import Path

from rl_server import config
from rl_server.app import build_server
from rl_server.storage import policy_file

TOKEN = "a secret/with:odd@characters"
SMALL = ("model.hidden=16", "train.batch_size=128", "train.epochs=2", "train.fragment_s=0.05", "device=cpu")


class Server:
    def __init__(self, *assignments, port=0, small=True, file=None):
        with contextlib.ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            own = f"data_dir={scratch}", "seed=0", f"port={port}", f"token={TOKEN}"
            settings = config.load(file, assignments=[*(SMALL if small else ()), *own, *assignments])
            self._server, self.address = stack.enter_context(build_server(settings))
            self._stack = stack.pop_all()
        self.data_dir, self.url, self.port = settings.data_dir, self.address.url, self.address.address[1]
        self._thread = threading.Thread(target=self._server.run_until_stopped, daemon=True)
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

    def post(self, path, token=TOKEN):
        return self._ask("POST", path, token)

    def delete(self, path, token=TOKEN):
        return self._ask("DELETE", path, token)

    def export(self, query=""):
        """Returns the exported file's manifest and weights."""
        with self.open(f"/api/export?{query}") as response, tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(response.read())
            saved = policy_file.read(Path(file.name))
        return saved.manifest, {name: saved.weights[name] for name in saved.manifest.tensors}

    def _ask(self, method, path, token, data=None):
        with self.open(path, method, token, data) as response:
            return json.load(response)

    def open(self, path, method="GET", token=TOKEN, data=None, **more_headers):
        headers = {"Content-Type": "application/json"} | more_headers
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        request = urllib.request.Request(f"http{self.url[2:]}{path}", data, headers, method=method)
        handlers = [urllib.request.ProxyHandler({})]
        if self.address.secure:
            trust = ssl.create_default_context(cafile=self.data_dir / "certificate.pem")
            handlers.append(urllib.request.HTTPSHandler(context=trust))
        return urllib.request.build_opener(*handlers).open(request)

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
        self._stack.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
