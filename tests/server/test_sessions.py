"""Both ends of the protocol, joined in memory under a fake clock."""

import dataclasses
import random
import tempfile
from collections import deque
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_client.outbox import Outbox
from rl_client.recorder import Choice, Step
from rl_client.session import Session as ClientSession
from rl_server.gateway.session import Session as ServerSession
from rl_server.run import Run, Update
from rl_server.settings import Settings, TrainSettings
from rl_server.storage.demonstrations import Demonstrations
from rl_shared import delta, fragment, wire
from rl_shared.errors import ProtocolError
from rl_shared.messages import PROTOCOL, Delta, Grant, Hello, Keyframe, Outcome, Welcome
from tests.support.edits import random_edits
from tests.support.games import DISCRETE
from tests.support.learners import small_start

STEP = bytes(16), np.zeros(0, np.float32), None, np.zeros(1, np.float32), -1.0


class Pair:
    def __init__(self, max_upload_bps=None, folder=Path("never written")):
        self.store, self.shown = Demonstrations(folder / "shown.sqlite", DISCRETE), 0
        self.outbox = Outbox()
        self.client = ClientSession(Hello(PROTOCOL, "token", bytes(16)), self.outbox, max_upload_bps)
        self.now, self.made, self.ended, self.seeds = 0.0, 0, 0, iter(range(10**6))
        self.delivered, self.weights = [], {}
        self.restart()

    def restart(self):
        train = TrainSettings(batch_size=20, fragment_steps=8, fragment_s=1)
        self.run = Run("default", small_start(), Settings(train=train), self.store)
        self.sent_before = self.client.uploader.steps_sent
        self.weights[self.run.id, 0] = self.run.history.replica
        self.reconnect()

    def reconnect(self):
        """Whatever was on its way is lost."""
        self.up, self.down = deque(), deque()
        self.client.disconnect()
        self.server = ServerSession(wire.decode(wire.encode(self.client.hello())), self.run)

    def play(self, steps=5):
        for _ in range(steps if self.client.policy else 0):
            choice = Choice(self.client.policy.run, self.client.policy.version, *STEP)
            self.outbox.put(Step(0, self.made, choice, bytes(16), terminated=False))
            self.made += 1

    def demonstrate(self):
        for _ in range(3):
            self.outbox.put(Step(1, self.shown, Choice(None, 0, *STEP, demonstrated=True), bytes(16), False))
            self.shown += 1

    def end_episode(self):
        if self.client.policy:
            self.outbox.put_outcome(self.client.policy.run, Outcome(1.0))
            self.ended += 1

    def tick(self):
        self.now += 0.6

    def publish(self):
        """A new version, from whatever steps there are."""
        self.run.inbox.take()
        replica = self.run.history.replica
        edits = random_edits(replica.specs, next(self.seeds))
        self.run.publish(Update(delta.encode(edits), delta.apply(replica, edits), {}))
        self.weights[self.run.id, self.run.history.version] = self.run.history.replica

    def client_sends(self):
        if upload := self.client.next_upload(self.now):
            self.up.append(wire.encode(upload))
            self.client.uploader.transmitted(upload)

    def server_sends(self):
        if message := self.server.next_message():
            self.down.append(wire.encode(message))

    def server_reads(self):
        if self.up:
            self.server.receive(wire.decode(self.up.popleft()))

    def client_reads(self):
        if self.down:
            self.delivered.append(wire.decode(self.down.popleft()))
            self.client.receive(self.delivered[-1])

    def exchange(self):
        while True:
            self.client_sends()
            self.server_sends()
            if not (self.up or self.down):
                return
            self.server_reads()
            self.client_reads()

    def settle(self):
        for _ in range(6):
            self.exchange()
            self.tick()

    def kinds_delivered(self):
        kinds, self.delivered = [type(m) for m in self.delivered if not isinstance(m, Grant)], []
        return kinds


