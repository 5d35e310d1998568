"""What the admin can see and do over HTTP, and what is written down."""

import json
import struct
import threading
import time
from dataclasses import replace
from urllib.error import HTTPError
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families
from tensorboardX.proto.event_pb2 import Event

from rl_client import Client, ExportedPolicy
from rl_server.gateway import listener
from rl_server.gateway.auth import Auth
from rl_server.runs import bottleneck, metrics_logger
from rl_server.storage import checkpoints
from rl_server.storage.data_folder import DataFolder, StorageError
from rl_server.storage.players import Players
from rl_server.training.trainer import Trainer
from rl_shared.protocol import keepalive
from tests.support.games import DISCRETE, play, play_until, trains_further
from tests.support.server import TOKEN
from tests.support.waiting import eventually

ODD = '../a "b"\\ <i>é'


def failure(call, *arguments, **options):
    with pytest.raises(HTTPError) as raised:
        call(*arguments, **options)
    return raised.value.code, raised.value.read().decode()


def test_all_but_the_health_check_is_for_the_admin_alone(serve):
    server = serve()
    paths = server.get("/openapi.json")["paths"]
    assert {"/healthz", "/metrics", "/api/status", "/api/export"} < set(paths)
    routes = [(path, method.upper()) for path, methods in paths.items() for method in methods]
    routes += [(path, "GET") for path in ("/", "/docs", "/openapi.json", "/static/dashboard.js")]
    player = Players(DataFolder(server.data_dir)).token("default")
    for path, method in set(routes) - {("/healthz", "GET")}:
        assert failure(server.open, path, method, token=None)[0] == 401
        assert failure(server.open, path, method, token=player)[0] in (401, 403)


def test_a_pause_holds_training_while_games_play_on_and_a_checkpoint_is_on_disk_when_it_is_answered(
    serve, join
):
    server = serve()
    client, which = join(server, policy=ODD), f"?policy={quote(ODD)}"
    trains_further(client)
    server.patch(f"/api/training{which}", {"paused": True})
    version = server.post(f"/api/checkpoint{which}")["version"]
    assert checkpoints.newest(DataFolder(server.data_dir).policy(ODD).checkpoints).header.version == version
    eventually(lambda: client.status().version == version)
    eventually(lambda: play(client, 100) or not server.policy(ODD)["steps_wanted"])
    assert server.post(f"/api/checkpoint{which}") == {"version": version}
    assert (server.policy(ODD)["state"], server.health()) == ("paused", True)
    server.patch(f"/api/training{which}", {"paused": False})
    trains_further(client)


def test_what_cannot_be_done_gets_its_cause(serve, join, monkeypatch):
    def full(*_):
        raise StorageError("the disk is full")

    server = serve()
    trains_further(join(server))
    monkeypatch.setattr(checkpoints, "write", full)
    answers = {
        (404, "there is no policy 'other'"): failure(server.post, "/api/checkpoint?policy=other"),
        (404, "no version has been evaluated"): failure(server.get, "/api/export?best=true"),
        (422, "max_upload: the rate '9' needs a unit"): failure(
            server.patch, "/api/limits", {"max_upload": 9}
        ),
        (422, "Content-Type"): failure(
            server.open, "/api/limits", "PATCH", data=b"{}", **{"Content-Type": "a/b"}
        ),
        (503, "the disk is full"): failure(server.post, "/api/checkpoint"),
    }
    for (code, cause), (found, body) in answers.items():
        assert (found, cause in json.loads(body)["detail"]) == (code, True)


def test_a_download_keeps_to_the_cap_however_long_that_takes(serve, join, monkeypatch, tmp_path):
    monkeypatch.setattr(keepalive, "TICK_S", 0.05)
    server = serve()
    join(server).close()
    latest = DataFolder(server.data_dir).policy("default").latest
    eventually(latest.exists)
    server.patch("/api/limits", {"max_upload": f"{latest.stat().st_size / 2} B/s"})
    started = time.monotonic()
    with server.open("/api/export") as download:
        monkeypatch.setattr(listener, "AUTHENTICATE_WITHIN_S", 0)
        (tmp_path / "policy.onnx").write_bytes(download.read())
    assert time.monotonic() - started > 1.5
    assert ExportedPolicy(tmp_path / "policy.onnx").episode().act([0, 0, 0, 0]) in range(3)


