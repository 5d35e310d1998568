import numpy as np
import pytest
import torch

from rl_server.learning.model import Actor, Steps
from rl_server.settings import ModelSettings
from rl_server.stream.encoder import Encoder
from rl_server.stream.factors import Factoriser, Sensitivity
from rl_server.stream.history import History
from rl_server.stream.origin import as_tensors, origin
from rl_server.stream.rate_control import RateControl
from rl_server.stream.sample import Stretch
from rl_shared import delta
from rl_shared.messages import Delta, Holding, Keyframe
from tests.support.edits import random_edits
from tests.support.games import CONTINUOUS, DISCRETE, fragment
from tests.support.learners import small_start


def drift(spaces, updates, kl_fraction=0.12, lossless=False):
    """Trains a real-sized actor on noise. Yields each delta's size, and KLs on unseen states."""
    torch.manual_seed(0)
    actor, probe = Actor(spaces, ModelSettings()), Actor(spaces, ModelSettings())
    replica, _ = origin(actor.weights(), b"seed", seeded=lambda _: True, lossless=lossless)
    actor.set_weights(as_tensors(replica))
    encoder, optimiser = Encoder(actor, replica, kl_fraction), torch.optim.Adam(actor.parameters(), 3e-4)

    def policy(model, states):
        return model.distribution(model(Steps(states)).outputs, None)

    for seed in range(updates):
        states, unseen = torch.randn(2, 1024, spaces.observations.width)
        actions = torch.from_numpy(fragment(1024, spaces, seed).actions)
        with torch.no_grad():
            before = policy(actor, unseen)
        for chunk, taken in zip(states.split(256), actions.split(256), strict=True):
            optimiser.zero_grad()
            (policy(actor, chunk).logp(taken) * 5 * torch.randn(256)).mean().backward()
            optimiser.step()
        legal = torch.ones(4, spaces.actions.choices, dtype=torch.bool)
        data = encoder.encode(
            actor.weights(), [Stretch(s, legal, torch.zeros(0)) for s in states.split(4)]
        ).data
        replica = delta.apply(replica, delta.decode(data, replica.specs))
        assert replica.checksum == encoder.replica.checksum
        probe.set_weights(as_tensors(replica))
        with torch.no_grad():
            now, held = policy(actor, unseen), policy(probe, unseen)
        exact = all(torch.equal(a, b) for a, b in zip(actor.parameters(), probe.parameters(), strict=True))
        yield len(data), now.kl(before).mean(), now.kl(held).mean(), exact


@pytest.mark.parametrize("spaces", [DISCRETE, CONTINUOUS], ids=["discrete", "continuous"])
def test_small_deltas_keep_the_replica_close_and_errors_do_not_add_up(spaces):
    sizes, update_kl, replica_kl, _ = np.array(list(drift(spaces, 40))).T
    assert sizes.mean() < 1500
    assert replica_kl[-10:].mean() < 0.2 * update_kl.mean()


def test_a_tighter_target_buys_a_closer_replica_with_more_bytes():
    loose, tight = (np.mean(list(drift(DISCRETE, 8, kl_fraction=share)), axis=0) for share in (0.4, 0.04))
    assert tight[0] > 1.5 * loose[0]
    assert tight[2] < 0.25 * loose[2]


def test_the_lossless_stream_delivers_the_learners_own_bits():
    assert [exact for *_, exact in drift(CONTINUOUS, 3, lossless=True)] == [True] * 3


def test_bytes_go_to_what_the_policy_feels_and_not_to_what_is_large():
    torch.manual_seed(0)
    inputs, gradients = torch.randn(2, 400, 40)
    inputs[:, 20:] = gradients[:, 20:] = 0
    residual = torch.zeros(40, 40)
    residual[:20, :20], residual[20:, 20:] = 0.1, 0.5
    (multiplier, left, right), *_ = Factoriser(residual, Sensitivity(gradients, inputs, 0.25)).terms(
        0.01, unit=2**-22
    )
    first = multiplier * 2**-22 * torch.outer(left, right)
    assert (first[:20, :20] - 0.1).abs().max() < 0.02
    assert not first[20:, 20:].any()


def test_a_policy_with_no_gradient_left_encodes_to_nothing():
    assert (
        Factoriser(torch.ones(3, 5), Sensitivity(torch.zeros(9, 3), torch.zeros(9, 5), 0)).terms(0.01, 2**-22)
        == []
    )


def test_the_search_finds_the_coarsest_step_that_meets_the_target():
    control = RateControl(kl_fraction=0.1)
    for _ in range(2):
        chosen = control.choose(lambda step: step, lambda step: step**2, update_kl=0.016)
    assert 0.04 / 1.12 <= chosen <= 0.04


def test_an_unreachable_target_does_not_drive_the_step_ever_finer():
    control = RateControl(kl_fraction=0.1)
    chosen = [control.choose(lambda step: step, lambda step: 0.01 + step**2, 0.01) for _ in range(20)]
    assert min(chosen) >= 0.005


def test_a_long_chain_gives_way_to_a_keyframe_and_history_is_bounded():
    start = small_start().replica
    history = History(start)
    for _ in range(5000):
        history.append(bytes(start.size // 2), start)
    assert [type(history.after(v)) for v in (0, 4995, 4996, 4999)] == [Keyframe, Keyframe, Delta, Delta]
    assert [history.knows(Holding(b"", version, start.checksum)) for version in (903, 904)] == [False, True]
    for _ in range(5):
        history.append(bytes(7 << 20), start)
    assert history.version - history.oldest == 2


def test_any_recent_version_can_be_had_again_exactly():
    replicas = [small_start().replica]
    history = History(replicas[0])
    for seed in range(6):
        edits = random_edits(replicas[0].specs, seed)
        replicas.append(delta.apply(replicas[-1], edits))
        history.append(delta.encode(edits), replicas[-1])
    assert [history.rewinder(version)().checksum for version in range(7)] == [r.checksum for r in replicas]
