"""Whatever breaks, the game plays on. A call that waited would hang these tests, so none measures time."""

import gc
import pickle  # noqa: TID251
import threading
import weakref

import msgpack
import numpy as np
import pytest
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from rl_client import RefusedError
from rl_client.buffer.outbox import MAX_STEPS
from rl_client.sync.session import Session
from rl_server.gateway.ws.connection import Connection
from rl_server.training.trainer import Trainer
from rl_shared.protocol import wire
from rl_shared.protocol.messages import PROTOCOL, Grant, Hello, Outcome, Refusal, Upload
from rl_shared.rollouts.fragment import decode, encode
from tests.support.games import CONTINUOUS, DISCRETE, fragment, play, play_until, trains_further
from tests.support.server import TOKEN
from tests.support.waiting import eventually

HELLO = wire.encode(Hello(PROTOCOL, TOKEN, bytes(16), name="raw"))


def test_with_the_link_stalled_the_game_plays_on_in_bounded_memory(serve, between, join):
    proxy = between(serve("train.replay=off"))
    client = join(proxy)
    proxy.stall()
    play(client, 12_000)
    assert client.status().steps_queued <= MAX_STEPS
    assert client.status().drop_reasons["outbox_full"] > 3000
    assert not client.wait_for_learner(0.2)
    proxy.resume()
    trains_further(client)


def test_with_the_learner_frozen_the_game_plays_on_and_uploads_stop(serve, join, monkeypatch, stack):
    thaw, train = threading.Event(), Trainer.train
    monkeypatch.setattr(Trainer, "train", lambda *a: thaw.wait() and train(*a))
    server = serve()
    stack.callback(thaw.set)
    client = join(server)
    play(client, 3000)
    eventually(lambda: server.policy()["steps_queued"] >= 2 * 128)
    play(client, 3000)
    assert not client.wait_for_learner(0.2)
    assert join(server).status().version == 0
    policy = server.policy()
    assert (policy["state"], policy["steps_dropped"]) == ("training", {})
    assert policy["steps_received"] <= 3 * 128
    thaw.set()
    trains_further(client)


def test_the_server_answers_while_an_upload_is_being_decoded(serve, join, monkeypatch, stack):
    decoding, go_on = threading.Event(), threading.Event()
    monkeypatch.setattr(
        "rl_shared.rollouts.fragment.decode",
        lambda *a, **k: decoding.set() or (go_on.wait() and decode(*a, **k)),
    )
    server = serve()
    stack.callback(go_on.set)
    play(join(server), 10)
    assert decoding.wait(60)
    assert (server.health(), server.policy()["steps_received"]) == (True, 0)
    go_on.set()
    eventually(lambda: server.policy()["steps_received"] == 10)


def test_a_cut_connection_is_freed_without_a_garbage_collection(serve, between, join, monkeypatch, stack):
    """Reference cycles here would make the collections that follow an outage stall the event loop."""
    alive, serve_one = weakref.WeakSet(), Connection.serve
    monkeypatch.setattr(Connection, "serve", lambda self: alive.add(self) or serve_one(self))
    proxy = between(serve())
    trains_further(join(proxy))
    stack.callback(gc.enable)
    gc.disable()
    assert len(alive) == 1
    proxy.close()
    eventually(lambda: not alive)


def test_an_episode_that_spans_cut_connections_reports_its_exact_return_once(serve, between, join):
    server = serve()
    proxy = between(server)
    client = join(proxy)
    episode = client.episode()
    for step in range(600):
        if step % 150 == 100:
            proxy.cut()
        assert client.wait_for_learner(60)
        episode.act(np.zeros(4))
        episode.reward(step)
    episode.end(np.zeros(4))
    proxy.cut()
    eventually(
        lambda: (
            server.policy()["episodes"] and server.policy()["steps_received"] == client.status().steps_sent
        )
    )
    assert (server.policy()["episodes"], server.policy()["return_mean"]) == (1, sum(range(600)))
    assert len(server.get("/api/status")["clients"]) == 1


def test_a_restarted_server_reuses_version_numbers_without_harm(serve, join):
    server = serve()
    client = join(server)
    trains_further(client)
    server.stop()
    play(client, 200)
    eventually(lambda: client.status().error)
    server = serve("seed=1", port=server.port)
    eventually(lambda: client.status().version == 0)
    trains_further(client)
    assert "invalid" not in server.policy()["steps_dropped"]


def test_a_refusal_in_mid_game_is_logged_and_shown_and_play_goes_on(serve, between, join, caplog):
    server = serve()
    proxy = between(server)
    client = join(proxy)
    proxy.stall()
    server.stop()
    join(serve(port=server.port), CONTINUOUS)
    proxy.resume()
    eventually(lambda: "will not ask again" in caplog.text and "shape" in client.status().error)
    play(client, 100)
    with pytest.raises(RefusedError, match=r"observation_space\.shape"):
        client.wait_for_learner()