def test_a_download_over_tls_waits_for_a_slow_reader(serve, monkeypatch):
    monkeypatch.setattr("asyncio.constants.SSL_SHUTDOWN_TIMEOUT", 0.2, raising=False)
    server, size = serve("tls.mode=on"), 20 << 20
    link = replace(server.address, token=TOKEN).with_secret()
    Client(link, observation_space=DISCRETE.observation, action_space=DISCRETE.action).close()
    DataFolder(server.data_dir).policy("default").best.write_bytes(bytes(size))
    with server.open("/api/export?best=true") as download:
        time.sleep(1.5)
        assert len(download.read()) == size


def test_signing_in_ends_by_itself_and_cannot_be_stretched(serve):
    auth = Auth(TOKEN, Players(DataFolder((server := serve()).data_dir)))
    now, name = int(time.time()), auth.cookie_name
    assert server.open("/", token=None, Cookie=f"{name}={auth.cookie(now + 60)}").status == 200
    for value in (auth.cookie(now - 1), auth.cookie(now - 1).replace(str(now - 1), str(now + 60)), "x.y"):
        assert failure(server.open, "/", token=None, Cookie=f"{name}={value}")[0] == 401


def test_prometheus_reads_what_the_status_says(serve, join):
    server = serve("stop.steps=200")
    client = join(server, policy=ODD, name='a\n"pc"')
    client.episode().end(metrics={'hits} "1': 3})
    while client.wait_for_learner(60):
        play(client, 10)
    families = text_string_to_metric_families(server.open("/metrics").read().decode())
    samples = {(each.name, *sorted(each.labels.values())): each.value for f in families for each in f.samples}
    assert samples["rl_policy_steps_trained_total", ODD] == server.policy(ODD)["steps_trained"]
    assert (samples["rl_policy_metrics", ODD, 'hits} "1'], samples["rl_clients",]) == (3, 1)
    assert any(key[0] == "rl_client_bytes_sent_total" and 'a\n"pc"' in key for key in samples)


def scalars(folder, tag):
    for path in sorted(folder.glob("events.out.tfevents.*")):
        data = path.read_bytes()
        while data:
            (size,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            yield from ((event.step, each.simple_value) for each in event.summary.value if each.tag == tag)


def test_the_curves_and_the_event_files_go_on_over_a_restart(serve, join, tmp_path):
    ends = []
    for steps in (200, 600):
        with serve(f"data_dir={tmp_path}", f"stop.steps={steps}") as server, join(server) as client:
            while client.wait_for_learner(60):
                play(client, 10)
            ends.append((server.policy()["steps_trained"], server.policy()["version"]))
    history = serve(f"data_dir={tmp_path}").get("/api/history")
    assert set(ends) <= set(zip(history["steps"], history["series"]["version"], strict=True))
    assert (history["series"]["return_mean"][-1], history["series"]["last_update/entropy"][-1] > 0) == (
        10,
        True,
    )
    assert set(ends) <= set(scalars(DataFolder(tmp_path).policy("default").tensorboard, "version"))


def test_damaged_curves_are_reported_and_cost_no_training(serve, join, monkeypatch):
    monkeypatch.setattr(metrics_logger, "_EVERY_S", 0.05)
    server = serve()
    client, curves = join(server), DataFolder(server.data_dir).policy("default").curves
    curves.write_bytes(b"not a database" * 100)
    play_until(client, lambda: "curves.sqlite" in (server.policy()["error"] or ""))
    trains_further(client)
    curves.unlink()
    eventually(lambda: server.policy()["error"] is None and server.get("/api/history")["steps"])


@pytest.mark.parametrize("cause", ["steps", "learner", "download", "upload cap"])
def test_the_status_says_what_limits_training(serve, between, join, monkeypatch, stack, cause):
    monkeypatch.setattr(bottleneck, "SAMPLE_EVERY_S", 0.01)
    server, thaw, train = serve(), threading.Event(), Trainer.train
    proxy = between(server)
    client = join(proxy, max_upload="8kbit" if cause == "upload cap" else None)
    if cause == "learner":
        monkeypatch.setattr(Trainer, "train", lambda *a: thaw.wait() and train(*a))
        stack.callback(thaw.set)
    if cause == "download":
        proxy.down_bps = 100
    play(client, 50 if cause == "steps" else 200)
    time.sleep(1.5)  # Longer than it remembers.
    wanted = cause if cause in ("steps", "learner") else "link"
    eventually(lambda: server.policy()["limited_by"] == wanted, 10)
    assert server.policy()["explanation"].startswith(
        "Waiting for steps" if cause == "steps" else f"The {wanted} is"
    )
    proxy.down_bps = None
