"""Against a made-up coder, whose KL is the square of its coarseness, above a floor."""

import math
from typing import NamedTuple

import pytest

from rl_server.training.encoder.rate_control import RateControl


class Draft(NamedTuple):
    data: bytes
    kl: float


def settle(updates, gap=3.0, floor=0.0, budget_bytes=math.inf, control=None, out_of_reach=0.0):
    """`gap` and `floor` say how much worse a delta does on unseen states."""
    control, unseen_kl, drafts = control or RateControl(kl_fraction=0.1), 0.0, []

    def draft(coarseness):
        drafts.append(Draft(bytes(round(10 / coarseness)), coarseness**2 + out_of_reach))
        return drafts[-1]

    for _ in range(updates):
        drafts.clear()
        control.observe(0.01, unseen_kl)
        chosen = control.choose(draft, budget_bytes)
        unseen_kl = floor + gap * chosen.kl
    return control, chosen, unseen_kl, len(drafts)


@pytest.mark.parametrize("gap", [1, 3, 8])
def test_the_kl_on_unseen_states_settles_at_the_target_with_one_draft_an_update(gap):
    _, _, unseen_kl, drafts = settle(40, gap)
    assert (unseen_kl, drafts) == (pytest.approx(0.001, rel=0.02), 1)


def test_an_unreachable_target_does_not_drive_the_step_ever_finer_but_raises_the_caution():
    control, *_ = settle(100, floor=0.01)
    assert control.coarseness > 0.003
    assert control.caution > 5


def test_bytes_do_not_chase_an_error_that_no_draft_can_mend():
    _, chosen, *_ = settle(100, gap=1, out_of_reach=0.01)
    assert chosen.kl < 0.0101
    assert len(chosen.data) < 200_000


@pytest.mark.parametrize(
    ("update_kls", "target"),
    [([2.0], 0.005), ([0.01, 2.0], 0.0018), ([0.01, *[0.2] * 40], 0.02)],
    ids=["a warm start", "a later leap", "large updates that last"],
)
def test_the_target_follows_large_updates_but_not_one_leap(update_kls, target):
    control = RateControl(kl_fraction=0.1)
    for update_kl in update_kls:
        control.observe(update_kl, 0.0)
    assert control.target == pytest.approx(target, rel=0.01)


def test_a_budget_is_met_and_forgotten_once_it_is_lifted():
    control, free, *_ = settle(40)
    assert len(settle(40, budget_bytes=200, control=control)[1].data) <= 200 < len(free.data)
    assert len(settle(1, control=control)[1].data) == pytest.approx(len(free.data), rel=0.3)


def test_no_budget_leaves_the_replica_further_off_than_an_update():
    assert 0.0025 < settle(40, budget_bytes=1)[1].kl <= 0.01
