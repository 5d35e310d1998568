"""A round trip through `rl-client bridge`, from writing a line to having read its answer."""

import itertools
import json
import statistics
import subprocess
import sys
import time

import numpy as np

from benchmarks import results
from rl_server.cli.processes import Processes
from rl_shared.protocol.link import Link
from tests.support.bridges import Bridge, Game

HELLO = {"observation_space": "Box(-1, 1, (4,))", "action_space": "Discrete(2)"}
EPISODE_STEPS, SECONDS = 50, 10
PACES = {"Back to back": 0, "At 60 Hz": 1 / 60}
ECHO = """
import socket
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1])
game = listener.accept()[0]
for line in game.makefile("rb"):
    game.sendall(line)
"""


def lines(agents):
    """Each agent's episodes end at other steps than its neighbours', and a new id takes over at once."""
    rng = np.random.default_rng(0)
    for step in itertools.count():
        entries = {}
        for agent in range(agents):
            episode, place = divmod(step + agent, EPISODE_STEPS)
            if step and not place:
                entries[f"{agent}-{episode - 1}"] = {"reward": 1, "done": True}
            entries[f"{agent}-{episode}"] = {
                "observation": rng.uniform(-1, 1, 4).round(7).tolist(),
                "reward": 1,
            }
        yield json.dumps({"agents": entries}).encode() + b"\n"


def round_trips(game, agents, pause_s, answered="actions"):
    spent, until = [], time.monotonic() + SECONDS
    with game:
        for line in itertools.takewhile(lambda _: time.monotonic() < until, lines(agents)):
            time.sleep(pause_s)
            before = time.perf_counter()
            game.socket.sendall(line)
            answer = game.incoming.readline()
            spent.append(1000 * (time.perf_counter() - before))
            assert len(json.loads(answer)[answered]) >= agents
    cuts = statistics.quantiles(spent, n=100)
    return f"{cuts[49]:.2f}", f"{cuts[98]:.2f}"


def echo_trips(pause_s):
    """What the machine itself takes to pass one agent's line to another process and back."""
    with subprocess.Popen([sys.executable, "-u", "-c", ECHO], stdout=subprocess.PIPE) as echo:
        return round_trips(Game(int(echo.stdout.readline())), 1, pause_s, "agents")


def main():
    with Processes() as processes:
        processes.start_server("--max-upload=64kbit")
        link = Link(f"ws://127.0.0.1:{processes.port}", processes.token).with_secret()
        bridge = processes.enter_context(Bridge("--server", link, "--cache-dir", processes.data_dir.parent))
        rows = [
            [agents, pace, *round_trips(bridge.join(**HELLO), agents, pause_s)]
            for agents in (1, 100)
            for pace, pause_s in PACES.items()
        ]
    rows += [["1, only echoed", pace, *echo_trips(pause_s)] for pace, pause_s in PACES.items()]
    results.table("bridge", ("Agents", "Lines", "Median, ms", "p99, ms"), rows)


if __name__ == "__main__":
    main()
