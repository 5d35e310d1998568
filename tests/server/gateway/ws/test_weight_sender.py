"""Measuring a link, budgets, detours and resumed keyframes, under a fake clock."""

import math

import pytest

from rl_server.gateway.ws.previews import Previews
from rl_server.gateway.ws.weight_sender import CHUNK_BYTES, State
from rl_server.stream.link_budget import LinkBudget
from rl_shared.errors import ProtocolError
from rl_shared.protocol.link_meter import LinkMeter
from rl_shared.protocol.messages import Delta, Detour, Keyframe, Receipt
from tests.support.pair import Pair


def carry(meter, at, size, bytes_per_s, offset_s=0.0):
    meter.sent(at, size)
    meter.arrived(at + offset_s + size / bytes_per_s)


@pytest.mark.parametrize("offset_s", [-1e6, 0.3, 1e6], ids=["clock behind", "far away", "clock ahead"])
def test_the_rate_depends_on_neither_distance_nor_clocks_nor_idle_time(offset_s):
    meter = LinkMeter()
    for at in range(0, 600, 60):
        carry(meter, at, 0, 4000, offset_s)
        carry(meter, at, 2000, 4000, offset_s)
    assert meter.rate == pytest.approx(4000)


def test_messages_that_queue_behind_each_other_are_not_counted_twice():
    meter = LinkMeter()
    carry(meter, 0, 0, 4000)
    for place in range(1, 6):
        carry(meter, 0, 1000, 4000, offset_s=(place - 1) / 4)
    assert meter.rate == pytest.approx(4000)


@pytest.mark.parametrize("segment", [(400, 400, 400), (0, 600, 0, 600)], ids=["deltas", "a grant first"])
def test_messages_that_share_a_segment_share_its_time(segment):
    meter = LinkMeter()
    carry(meter, 0, 0, 4000)
    for second in range(1, 10):
        for size in segment:
            meter.sent(0, size)
            meter.arrived(second)
    assert meter.rate == pytest.approx(1200, rel=0.1)


def test_one_outage_is_not_taken_for_a_slow_link():
    meter = LinkMeter()
    carry(meter, 0, 0, 1e6)
    for at, bytes_per_s in ((0, 1e6), (1, 1e6), (2, 100), (200, 1e6)):
        carry(meter, at, 10_000, bytes_per_s)
    assert meter.rate > 0.9e6


def test_a_cap_counts_though_each_message_fits_its_burst():
    meter = LinkMeter()
    meter.cap_bps = 32_000
    for at in range(5):
        carry(meter, at, 900, 1e6)
    assert meter.rate == 4000


def test_a_receipt_for_what_was_never_sent_is_refused():
    with pytest.raises(ProtocolError, match="more messages than were sent"):
        Pair().server.receive(Receipt((5,)))


@pytest.mark.parametrize(("interval_s", "delivery_s"), [(0.125, 0.5), (5, 2.5), (25, 4)])
def test_the_budget_is_half_an_interval_of_the_fastest_link_within_bounds(interval_s, delivery_s):
    link_budget = LinkBudget()
    for intervals in (0, 1, 2, 360, 361):
        link_budget.add_delta(intervals * interval_s, 5000)
    assert (link_budget.budget_bytes(), link_budget.stream_rate) == (math.inf, 5000 / interval_s)
    link_budget.rates |= {"slow": 200, "fast": 800}
    assert link_budget.budget_bytes() == 800 * delivery_s
    link_budget.forget("fast")
    assert link_budget.budget_bytes() == 200 * delivery_s


def publish(pair, versions):
    for _ in range(versions):
        pair.tick()
        pair.publish()


@pytest.fixture
def slow():
    pair = Pair()
    pair.slow_link()
    for _ in range(8):
        publish(pair, 1)
        pair.exchange()
        pair.now += 10_000
    pair.delivered.clear()
    publish(pair, 6)
    pair.exchange()
    return pair


def test_a_slow_client_skips_to_the_newest_version_on_a_detour(slow):
    assert slow.kinds_delivered() == [Detour]
    publish(slow, 3)
    slow.exchange()
    assert slow.kinds_delivered() == [Detour]
    assert (slow.client.policy.version, slow.client.policy.shared) == (17, False)
    assert slow.client.receiver.detour.replica.checksum == slow.detours[-1][0].checksum
    assert slow.server.status("", 0, 0).stream == "detour"


