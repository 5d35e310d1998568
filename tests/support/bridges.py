"""`rl-client bridge` as a process of its own, and games that talk to it."""

import contextlib
import json
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.waiting import eventually

COMMAND = sys.executable, "-m", "rl_client", "bridge"
POLICY_FILE = Path(__file__).parents[1] / "data" / "troubled.onnx"
HELLO = {"observation_space": "Box(-10, 10, (4,))", "action_space": "Discrete(3)"}
"""The spaces of that file, and of the shared server."""


class Bridge(contextlib.ExitStack):
    def __init__(self, *flags, command=COMMAND, **options):
        super().__init__()
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.process = self.enter_context(
            subprocess.Popen([*command, "--port=0", *map(str, flags)], **pipes, **options)
        )
        self.callback(self.process.kill)
        self.port = int(self.printed("Waiting for games at 127.0.0.1:").rpartition(":")[2])

    def printed(self, text):
        """Waits for a line with this text, and returns it."""
        seen = []
        for line in self.process.stdout:
            seen.append(line.decode(errors="replace").strip())
            if text in seen[-1]:
                return seen[-1]
        raise AssertionError(f"the bridge ended without printing {text!r}: {seen}")

    def connect(self):
        return self.enter_context(Game(self.port))

    def join(self, **hello):
        answer = (game := self.connect()).ask(hello=hello)
        assert "version" in answer, answer
        return game


class Game(contextlib.ExitStack):
    def __init__(self, port):
        super().__init__()
        self.socket = self.enter_context(socket.create_connection(("127.0.0.1", port)))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.incoming = self.enter_context(self.socket.makefile("rb"))

    def send(self, line):
        self.socket.sendall(line)
        return json.loads(self.incoming.readline())

    def ask(self, **fields):
        return self.send(json.dumps(fields).encode() + b"\n")

    def step(self, **agents):
        answer = self.ask(agents=agents)
        assert "actions" in answer, answer
        return answer["actions"]

    def status(self, policy="default"):
        return self.ask(status=True)["status"][policy]

    def until(self, condition, policy="default"):
        return eventually(lambda: condition(self.status(policy)))


class GodotGame(Game):
    """The game's side of Godot RL Agents. It answers the handshake with `info`."""

    def __init__(self, port, **info):
        super().__init__(port)
        assert self.receive() == {"type": "handshake", "major_version": "0", "minor_version": "7"}
        assert self.receive() == {"type": "env_info"}
        self.first_request = self.answer(type="env_info", **info)

    def receive(self):
        return json.loads(self.incoming.read(int.from_bytes(self.incoming.read(4), "little")))

    def answer(self, raw=None, **message):
        data = raw or json.dumps(message).encode()
        self.socket.sendall(len(data).to_bytes(4, "little") + data)
        return self.receive()