def test_a_bug_on_the_network_thread_is_logged_and_recovered_from(serve, join, monkeypatch, caplog):
    client = join(serve())
    with monkeypatch.context() as patch:
        patch.setattr(Session, "next_message", lambda *_, **__: 1 / 0)
        eventually(lambda: client.status().error == "division by zero")
    assert "ZeroDivisionError" in caplog.text
    trains_further(client)


def test_a_failed_update_is_counted_and_shown_and_training_goes_on(serve, join, monkeypatch):
    server = serve("train.max_lag=0")
    client = join(server)
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train", lambda *_: 1 / 0)
        play_until(client, lambda: server.policy()["error"])
    assert server.policy()["steps_dropped"]["update_failed"] >= 128
    trains_further(client)
    assert server.policy()["error"] is None


def test_stopping_the_server_ends_an_update_that_has_long_to_go(serve, join):
    server, before = serve("train.epochs=1000", "train.minibatch_size=1"), set(threading.enumerate())
    play_until(join(server), lambda: server.policy()["state"] == "training")
    trainers = [thread for thread in set(threading.enumerate()) - before if "trainer" in thread.name]
    assert trainers
    server.stop()
    eventually(lambda: not any(each.is_alive() for each in trainers))


def upload(sequence=1, **fields):
    return wire.encode(Upload(sequence, 0, **fields))


MALFORMED = [
    ([b"\xc1"], "not valid msgpack"),
    ([pickle.dumps({"type": "hello"})], "not valid msgpack"),
    (["hello"], "binary, not text"),
    ([upload()], "first message must be a hello"),
    ([msgpack.packb({"type": "hello", "protocol": PROTOCOL})], "hello.token must be a string"),
    ([msgpack.packb({"type": "hello", "protocol": PROTOCOL + 1})], "upgrade the server"),
    (
        [wire.encode(Hello(PROTOCOL, TOKEN, bytes(16), action_space={"kind": "é" * 99}))],
        "unknown or incomplete",
    ),
    ([HELLO, b""], "not valid msgpack"),
    ([HELLO, HELLO], "unexpected hello"),
    ([HELLO, wire.encode(Grant(0, 0, 0))], "unexpected grant"),
    ([HELLO, upload(1, data=b"not zstd")], "zstd"),
    ([HELLO, upload(2, data=encode([fragment(3, CONTINUOUS)], CONTINUOUS))], "bytes follow the last array"),
    ([HELLO, upload(3, outcomes=(Outcome(float("nan")),))], "is not finite"),
    ([HELLO, upload(4, outcomes=(Outcome(1.0, metrics={"x" * 99: 1.0}),))], "64 characters"),
    (
        [HELLO, upload(5, demonstrations=encode([fragment(1, actions=np.float32([[3]]))], DISCRETE))],
        "in a demonstration",
    ),
]


def test_a_malformed_message_closes_that_one_connection_with_a_reason(serve, join):
    server = serve()
    client = join(server, name="bystander")
    for frames, reason in MALFORMED:
        with connect(server.url, proxy=None) as raw:
            for frame in frames:
                raw.send(frame)
            answers = []
            with pytest.raises(ConnectionClosedError) as closed:
                answers.extend(map(wire.decode, raw))
        assert isinstance(answers[-1], Refusal)
        assert reason in answers[-1].reason
        assert closed.value.rcvd.code == 1008
        assert reason in closed.value.rcvd.reason
        assert client.status().connected
    trains_further(client)
    assert [each["name"] for each in server.get("/api/status")["clients"]] == ["bystander"]


def test_poisoned_repeated_and_unasked_steps_are_counted_and_kept_out(serve, join):
    server = serve("train.replay=off")
    join(server).close()
    pieces = [
        fragment(2, rewards=np.float32([1, np.nan])),
        fragment(3, version=9),
        fragment(5),
        fragment(300),
    ]
    with connect(server.url, proxy=None) as raw:
        for frame in (
            HELLO,
            *2 * [upload(data=encode(pieces, DISCRETE))],
            upload(2, outcomes=(Outcome(1.0),)),
        ):
            raw.send(frame)
        eventually(lambda: server.policy()["episodes"])
        assert server.get("/api/status")["clients"][0]["steps_dropped"] == {"invalid": 5, "inbox_full": 300}
    assert server.policy()["steps_queued"] == 5
    assert server.policy()["steps_dropped"] == {"invalid": 5, "inbox_full": 300}
