"""Both ends of the protocol, joined in memory under a fake clock."""

import dataclasses
from collections import deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_client.outbox import Outbox
from rl_client.recorder import Choice, Step
from rl_client.session import Session as ClientSession
from rl_server.gateway.session import Session as ServerSession
from rl_server.run import Run, Update
from rl_server.settings import TrainSettings
from rl_shared import delta, fragment, wire
from rl_shared.errors import ProtocolError
from rl_shared.messages import PROTOCOL, Delta, Grant, Hello, Keyframe, Welcome
from tests.support.edits import random_edits
from tests.support.games import DISCRETE
from tests.support.learners import small_start


class Pair:
    def __init__(self, max_upload_bps=None):
        self.outbox = Outbox()
        self.client = ClientSession(Hello(PROTOCOL, "token", bytes(16)), self.outbox, max_upload_bps)
        self.now, self.made, self.ended, self.seeds = 0.0, 0, 0, iter(range(10**6))
        self.delivered, self.weights = [], {}
        self.restart()

    def restart(self):
        self.run = Run("default", small_start(), TrainSettings(batch_size=20, fragment_steps=8, fragment_s=1))
        self.sent_before = self.client.steps_sent
        self.weights[self.run.id, 0] = self.run.history.replica
        self.reconnect()

    def reconnect(self):
        """Whatever was on its way is lost."""
        self.up, self.down = deque(), deque()
        self.client.disconnect()
        self.server = ServerSession(wire.decode(wire.encode(self.client.hello())), self.run)

    def play(self, steps=5):
        for _ in range(steps if self.client.policy else 0):
            policy, observation = self.client.policy, np.zeros(4, np.float32)
            choice = Choice(policy.run, policy.version, observation, None, np.int32(0), -1.0)
            self.outbox.put(Step(0, self.made, choice, observation, terminated=False))
            self.made += 1

    def end_episode(self):
        if self.client.policy:
            self.outbox.put_return(self.client.policy.run, 1.0, training=True)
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
            self.client.transmitted(upload)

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
    assert pair.run.inbox.received == pair.client.steps_sent - pair.sent_before


@settings(max_examples=200)
@given(st.lists(st.sampled_from(EVENTS), min_size=30, max_size=120))
def test_every_step_and_return_counts_exactly_once_whenever_the_link_is_cut(events):
    pair = Pair()
    for event in events:
        getattr(pair, event)()
    pair.settle()
    assert pair.made == pair.run.inbox.received + len(pair.outbox) + sum(pair.outbox.dropped().values())
    assert pair.run.returns.episodes == pair.ended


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
    assert (pair.client.steps_sent, pair.client.wants_steps) == (20, False)
    pair.publish()
    pair.settle()
    pair.publish()
    pair.settle()
    assert (pair.client.steps_sent, pair.client.wants_steps) == (40, True)
    assert pair.outbox.dropped() == {"stale": 460}
    assert not pair.run.inbox.dropped


def test_acknowledgements_keep_coming_while_the_learner_wants_nothing(pair):
    pair.play(20)
    for _ in range(200):
        pair.end_episode()
        pair.settle()
    assert pair.run.returns.episodes == 200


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
    assert 0 < len(fragment.decode(pair.client.next_upload(0).data, DISCRETE)[0].rewards) < 8


def test_returns_of_an_earlier_run_are_not_credited_to_a_new_one(pair):
    pair.end_episode()
    pair.restart()
    pair.settle()
    assert pair.run.returns.episodes == 0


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
