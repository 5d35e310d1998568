"""The counters that Prometheus reads."""

import tempfile
from collections import Counter
from pathlib import Path

from hypothesis import example, given, settings
from hypothesis import strategies as st

from rl_server.gateway.http import prometheus
from tests.support.pair import StoredPair


@settings(max_examples=50)
@given(st.lists(st.sampled_from(["play_on", "end_episode", "publish", "checkpoint", "crash"]), max_size=30))
@example(["play_on", "publish", "play_on", "crash", "crash", "play_on", "publish", "crash"])
def test_no_prometheus_counter_falls_in_a_crash(events):
    with tempfile.TemporaryDirectory() as folder:
        pair, before = StoredPair(Path(folder)), Counter()
        pair.exchange()
        for event in events:
            getattr(pair, event)()
            values = prometheus._counter_values(pair.run.journalled)
            now = Counter(values.pop("steps_dropped") | values)
            assert now >= before
            before = now
