from itertools import pairwise
from types import SimpleNamespace

import pytest

from rl_client import InputError, Pace


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, perf_counter=lambda: clock.now)
    # Every sleep overshoots, as real ones do.
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds + 0.01)
    monkeypatch.setattr("rl_client.pace.time", clock)
    return clock


def test_the_beat_does_not_drift_and_does_not_hurry_after_a_pause(clock):
    pace, times = Pace(10), []
    for work_s in (0.03, 0.08, 0.05, 5, 0, 0):
        pace.wait()
        times.append(clock.now - 100)
        clock.now += work_s
    assert times == pytest.approx([0, 0.11, 0.21, 0.31, 5.31, 5.42])


def test_a_game_that_draws_sixty_frames_a_second_acts_on_ten(clock):
    pace, acted = Pace(10), []
    for frame in range(600):
        clock.now = 100 + frame / 60
        acted += [frame] * pace.due()
    assert len(acted) == 100
    assert {later - earlier for earlier, later in pairwise(acted)} <= {5, 6, 7}


def test_without_a_rate_every_step_is_due(clock):
    pace = Pace(None)
    assert [pace.due() for _ in range(3)] == [True] * 3


@pytest.mark.parametrize("fps", [0, -1, float("nan"), "10"])
def test_a_bad_rate_is_refused(fps):
    with pytest.raises(InputError, match="fps"):
        Pace(fps)
