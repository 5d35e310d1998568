"""The two session machines, with the link cut between any two messages."""

import dataclasses
import random
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rl_client.buffer.steps import DEMONSTRATED
from rl_server.config.settings import Settings, TrainSettings
from rl_server.gateway.ws.session import Session
from rl_server.runs.run import Run
from rl_server.storage.demonstrations import Demonstrations
from rl_shared.errors import ProtocolError, RefusedError
from rl_shared.protocol.messages import Delta, Keyframe, Welcome
from rl_shared.rollouts import fragment
from rl_shared.weights import edits
from tests.support.edits import random_edits
from tests.support.games import DISCRETE
from tests.support.pair import STEP, Pair, StoredPair

EVENTS = ["play", "end_episode", "tick", "publish", "reconnect", "exchange"]
EVENTS += 2 * ["client_sends", "server_sends", "server_reads", "client_reads"]


def bits_of(weights):
    return {name: values.tobytes() for name, values in weights.items()}


@settings(max_examples=200)
@given(
    st.lists(
        st.sampled_from([*EVENTS, *EVENTS, "restart", "publish_keyframe", "slow_link", "fast_link"]),
        min_size=30,
        max_size=120,
    )
)
@example(4 * ["publish"])
def test_replicas_are_bit_identical_after_any_deltas_reconnects_and_restarts(events):
    pair = Pair()
    for event in events:
        getattr(pair, event)()
        if policy := pair.client.policy:
            sources = [pair.weights[policy.run, policy.version]] if policy.shared else dict(pair.detours)
            assert bits_of(policy.weights) in [bits_of(replica.floats()) for replica in sources]
    # Versions that come at one instant are too fast for any link, so only the end of training ends a detour.
    pair.run.progress.finished = "stopped"
    pair.fast_link()
    pair.reconnect()
    pair.settle()
    assert (pair.client.policy.run, pair.client.policy.version) == (
        pair.run.id,
        pair.run.stream.history.version,
    )
    np.testing.assert_equal(pair.client.receiver.shared.replica.words, pair.run.stream.history.replica.words)
    assert pair.run.intake.inbox.received == pair.client.uploader.steps_sent - pair.sent_before


@settings(max_examples=200)
@given(st.lists(st.sampled_from(EVENTS), min_size=30, max_size=120))
def test_every_step_and_return_counts_exactly_once_whenever_the_link_is_cut(events):
    pair = Pair()
    for event in events:
        getattr(pair, event)()
    pair.settle()
    assert pair.made == pair.run.intake.inbox.received + len(pair.outbox) + sum(
        pair.outbox.dropped().values()
    )
    assert pair.run.status().episodes == pair.ended


@settings(max_examples=50)
@given(
    st.lists(
        st.sampled_from([*EVENTS, "checkpoint", "crash", "duplicate", "play_on"]), min_size=30, max_size=90
    )
)
def test_through_crashes_and_duplicates_every_step_counts_once_and_no_weights_are_sent_again(events):
    with tempfile.TemporaryDirectory() as folder:
        pair = StoredPair(Path(folder))
        pair.exchange()
        pair.delivered.clear()
        for event in events:
            getattr(pair, event)()
            assert pair.run.intake.inbox.received <= pair.client.uploader.steps_sent
        pair.settle()
    inbox = pair.run.intake.inbox
    assert (
        inbox.received
        == pair.client.uploader.steps_sent
        == inbox.trained + inbox.queued + inbox.dropped.total()
    )
    assert [m.version for m in pair.delivered if isinstance(m, Delta | Keyframe)] == [
        *range(1, pair.run.stream.version + 1)
    ]
    assert not any(m.model for m in pair.delivered if isinstance(m, Welcome))


def test_a_crash_loses_only_the_steps_since_the_checkpoint_and_says_how_many(tmp_path):
    pair = StoredPair(tmp_path)
    pair.exchange()
    pair.play_on()
    pair.checkpoint()
    pair.play_on()
    pair.reconnect()  # Which brings an acknowledgement, so the client lets go of its uploads.
    pair.exchange()
    pair.crash()
    pair.settle()
    assert (pair.run.intake.inbox.queued, pair.run.intake.inbox.dropped) == (5, {"crash": 5})


