import numpy as np
import pytest
import torch
from torch.distributions import kl_divergence

from rl_server.learning.model import Actor
from rl_server.settings import StreamSettings
from rl_server.stream.encoder import Encoder, as_tensors
from rl_server.stream.factors import Factoriser
from rl_server.stream.history import History
from rl_server.stream.rate_control import RateControl
from rl_server.stream.sample import Sample
from rl_shared import delta
from rl_shared.messages import Delta, Holding, Keyframe
from tests.support.games import CONTINUOUS, DISCRETE
from tests.support.learners import small_start


def drift(spaces, updates, **settings):
    """Trains a real-sized actor on noise. Yields each delta's size, and KLs on unseen states."""
    torch.manual_seed(0)
    actor, probe = Actor(spaces, (256, 256)), Actor(spaces, (256, 256))
    encoder = Encoder(actor, StreamSettings(**settings), b"seed")
    replica = encoder.replica
    actor.load_state_dict(as_tensors(replica))
    optimiser = torch.optim.Adam(actor.parameters(), 3e-4)
    for _ in range(updates):
        states, unseen = torch.randn(2, 1024, *spaces.observation.shape)
        with torch.no_grad():
            before = actor.distribution(actor(unseen))
        for chunk in states.split(256):
            policy = actor.distribution(actor(chunk))
            optimiser.zero_grad()
            (policy.log_prob(policy.sample()) * 5 * torch.randn(256)).mean().backward()
            optimiser.step()
        data = encoder.encode(actor.state_dict(), Sample(states, None)).data
        replica = delta.apply(replica, delta.decode(data, replica.specs))
        assert replica.checksum == encoder.replica.checksum
        probe.load_state_dict(as_tensors(replica))
        with torch.no_grad():
            now, held = actor.distribution(actor(unseen)), probe.distribution(probe(unseen))
        exact = all(torch.equal(a, b) for a, b in zip(actor.parameters(), probe.parameters(), strict=True))
        yield len(data), kl_divergence(now, before).mean(), kl_divergence(now, held).mean(), exact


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
    assert [exact for *_, exact in drift(CONTINUOUS, 3, mode="lossless")] == [True] * 3


def test_bytes_go_to_what_the_policy_feels_and_not_to_what_is_large():
    torch.manual_seed(0)
    inputs, gradients = torch.randn(2, 400, 40)
    inputs[:, 20:] = gradients[:, 20:] = 0
    residual = torch.zeros(40, 40)
    residual[:20, :20], residual[20:, 20:] = 0.1, 0.5
    (multiplier, left, right), *_ = Factoriser(residual, inputs, gradients).terms(0.01, unit=2**-22)
    first = multiplier * 2**-22 * torch.outer(left, right)
    assert (first[:20, :20] - 0.1).abs().max() < 0.02
    assert not first[20:, 20:].any()


def test_a_policy_with_no_gradient_left_encodes_to_nothing():
    assert Factoriser(torch.ones(3, 5), torch.ones(9, 5), torch.zeros(9, 3)).terms(0.01, 2**-22) == []


def test_the_search_finds_the_coarsest_step_that_meets_the_target():
    control = RateControl(kl_fraction=0.1)
    for _ in range(2):
        chosen = control.choose(lambda step: step, lambda step: step**2, update_kl=0.016)
    assert 0.04 / 1.12 <= chosen <= 0.04


def test_an_unreachable_target_does_not_drive_the_step_ever_finer():
    control = RateControl(kl_fraction=0.1)
    chosen = [control.choose(lambda step: step, lambda step: 0.01 + step**2, 0.01) for _ in range(20)]
    assert min(chosen) >= 0.005


def test_history_is_bounded_and_falls_back_to_a_keyframe():
    origin = small_start().replica
    history = History(origin)
    for _ in range(100):
        history.append(bytes(origin.size // 2), origin)
    assert [type(history.after(version)) for version in (0, 95, 96, 99)] == [Keyframe, Keyframe, Delta, Delta]
    assert [history.knows(Holding(b"", version, origin.checksum)) for version in (95, 96)] == [False, True]
