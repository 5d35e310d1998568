"""A sender that always has more to upload, on a simulated link with an unlimited buffer."""

import math
from collections import deque

import pytest

from rl_client.sync.upload_window import UploadWindow

STEP_BYTES = 1000


def saturate(rate, round_trip_s, seconds=60):
    """Returns the share of the link that was used, and the longest wait in its buffer once it is measured."""
    window, answers, free_at, now, carried, waits = UploadWindow(), deque(), 0.0, round_trip_s, 0, []
    window.sent_bare_ping(0)
    window.answered(now)
    while now < seconds:
        if not window.has_room:
            now = answers.popleft()
            window.answered(now)
            continue
        size = int(window.upload_bytes(0.25, STEP_BYTES))
        waits += [free_at - now] if now > seconds / 2 else []
        free_at, carried = max(free_at, now) + size / rate, carried + size
        if window.sent(now, size):
            answers.append(free_at + round_trip_s)
    return carried / rate / free_at, max(waits)


@pytest.mark.parametrize("round_trip_s", [0.001, 0.05, 0.2])
@pytest.mark.parametrize("rate", [16e3, 125e3, 2.5e6])
def test_the_link_stays_busy_and_its_queue_stays_short(rate, round_trip_s):
    used, longest_wait_s = saturate(rate, round_trip_s)
    assert used > 0.9
    assert longest_wait_s < max(0.6, 12 * STEP_BYTES / rate)  # An upload may wait for one whole other.


def test_nothing_is_held_back_if_pings_are_never_answered():
    window = UploadWindow()
    window.sent_bare_ping(0)
    assert window.sent(1, 10**6)
    assert (window.has_room, window.upload_bytes(0.25, STEP_BYTES)) == (True, math.inf)


def test_small_uploads_on_a_fast_link_cost_the_server_few_answers():
    window, pings = UploadWindow(), 0
    window.sent_bare_ping(0)
    window.answered(0.02)
    for second in range(1, 1001):
        if window.sent(second, 3000):
            window.answered(second + 0.023)
            pings += 1
    assert 2 <= pings <= 30
