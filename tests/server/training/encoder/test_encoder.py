"""Tests the whole encoder on a real actor whose weights change at random."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import pytest
import torch

from rl_server.config.settings import ModelSettings
from rl_server.stream.history import EncodedVersion, History
from rl_server.training.encoder.encoder import Encoder
from rl_server.training.encoder.first_version import as_tensors, first_version
from rl_server.training.encoder.state_sample import StateSample
from rl_server.training.model.actor_critic import Actor, Steps
from rl_shared.protocol.messages import Keyframe
from rl_shared.weights import delta, edits
from rl_shared.weights.replica import Replica
from tests.support.games import CONTINUOUS, DISCRETE, fragment


class Version(NamedTuple):
    encoded: EncodedVersion
    update_kl: float
    replica_kl: float


class NoisyStream:
    """A real actor that is trained on noise, and its stream. KLs are measured on received-out states."""

    def __init__(self, spaces=DISCRETE, kl_fraction=0.15, lossless=False, hidden=(256, 256)):
        torch.manual_seed(0)
        self.spaces, self.settings = spaces, ModelSettings(hidden=hidden)
        self.actor, self._probe = Actor(spaces, self.settings), Actor(spaces, self.settings)
        first = first_version(self.actor.weights(), b"seed", seeded=lambda _: True, lossless=lossless)
        self.actor.set_weights(first.weights)
        self.history = History(first.replica, b"seed", first.keyframe)
        self._encoder = Encoder(self.actor, first, kl_fraction)
        self._optimiser = torch.optim.Adam(self.actor.parameters(), 1.5e-3)
        self._held_out = Steps(torch.randn(1024, spaces.observations.width))

    def update(self, budget_bytes=math.inf):
        actor, before = self.actor, {name: each.clone() for name, each in self.actor.weights().items()}
        states = torch.randn(1024, self.spaces.observations.width)
        actions = torch.from_numpy(fragment(1024, self.spaces, self.history.version).actions)
        for chunk, taken in zip(states.split(256), actions.split(256), strict=True):
            self._optimiser.zero_grad()
            logp = actor.distribution(actor(Steps(chunk)).outputs, None).logp(taken)
            (logp * 5 * torch.randn(256)).mean().backward()
            self._optimiser.step()
        sample = StateSample([Steps(states)], torch.ones(1024, self.spaces.actions.choices, dtype=torch.bool))
        encoded, self.divergences = self._encoder.encode(actor.weights(), sample, sample, budget_bytes)
        assert applied(self.history.replica, encoded.data).checksum == encoded.replica.checksum
        self.history.append(encoded)
        return Version(encoded, self.kl(before), self.kl(as_tensors(encoded.replica)))

    def means(self, updates, budget_bytes=math.inf):
        """Runs some updates, and returns the mean delta size, update KL and replica KL."""
        versions = [self.update(budget_bytes) for _ in range(updates)]
        return np.mean([(len(each.encoded.data), *each[1:]) for each in versions], axis=0)

    @torch.no_grad()
    def kl(self, weights):
        self._probe.set_weights(weights)
        own, other = (a.distribution(a(self._held_out).outputs, None) for a in (self.actor, self._probe))
        return float(own.kl(other).mean())


def applied(replica, data):
    return edits.apply(replica, delta.decode(data, replica.specs))


@pytest.mark.parametrize("spaces", [DISCRETE, CONTINUOUS], ids=["discrete", "continuous"])
def test_small_deltas_keep_the_replica_close_and_errors_do_not_add_up(spaces):
    stream = NoisyStream(spaces)
    early, late = stream.means(30), stream.means(10)
    assert max(early[0], late[0]) < 1500
    assert late[2] < 0.2 * np.average([early[1], late[1]], weights=[3, 1])


def test_each_update_is_evaluated_on_the_states_of_the_next():
    stream = NoisyStream()
    versions = [(stream.update(), stream.divergences) for _ in range(6)]
    for (version, _), (_, divergences) in itertools.pairwise(versions):
        assert divergences.update_kl == pytest.approx(version.update_kl, rel=0.2)
        assert divergences.replica_kl == pytest.approx(version.replica_kl, rel=0.2)


def test_a_tighter_target_gives_a_closer_replica_with_more_bytes():
    def settled(stream):
        stream.means(12)
        return stream.means(8)

    # Each stream is versions after the other has finished, so that both get the same random numbers.
    loose, tight = settled(NoisyStream(kl_fraction=0.4)), settled(NoisyStream(kl_fraction=0.04))
    assert tight[0] > 1.5 * loose[0]
    assert tight[2] < 0.25 * loose[2]


def test_a_budget_makes_deltas_smaller_but_never_leaves_the_replica_an_update_behind():
    unlimited, limited, minimal = (
        NoisyStream(kl_fraction=0.01).means(20, budget) for budget in (math.inf, 120, 1)
    )
    assert unlimited[0] > 120 >= limited[0] > minimal[0]
    assert unlimited[2] < limited[2] < minimal[2] < minimal[1]


def test_a_detour_moves_an_old_replica_most_of_the_way_within_its_budget():
    stream = NoisyStream()
    old = stream.history.replica
    stream.means(12)
    detour = stream.history.encode_detour(old, 100)
    assert len(detour.data) <= 100
    assert applied(old, detour.data).checksum == detour.replica.checksum
    assert stream.kl(as_tensors(detour.replica)) < 0.5 * stream.kl(as_tensors(old))


def test_a_join_at_any_time_is_exact_and_costs_under_a_byte_for_each_weight():
    stream, keyframes = NoisyStream(kl_fraction=0.001, hidden=(120, 120)), set()
    history = stream.history
    while len(keyframes) < 2:
        assert history.version < 80
        stream.update()
        keyframe = history.after(None)
        assert isinstance(keyframe, Keyframe)
        keyframes.add(keyframe.version)
        chain = [keyframe]
        while chain[-1].version < history.version:
            chain.append(history.after(chain[-1].version))
        replica = Replica.seeded(history.replica.specs, b"seed")
        assert sum(len(each.data) for each in chain) < replica.size
        for each in chain:
            replica = applied(replica, each.data)
        assert replica.checksum == history.replica.checksum


def test_the_lossless_stream_delivers_the_learners_own_bits():
    stream = NoisyStream(CONTINUOUS, lossless=True)
    for _ in range(3):
        received = as_tensors(stream.update().encoded.replica)
        assert all(torch.equal(received[name], each) for name, each in stream.actor.weights().items())