def test_it_returns_to_the_very_same_replica_when_its_link_recovers(slow):
    slow.fast_link()
    slow.now += 10_000
    versions = []
    for _ in range(12):
        publish(slow, 1)
        slow.exchange()
        versions.append(slow.client.policy.version)
    assert versions == list(range(15, 27))
    assert slow.kinds_delivered()[-1] is Delta
    assert slow.client.policy.shared
    assert slow.client.receiver.shared.replica.checksum == slow.run.stream.history.replica.checksum
    assert (slow.server.status("", 0, 0).stream, slow.run.stream.budget.detours) == ("shared", set())


def test_it_plays_its_detour_while_it_rejoins_the_shared_stream(slow):
    states = [slow.server.weights.state]
    slow.run.progress.finished = "stopped"
    while not slow.server.weights.is_up_to_date:
        assert slow.client.policy.version == 14
        states.append(slow.server.weights.state)
        carry_one(slow)
    states.append(slow.server.weights.state)
    assert list(dict.fromkeys(states)) == [State.DETOUR, State.REJOINING, State.SHARED]


def test_it_gets_the_real_last_version_before_it_hears_that_training_is_over(slow):
    slow.run.progress.finished = "stopped"
    slow.run.intake.inbox.close()
    slow.exchange()
    assert (slow.client.finished, slow.client.policy.shared, slow.client.policy.version) == (True, True, 14)


def test_a_fast_client_that_was_away_replays_the_shared_stream():
    pair = Pair()
    for versions in (1, 1, 1, 9):
        publish(pair, versions)
        pair.exchange()
    assert not pair.detours
    assert pair.client.policy.version == 12


def late_joiner():
    pair = Pair(hidden="256,256")
    publish(pair, 40)
    pair.publish_keyframe()
    pair.reconnect()
    return pair


def test_without_receipts_little_is_put_on_the_link():
    pair = late_joiner()
    for _ in range(100):
        pair.server_sends()
    assert CHUNK_BYTES < sum(len(data) for data, _ in pair.down) < 2 * CHUNK_BYTES


def test_a_keyframe_cut_again_and_again_costs_its_size_once():
    pair = late_joiner()
    while pair.client.policy is None:
        for _ in range(3):
            pair.server_sends()
            pair.client_reads()
        pair.reconnect()
    chunks = [each for each in pair.delivered if isinstance(each, Keyframe)]
    assert len(chunks) > 3
    assert sum(len(each.data) for each in chunks) == chunks[0].size
    assert pair.client.receiver.shared.replica.checksum == pair.run.stream.history.replica.checksum


def carry_one(pair):
    """A message and its receipt, while the clock moves on to its arrival."""
    pair.server_sends()
    pair.now = max([pair.now, *(arrival for _, arrival in pair.down)])
    pair.client_reads()
    pair.client_sends()
    pair.server_reads()


def test_a_slow_joiner_without_previews_finishes_one_keyframe_and_then_takes_a_detour(monkeypatch):
    monkeypatch.setattr(Previews, "is_due", lambda *_, **__: False)
    pair = late_joiner()
    pair.slow_link()
    while pair.client.policy is None:
        assert pair.run.stream.history.version < 200, "no keyframe ever arrived"
        # Each is cheaper than the rest of the one before, with the deltas since.
        publish(pair, 1)
        pair.publish_keyframe()
        carry_one(pair)
    assert sum(isinstance(each, Keyframe) and not each.offset for each in pair.delivered) == 1
    pair.exchange()
    assert (pair.client.policy.version, pair.client.policy.shared) == (pair.run.stream.history.version, False)


def test_a_joiner_that_can_never_catch_up_goes_from_previews_to_detours():
    pair = late_joiner()
    pair.slow_link()
    for _ in range(150):
        publish(pair, 1)
        pair.publish_keyframe()
        carry_one(pair)
    previews = [each.preview for each in pair.delivered if isinstance(each, Detour)]
    assert (previews[0], previews[-1]) == (True, False)


def test_a_client_cut_off_in_a_detour_gets_a_new_one(slow):
    publish(slow, 30)
    slow.reconnect()
    slow.delivered.clear()
    for _ in range(20):
        carry_one(slow)
    kinds = slow.kinds_delivered()
    assert (kinds[-1], slow.client.policy.version) == (Detour, 44)
    assert kinds.count(Delta) < 30


def test_a_client_cut_off_while_it_catches_up_plays_what_it_has():
    pair = Pair()
    publish(pair, 9)
    pair.reconnect()
    while not (pair.client.receiver and pair.client.receiver.version):
        pair.tick()
        pair.server_sends()
        pair.client_reads()
    pair.client.use_cached_policy()
    assert pair.client.policy is None
    pair.client.disconnect()
    pair.client.use_cached_policy()
    assert pair.client.policy.version == 2  # The first delta waited for the second.
