import time

import pytest

bounded_by_steps = pytest.mark.timeout(3600)
"""Marks a learning test. Its own limit on steps decides the result, and this time limit only ends a hang."""


def eventually(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result
