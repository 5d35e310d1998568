"""When the deltas in the cache are applied."""

import pytest

from rl_client.sync.cache import Cache
from rl_shared.weights import delta
from tests.support.pair import Pair


@pytest.mark.parametrize(("seconds_apart", "batches"), [(0.001, [12]), (0.04, [4, 4, 4]), (5, 6 * [2])])
def test_missed_deltas_that_arrive_together_are_applied_and_cached_together(tmp_path, seconds_apart, batches):
    pair, cache = Pair(), Cache(tmp_path, "ws://server", "default")
    pair.settle()
    cache.store(pair.client.receiver, [pair.client.receiver.keyframe()])
    history = pair.run.stream.history
    for _ in range(12):
        pair.publish()
    pair.reconnect()
    pair.client.receive(pair.server.next_message(), 0)
    applied = []
    for version in range(12):
        if batch := pair.client.receive(history.after(version), version * seconds_apart):
            cache.store(pair.client.receiver, batch)
            applied.append(len(batch))
            assert cache.load().identity == pair.client.receiver.identity
    assert (applied, pair.client.policy.version) == (batches, 12)
    assert pair.client.receiver.shared.replica.checksum == history.replica.checksum


@pytest.mark.parametrize("far_behind", [False, True])
def test_cached_deltas_are_applied_only_if_no_keyframe_replaces_them(tmp_path, monkeypatch, far_behind):
    pair, cache = Pair(), Cache(tmp_path, "ws://server", "default")
    pair.settle()
    cache.store(pair.client.receiver, [pair.client.receiver.keyframe()])
    for _ in range(5):
        pair.publish()
        pair.settle()
        cache.store(pair.client.receiver, [pair.run.stream.history.after(pair.client.policy.version - 1)])
    for _ in range(60 if far_behind else 0):
        pair.publish()
    pair.publish(keyframe=far_behind)
    decoded, decode = [], delta.decode
    pair.client.receiver = cache.load()
    monkeypatch.setattr(delta, "decode", lambda *given: decoded.append(1) or decode(*given))
    assert (pair.client.receiver.shared.version, pair.client.receiver.holding.version) == (0, 5)
    pair.reconnect()
    pair.settle()
    assert pair.client.receiver.shared.replica.checksum == pair.run.stream.history.replica.checksum
    assert len(decoded) == (1 if far_behind else 6)
