"""Records a project with every stored feature: self-play, lessons, replay of lossy frames, and a fork."""

import json
import shutil
from unittest.mock import patch

import msgpack
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from rl_client import Client, ExportedPolicy
from rl_client.sync.cache import Cache
from rl_client.sync.frame_quality import FrameQuality
from rl_server.storage.data_folder import DataFolder
from rl_server.storage.players import Players
from rl_shared.protocol import wire
from rl_shared.protocol.messages import Opponent
from tests.support.screens import screen
from tests.support.server import Server
from tests.support.waiting import eventually

POLICY, FORK, CACHED_URL = "duel", "rematch", "ws://recorded:8765"
FIELDS = {"screen": Box(0, 255, (32, 32, 3), np.uint8), "word": Discrete(1100), "secret": Box(0, 9, (1,))}
_SETTINGS = """\
[checkpoint]
keep = 2
snapshots = 2

[policies.duel]
model = { hidden = [8], image_size = 16, critic_only = ["secret"] }
train = { replay = "auto", lr = 0.003, fragment_s = 0.05 }
replay.max_reuse = 4
imitation.epochs = 0
league = { size = 3, every = 1 }

[[policies.duel.curriculum]]
parameters = { size = 1 }
return_mean = 1000

[[policies.duel.curriculum]]
parameters = { size = { min = 7, max = 7 }, map = "caves" }
"""
_STATUS_KEYS = (
    *("version", "run", "episodes", "return_mean", "rating", "lesson", "demonstration_steps"),
    *("steps_received", "steps_trained", "steps_replayed", "steps_stored"),
)


def serve(folder, port=0):
    return Server(
        f"data_dir={folder / 'data'}", "device=cpu", file=folder / "settings.toml", port=port, small=False
    )


def join(url, token, cache, policy=POLICY, fields=FIELDS):
    spaces = {"observation_space": Dict(fields), "action_space": Discrete(3)}
    stacking = {"frame_stack": 2, "previous_actions": 1, "fps": 10}
    return Client(url, token=token, name="recorded", policy=policy, cache_dir=cache, **spaces, **stacking)


def seen(step):
    return {"screen": screen(step, 32, 32), "word": 100 * (step % 3), "secret": [step % 3]}


def play_alone(episode, steps, **more_fields):
    """Returns the actions. The right one is the step's number, modulo 3."""
    actions = []
    for step in range(steps):
        actions.append(episode.act(seen(step) | more_fields))
        episode.reward(actions[-1] == step % 3)
    episode.end()
    return actions


def rename_cache(folder, old_url, new_url):
    """A cache's files are named after the server's address."""
    old, new = (Cache(folder, url, POLICY).path.name.split(".")[0] for url in (old_url, new_url))
    for path in list(folder.glob(f"{old}.*")):
        path.rename(path.with_name(path.name.replace(old, new)))


def state(server):
    """What a server shows of the project, all of which a restart must keep."""
    policy, league = server.policy(POLICY), server.get(f"/api/league?policy={POLICY}")
    return {
        "policy": {key: policy[key] for key in _STATUS_KEYS},
        "league": [
            [each[key] for key in ("version", "steps", "rating", "games")] for each in league["members"]
        ],
        "best": eventually(lambda: server.policy(POLICY)["best"])["version"],
        "forks": server.get("/api/status")["forks"],
    }


def _duel(client, games):
    for _ in range(games):
        rival = (me := client.episode()).opponent()
        play_alone(me, 10), play_alone(rival, 10)


def _train(server, client):
    server.patch(f"/api/lesson?policy={POLICY}", {"number": 2})
    eventually(lambda: client.episode().parameters["size"] == 7)
    while server.policy(POLICY)["version"] < 6:
        _duel(client, 10)
        eventually(lambda: not client.status().steps_queued and server.policy(POLICY)["state"] != "training")
    shown = client.episode()
    shown.record(seen(0), 0)
    shown.end()
    server.post(f"/api/policies/rollback?policy={POLICY}&confirm={POLICY}&to=5")
    _duel(client, 10)
    eventually(lambda: not (client.status().steps_queued or server.policy(POLICY)["steps_queued"]))
    server.patch(f"/api/training?policy={POLICY}", {"paused": True})
    eventually(lambda: server.policy(POLICY)["state"] != "training")


def record(target, scratch):
    (scratch / "settings.toml").write_text(_SETTINGS)
    # A client that follows the stream never needs an `opponent`.
    frames, read = {Opponent: wire.encode(Opponent(6, bytes(8), 4096, b"chunk", 1024))}, wire.Reader.read

    def tap(reader, frame):
        frames[type(wire.decode(frame))] = frame
        return read(reader, frame)

    lossy = patch.object(FrameQuality, "fit", lambda _, encode, *_more, **_named: encode(30))
    with patch.object(wire.Reader, "read", tap), lossy:
        with serve(scratch) as server:
            token = Players(DataFolder(server.data_dir)).add("friend", [POLICY, FORK])
            client = join(server.url, token, scratch / "cache")
            _train(server, client)
            server.post(f"/api/policies/fork?policy={POLICY}&name={FORK}")
            eventually(lambda: client.status().version == server.policy(POLICY)["version"])
        eventually(lambda: not client.status().connected)
        play_alone(client.episode(), 20)
        opponents = sorted(each.version for each in client._session.league.opponents.policies)
        client.close()
        with serve(scratch) as restarted:
            expected = state(restarted)
        shutil.copytree(scratch, target, ignore=shutil.ignore_patterns("*lock", "*pulse"))
    for older in sorted(target.glob("data/policies/*/checkpoints/*.zip"))[:-1]:
        older.unlink()  # Each takes megabytes.
    rename_cache(target / "cache", server.url, CACHED_URL)
    (target / "wire.msgpack").write_bytes(msgpack.packb({"latest of each kind": list(frames.values())}))
    shipped = ExportedPolicy(DataFolder(target / "data").policy(POLICY).latest)
    expected |= {"actions": play_alone(shipped.episode(), 12), "opponents": opponents, "late_steps": 20}
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