RECORDING_EVENTS = [*EVENTS, "restart", "fill_store", "free_store", "wait_to_retry", *4 * ["demonstrate"]]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(RECORDING_EVENTS), min_size=30, max_size=90))
def test_every_demonstration_is_stored_exactly_once_through_cuts_restarts_and_a_full_store(events):
    with tempfile.TemporaryDirectory() as folder:
        pair = Pair(folder=Path(folder))
        for event in ["demonstrate", *events]:
            getattr(pair, event)()
            assert pair.client.uploader.demonstrations_stored <= pair.store.steps
        pair.free_store()
        pair.exchange()
        pair.wait_to_retry()
        pair.settle()
        reopened = Demonstrations(Path(folder) / "shown.sqlite", DISCRETE)
        assert pair.demonstrated == pair.client.uploader.demonstrations_stored == reopened.steps
        drawn = reopened.sample(10**6, random.Random(0))
        assert [(f.start, f.steps) for f in drawn] == [(0, pair.demonstrated)]


def test_a_full_store_holds_up_no_play_and_is_offered_one_upload_at_each_retry(tmp_path):
    pair = Pair(folder=tmp_path)
    pair.fill_store()
    pair.exchange()
    for _ in range(10):
        pair.demonstrate()
    pair.play_on()
    assert (pair.run.intake.inbox.received, pair.store.steps) == (5, 0)
    pair.wait_to_retry()
    assert [bool(pair.client.next_message(pair.now)) for _ in range(3)].count(True) == 1


def test_a_client_that_takes_no_confirmations_is_refused_by_a_full_disk_alone(tmp_path, monkeypatch):
    pair, usage = Pair(folder=tmp_path), shutil.disk_usage(tmp_path)
    pair.fill_store()
    pair.server = Session(replace(pair.client.hello(), confirmations=False), pair.run)
    pair.demonstrate()
    pair.settle()
    assert pair.store.steps == 3

    pair = Pair(folder=tmp_path / "other")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    pair.server = Session(replace(pair.client.hello(), confirmations=False), pair.run)
    pair.demonstrate()
    with pytest.raises(RefusedError, match="cannot write to its disk") as refusal:
        pair.settle()
    assert refusal.value.code == "storage"
    monkeypatch.undo()
    pair.reconnect()
    pair.settle()
    assert pair.store.steps == pair.client.uploader.demonstrations_stored == 3


def test_a_malformed_demonstration_is_dropped_and_not_offered_for_ever(tmp_path):
    pair = Pair(folder=tmp_path)
    impossible = (DEMONSTRATED, 0, ()), *STEP[:3], np.float32([7]).tobytes(), 0.0
    pair.outbox.put((*impossible, 1, 0, bytes(16), 0.0, False))
    with pytest.raises(ProtocolError, match="in a demonstration"):
        pair.settle()
    pair.reconnect()
    pair.settle()
    assert (pair.outbox.demonstrations_dropped, pair.client.uploader.drained) == (1, True)


def test_an_upload_that_two_connections_decode_at_once_counts_once(pair):
    pair.play(8)
    upload = pair.client.next_message(0)
    sessions = pair.server, Session(pair.client.hello(), pair.run)
    jobs = [each.receive(upload) for each in sessions]
    assert pair.run.intake.inbox.received == 0
    for each, job in zip(sessions, jobs, strict=True):
        each.uploads.finish(job, job.run())
    assert pair.run.intake.inbox.received == 8


@pytest.fixture
def pair():
    pair = Pair()
    pair.exchange()
    assert pair.kinds_delivered() == [Welcome, Keyframe]
    return pair


def test_fragments_are_cut_by_length_and_the_rest_by_time(pair):
    pair.play(11)
    pair.exchange()
    assert pair.run.intake.inbox.received == 8
    pair.tick()
    pair.exchange()
    assert pair.run.intake.inbox.received == 8
    pair.tick()
    pair.exchange()
    assert pair.run.intake.inbox.received == 11


def test_steps_that_the_learner_cannot_use_are_never_uploaded(pair):
    pair.play(500)
    pair.settle()
    assert (pair.client.uploader.steps_sent, pair.client.wants_steps) == (20, False)
    pair.publish()
    pair.settle()
    pair.publish()
    pair.settle()
    assert (pair.client.uploader.steps_sent, pair.client.wants_steps) == (40, True)
    assert pair.outbox.dropped() == {"stale": 460}
    assert not pair.run.intake.inbox.dropped