EVENTS = ["play", "end_episode", "tick", "publish", "reconnect", "exchange"]
EVENTS += 2 * ["client_sends", "server_sends", "server_reads", "client_reads"]


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*EVENTS, *EVENTS, "restart"]), min_size=30, max_size=120))
def test_replicas_are_bit_identical_after_any_deltas_reconnects_and_restarts(events):
    pair = Pair()
    for event in events:
        getattr(pair, event)()
        if policy := pair.client.policy:
            for name, values in pair.weights[policy.run, policy.version].floats().items():
                assert policy.weights[name].tobytes() == values.tobytes()
    pair.settle()
    assert (pair.client.policy.run, pair.client.policy.version) == (pair.run.id, pair.run.history.version)
    np.testing.assert_equal(pair.client.follower.replica.words, pair.run.history.replica.words)
    assert pair.run.inbox.received == pair.client.uploader.steps_sent - pair.sent_before


@settings(max_examples=200)
@given(st.lists(st.sampled_from(EVENTS), min_size=30, max_size=120))
def test_every_step_and_return_counts_exactly_once_whenever_the_link_is_cut(events):
    pair = Pair()
    for event in events:
        getattr(pair, event)()
    pair.settle()
    assert pair.made == pair.run.inbox.received + len(pair.outbox) + sum(pair.outbox.dropped().values())
    assert pair.run.status()["episodes"] == pair.ended


@settings(max_examples=40)
@given(st.lists(st.sampled_from([*EVENTS, "restart", *4 * ["demonstrate"]]), min_size=30, max_size=90))
def test_every_demonstration_is_stored_exactly_once_through_cuts_and_restarts(events):
    with tempfile.TemporaryDirectory() as folder:
        pair = Pair(folder=Path(folder))
        for event in ["demonstrate", *events]:
            getattr(pair, event)()
            assert pair.client.uploader.demonstrations_stored <= pair.store.steps
        pair.settle()
        reopened = Demonstrations(Path(folder) / "shown.sqlite", DISCRETE)
        assert pair.shown == pair.client.uploader.demonstrations_stored == reopened.steps
        drawn = reopened.draw(10**6, random.Random(0))
        assert [(f.start, f.steps) for f in drawn] == [(0, pair.shown)]


@pytest.fixture
def pair():
    pair = Pair()
    pair.exchange()
    assert pair.kinds_delivered() == [Welcome]
    return pair


def test_fragments_are_cut_by_length_and_the_rest_by_time(pair):
    pair.play(11)
    pair.exchange()
    assert pair.run.inbox.received == 8
    pair.tick()
    pair.exchange()
    assert pair.run.inbox.received == 8
    pair.tick()
    pair.exchange()
    assert pair.run.inbox.received == 11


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
    assert not pair.run.inbox.dropped


def test_acknowledgements_keep_coming_while_the_learner_wants_nothing(pair):
    pair.play(20)
    for _ in range(200):
        pair.end_episode()
        pair.settle()
    assert pair.run.status()["episodes"] == 200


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
    assert 0 < len(fragment.decode(pair.client.next_upload(0).data, DISCRETE, 0)[0].rewards) < 8


def test_returns_of_an_earlier_run_are_not_credited_to_a_new_one(pair):
    pair.end_episode()
    pair.restart()
    pair.settle()
    assert pair.run.status()["episodes"] == 0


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
    pair.exchange()
    assert pair.kinds_delivered() == [Keyframe]
    assert pair.client.policy.version == 30


def test_a_known_version_with_other_weights_is_not_used_as_a_base(pair):
    follower = pair.client.follower
    follower.replica = delta.apply(follower.replica, random_edits(follower.replica.specs, 99))
    pair.publish()
    pair.reconnect()
    pair.exchange()
    assert pair.kinds_delivered() == [Welcome, Keyframe]
    assert pair.client.follower.replica.checksum == pair.run.history.replica.checksum


def test_a_late_joiner_never_plays_the_versions_it_passes_through():
    pair = Pair()
    pair.publish()
    pair.publish()
    pair.reconnect()
    while pair.client.policy is None:
        pair.server_sends()
        pair.client_reads()
    assert pair.kinds_delivered() == [Welcome, Delta, Delta]
    assert pair.client.policy.version == 2


def test_a_wrong_checksum_never_reaches_the_game_and_a_reconnect_mends_it(pair):
    pair.publish()
    with pytest.raises(ProtocolError, match="checksum"):
        pair.client.receive(dataclasses.replace(pair.run.history.after(0), checksum=bytes(8)))
    assert pair.client.policy.version == 0
    pair.reconnect()
    pair.exchange()
    assert pair.client.policy.version == 1
