"""Every release opens what earlier ones stored, and speaks as they did. Never record these folders anew."""

import json
import shutil
from pathlib import Path
from typing import get_args

import msgpack
import numpy as np
import pytest
from websockets.sync.client import connect

from rl_client import Client, ExportedPolicy
from rl_client.buffer.outbox import Outbox
from rl_client.sync.cache import Cache
from rl_client.sync.session import Session
from rl_server.storage.data_folder import DataFolder
from rl_shared.protocol import wire
from rl_shared.protocol.messages import Delta, Message, Receipt
from tests.compatibility.record import CACHED_URL, PROBES, SETTINGS
from tests.support.games import trains_further
from tests.support.waiting import eventually

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(params=sorted(DATA.glob("format-*")), ids=lambda path: path.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "release")


@pytest.fixture
def expected(release):
    return json.loads((release / "expected.json").read_text())


@pytest.fixture
def frames(release):
    return msgpack.unpackb((release / "wire.msgpack").read_bytes())


def outputs(policy):
    return np.array([policy.run_one(each.tobytes(), b"")[0] for each in PROBES])


def test_its_data_folder_opens_whole_and_trains_on(release, expected, serve, caplog):
    server = serve(*SETTINGS, f"data_dir={release / 'data'}", "tls.mode=on")
    assert server.policy().items() >= expected["stored"].items()
    assert [record for record in caplog.records if record.name.startswith("rl_server")] == []
    assert server.get("/api/history")["series"]["version"][-1] == server.policy()["version"]
    files = DataFolder(release / "data").policy("default")
    assert ExportedPolicy(files.best).action_space.n == 3
    greedy = ExportedPolicy(files.latest).episode(explore=False)
    assert [greedy.act(each) for each in PROBES] == np.argmax(expected["outputs"], axis=1).tolist()
    token = json.loads((release / "data" / "players.json").read_text())["players"]["default"]
    with Client(f"wss://{token}:{expected['pin']}@127.0.0.1:{server.port}") as client:
        trains_further(client)


def test_its_client_is_understood(release, expected, frames, serve):
    server = serve(*SETTINGS, f"data_dir={release / 'data'}", "train.batch_size=4096")
    hello, *later = frames["up"]
    with connect(server.url, proxy=None) as raw:
        raw.send(hello)
        heard = [wire.decode(raw.recv())]
        while not (isinstance(heard[-1], Delta) and heard[-1].version == expected["stored"]["version"]):
            heard.append(wire.decode(raw.recv()))
        unconfirmed = len(heard)
        for frame in later:
            # How many grants there are to confirm depends on the timing.
            if (
                isinstance(message := wire.decode(frame), Receipt)
                and (unconfirmed := unconfirmed - len(message.arrivals_ms)) < 0
            ):
                continue
            raw.send(frame)
        eventually(lambda: server.policy().items() >= expected["replayed"].items())
    assert expected["replayed"]["steps_received"] > expected["stored"]["steps_received"]


def test_its_server_is_understood(expected, frames):
    session = Session(wire.decode(frames["up"][0]), Outbox())
    for frame in frames["down"]:
        session.receive(wire.decode(frame), now=0)
    assert outputs(session.policy) == pytest.approx(np.array(expected["outputs"]), abs=1e-5)


def test_its_clients_cache_opens(release, expected):
    policy = Cache(release / "cache", CACHED_URL, "default").load().policy()
    assert outputs(policy) == pytest.approx(np.array(expected["outputs"]), abs=1e-5)


def test_each_recorded_message_is_still_written_as_it_was():
    files = [msgpack.unpackb(path.read_bytes()) for path in DATA.glob("format-*/**/wire.msgpack")]
    recorded = [frame for file in files for group in file.values() for frame in group]
    for frame in recorded:
        assert msgpack.unpackb(wire.encode(wire.decode(frame))) == msgpack.unpackb(frame)
    assert {type(wire.decode(frame)) for frame in recorded} == set(get_args(Message))
