"""Tests rate control against a fake coder, whose KL is the square of the step size plus a constant."""

import math
from typing import NamedTuple

import pytest

from rl_server.training.encoder.rate_control import RateControl


class Candidate(NamedTuple):
    data: bytes
    kl: float


def settle(updates, kl_ratio=3.0, floor=0.0, budget_bytes=math.inf, control=None, irreducible_kl=0.0):
    """Runs the loop, and returns the controller and the last delta, held-out KL and number of candidates.

    A delta's held-out KL is `floor + kl_ratio * kl`. No step size removes `irreducible_kl` from its own KL.
    """
    control, held_out_kl, candidates = control or RateControl(kl_fraction=0.1), 0.0, []

    def build(step_size):
        candidates.append(Candidate(bytes(round(10 / step_size)), step_size**2 + irreducible_kl))
        return candidates[-1]

    for _ in range(updates):
        candidates.clear()
        control.observe(0.01, held_out_kl)
        chosen = control.choose(build, budget_bytes)
        held_out_kl = floor + kl_ratio * chosen.kl
    return control, chosen, held_out_kl, len(candidates)


@pytest.mark.parametrize("kl_ratio", [1, 3, 8])
def test_the_kl_on_held_out_states_settles_at_the_target_with_one_candidate_an_update(kl_ratio):
    _, _, held_out_kl, candidates = settle(40, kl_ratio)
    assert (held_out_kl, candidates) == (pytest.approx(0.001, rel=0.02), 1)


def test_an_unreachable_target_does_not_drive_the_step_ever_finer_but_raises_the_damping():
    control, *_ = settle(100, floor=0.01)
    assert control.step_size > 0.003
    assert control.damping > 5


def test_bytes_are_not_wasted_on_an_irreducible_error():
    _, chosen, *_ = settle(100, kl_ratio=1, irreducible_kl=0.01)
    assert chosen.kl < 0.0101
    assert len(chosen.data) < 200_000


@pytest.mark.parametrize(
    ("update_kls", "target"),
    [([2.0], 0.005), ([0.01, 2.0], 0.0018), ([0.01, *[0.2] * 40], 0.02)],
    ids=["a warm start", "a later outlier", "large updates that last"],
)
def test_the_target_follows_large_updates_but_not_one_outlier(update_kls, target):
    control = RateControl(kl_fraction=0.1)
    for update_kl in update_kls:
        control.observe(update_kl, 0.0)
    assert control.target_kl == pytest.approx(target, rel=0.01)


def test_a_budget_is_met_and_forgotten_once_it_is_lifted():
    control, unlimited, *_ = settle(40)
    assert len(settle(40, budget_bytes=200, control=control)[1].data) <= 200 < len(unlimited.data)
    assert len(settle(1, control=control)[1].data) == pytest.approx(len(unlimited.data), rel=0.3)


def test_no_budget_leaves_the_replica_further_off_than_an_update():
    assert 0.0025 < settle(40, budget_bytes=1)[1].kl <= 0.01