def test_acknowledgements_keep_coming_while_the_learner_wants_nothing(pair):
    pair.play(20)
    for _ in range(200):
        pair.end_episode()
        pair.settle()
    assert pair.run.status().episodes == 200


def test_weights_get_through_a_link_so_slow_that_a_grant_is_always_due(pair):
    for _ in range(6):
        pair.publish()
        pair.server_sends()
        pair.client_reads()
    assert pair.client.policy.version >= 3


def test_under_a_cap_uploads_are_short_so_that_their_steps_arrive_fresh():
    pair = Pair(max_upload_bps=8000)
    pair.exchange()
    pair.play(20)
    assert 0 < len(fragment.decode(pair.client.next_message(0).data, DISCRETE, 0)[0].rewards) < 8


def test_returns_of_an_earlier_run_are_not_credited_to_a_new_one(pair):
    pair.end_episode()
    pair.restart()
    pair.settle()
    assert pair.run.status().episodes == 0


def test_a_returning_client_gets_only_what_it_missed(pair):
    pair.publish()
    pair.exchange()
    pair.publish()
    pair.reconnect()
    pair.delivered.clear()
    pair.exchange()
    assert pair.delivered[0].model is None
    assert pair.kinds_delivered() == [Welcome, Delta]


def test_a_client_too_far_behind_gets_one_keyframe(pair):
    for _ in range(30):
        pair.publish()
    pair.publish_keyframe()
    pair.exchange()
    assert pair.kinds_delivered() == [Keyframe]
    assert pair.client.policy.version == 31


def test_a_known_version_with_other_weights_is_not_used_as_a_base(pair):
    receiver = pair.client.receiver
    replica = receiver.shared.replica
    receiver.shared = receiver.shared._replace(replica=edits.apply(replica, random_edits(replica.specs, 99)))
    pair.publish()
    pair.reconnect()
    pair.exchange()
    assert pair.kinds_delivered() == [Welcome, Keyframe, Delta]
    assert pair.client.receiver.shared.replica.checksum == pair.run.stream.history.replica.checksum


def test_a_late_joiner_never_plays_the_versions_it_passes_through():
    pair = Pair()
    pair.publish()
    pair.publish()
    pair.reconnect()
    while pair.client.policy is None:
        pair.server_sends()
        pair.client_reads()
    assert pair.kinds_delivered() == [Welcome, Keyframe, Delta, Delta]
    assert pair.client.policy.version == 2


def test_a_wrong_checksum_never_reaches_the_game_and_a_reconnect_mends_it(pair):
    pair.publish()
    with pytest.raises(ProtocolError, match="checksum"):
        pair.client.receive(
            dataclasses.replace(pair.run.stream.history.after(0), checksum=bytes(8)), pair.now
        )
    assert pair.client.policy.version == 0
    pair.reconnect()
    pair.exchange()
    assert pair.client.policy.version == 1


@pytest.mark.parametrize(("memory", "asked_s", "told_s"), [(0, None, 1), (8, None, 5), (8, 0.5, 0.5)])
def test_a_model_with_memory_gets_longer_fragments_unless_told_otherwise(pair, memory, asked_s, told_s):
    start = dataclasses.replace(pair.policy, model=dataclasses.replace(pair.policy.model, memory=memory))
    run = Run("default", start, Settings(train=TrainSettings(fragment_s=asked_s)), pair.store)
    assert Session(pair.client.hello(), run).next_message().fragment_s == told_s


def test_a_client_is_told_to_come_back_later_the_more_others_there_are():
    pair, waits = Pair(), []
    for others in (0, 10, 200):
        pair.client.disconnect()
        pair.client.receive(Session(pair.client.hello(), pair.run, others).next_message(), 0.0)
        waits.append(pair.client.retry_s)
    assert waits == pytest.approx([0, 0.2, 4])


def test_an_upload_lost_before_a_reconnect_is_not_confirmed_by_a_close_before_the_first_grant():
    pair = Pair()
    pair.settle()
    pair.play(8)
    pair.client_sends()
    pair.reconnect()
    pair.client.uploader.confirm_transmitted()
    pair.client.uploader.close()
    assert (pair.client.uploader.steps_sent, pair.outbox.dropped()) == (0, {"unconfirmed": 8})
