"""Records what this release stores and says: python -m tests.compatibility.record tests/data/format-N

Run it once for each new format. Never record over an old folder, which stands for what users already have.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import msgpack
import numpy as np

from rl_client import Client
from rl_client.sync.cache import Cache
from rl_server import config
from rl_server.app import build_server
from rl_server.storage.data_folder import DataFolder
from rl_server.storage.players import Players
from rl_shared.protocol import messages, wire
from tests.compatibility import record_project, surface
from tests.support.games import DISCRETE, play, trains_further
from tests.support.server import SMALL, Server
from tests.support.waiting import eventually

SETTINGS = "model.hidden=8", "train.lr=0.01", "imitation.epochs=0", "checkpoint.keep=2"
PROBES = np.float32([[0, 0, 0, 0], [5, -5, 1, 9], [-9, 2, 7, -3]])
SECURE = "tls.mode=on", "port=0"
CACHED_URL = "ws://recorded:8765"
_RARE = (
    messages.Detour(3, bytes(8), b"\0", fork=True),
    messages.Refusal("busy", "why"),
    messages.Part(b"slice", last=True),
    messages.Pulse(),
    messages.Probe(4096, b"padding", 64_000),
    messages.Hello(1, "token", bytes(16), probing=True),
    messages.Welcome(1, b"run", 2, 256, 1.0, retry_s=0.5),
    messages.Hello(
        *(1, "token", bytes(16)),
        holding=messages.Holding(b"run", 2, bytes(8), messages.Begun(3, 4096)),
        acknowledged=messages.Acknowledged(b"run", 5, 600),
    ),
)


def _join(server, cache):
    spaces = {"observation_space": DISCRETE.observation, "action_space": DISCRETE.action}
    token = Players(DataFolder(server.data_dir)).token("default")
    return Client(server.url, token=token, name="recorded", cache_dir=cache, **spaces)


def _play_every_way(client):
    play(client, 20, wait=True)
    episode = client.episode()
    episode.act(PROBES[0], mask=[1, 0, 1])
    episode.record(PROBES[1], 2)
    episode.end()
    episode = client.episode(explore=False)
    episode.act(PROBES[2])
    episode.reward(7)
    episode.end(metrics={"score": 3})


def record(target, scratch):
    target.mkdir()
    with Server(*SETTINGS, f"data_dir={scratch / 'data'}") as server:
        with _join(server, scratch / "first") as client:
            trains_further(client)
            _play_every_way(client)
        eventually(lambda: server.policy()["best"] and server.policy()["state"] != "training")
    with Server(*SETTINGS, f"data_dir={scratch / 'data'}") as server:
        stored = server.policy()
    with build_server(
        config.load(assignments=[*SMALL, *SETTINGS, f"data_dir={scratch / 'data'}", *SECURE])
    ) as ready:
        pin = ready.address.pin
    shutil.copytree(scratch / "data", target / "data", ignore=shutil.ignore_patterns("*lock"))

    frames, read = {"up": [], "down": [], "rare": [wire.encode(each) for each in _RARE]}, wire.Reader.read

    def tap(reader, frame):
        upward = isinstance(
            wire.decode(frame), messages.Hello | messages.Upload | messages.Receipt | messages.Limit
        )
        frames["up" if upward else "down"].append(frame)
        return read(reader, frame)

    idle = Server(*SETTINGS, f"data_dir={scratch / 'data'}", "train.batch_size=4096")
    with patch.object(wire.Reader, "read", tap), idle as server:
        with _join(server, scratch / "second") as client:
            client.set_max_download("1Mbit")
            _play_every_way(client)
            outputs = [client._session.policy.run_one(each.tobytes(), b"")[0].tolist() for each in PROBES]
        eventually(lambda: not server.get("/api/status")["clients"])
        replayed = server.policy()
    (target / "cache").mkdir()
    cached = Cache(scratch / "second", server.url, "default").path
    shutil.copy(cached, Cache(target / "cache", CACHED_URL, "default").path)
    (target / "wire.msgpack").write_bytes(msgpack.packb(frames))
    keys = [
        key
        for key in stored
        if key.startswith(("version", "steps_", "episodes", "return", "evaluation", "demon"))
    ]
    expected = {
        name: {key: status[key] for key in keys}
        for name, status in (("stored", stored), ("replayed", replayed))
    }
    (target / "expected.json").write_text(
        json.dumps(expected | {"outputs": outputs, "pin": pin}, indent=1) + "\n"
    )


def record_surface(target, scratch):
    with Server(*surface.SERVER_SETTINGS) as server, _join(server, scratch / "third") as client:
        (target / "surface.txt").write_text("\n".join(surface.everything(server, client)) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(sys.argv[1]), Path(folder))
        record_surface(Path(sys.argv[1]), Path(folder))
    with tempfile.TemporaryDirectory() as folder:
        record_project.record(Path(sys.argv[1], "project"), Path(folder))
