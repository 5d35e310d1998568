from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rl_server.runs.inbox import Inbox
from rl_shared.rollouts.joining import join_consecutive
from tests.support.games import fragment

puts = st.tuples(st.integers(1, 30), st.integers(0, 3))


@given(st.lists(puts | st.sampled_from(["take", "succeed", "fail", "teach"]), min_size=20), st.integers(0, 2))
def test_counts_add_up_the_queue_is_bounded_and_lag_is_held(events, max_lag):
    history = SimpleNamespace(version=0)
    inbox, offered = Inbox(20, max_lag, history), 0
    for event in events:
        if event == "take":
            if (batch := inbox.take()) is not None:
                assert 20 <= sum(f.steps for f in batch) == inbox.lags.total() <= 40
                assert max(inbox.lags) <= max_lag
        elif event == "teach":
            if not inbox.training:
                inbox.take_for_warm_start()
        elif isinstance(event, str):
            if inbox.training:
                inbox.finish(succeeded=event == "succeed")
                history.version += event == "succeed"
        else:
            offered += event[0]
            inbox.put(b"a", fragment(event[0], version=max(0, history.version - event[1])))
        assert offered == inbox.received == inbox.trained + inbox.queued + inbox.dropped.total()
        assert inbox.queued <= 80


def test_cut_fragments_are_joined_again_but_only_with_their_own_episode():
    inbox = Inbox(9, 1, SimpleNamespace(version=0))
    first, second = fragment(2, seed=1, episode=7), fragment(3, seed=2, episode=7, start=2, terminated=True)
    inbox.put(b"a", first)
    inbox.put(b"b", fragment(1, episode=7, start=2))
    inbox.put(b"a", fragment(1, episode=8, start=2))
    inbox.put(b"a", second)
    inbox.put(b"b", fragment(2, episode=7, start=4))
    joined, *others = inbox.take()
    assert [f.steps for f in others] == [1, 1, 2]
    assert joined.terminated
    assert np.array_equal(joined.rewards, [*first.rewards, *second.rewards])
    assert np.array_equal(joined.observations, np.concatenate([first.observations[:2], second.observations]))


def test_a_memory_is_carried_over_a_cut_but_not_over_a_new_version():
    cuts = [fragment(2, start=2 * i, version=version, memory_size=3) for i, version in enumerate((0, 0, 1))]
    assert [each.steps for each in join_consecutive([(b"a", cut) for cut in cuts])] == [4, 2]


def test_a_silent_client_soon_stops_taking_a_share():
    inbox = Inbox(100, 1, history := SimpleNamespace(version=0))
    inbox.add_supplier(b"silent")
    inbox.add_supplier(b"busy")
    shares = []
    for version in range(3):
        shares.append(inbox.share())
        inbox.put(b"busy", fragment(100, version=version))
        assert inbox.share() == 0
        inbox.take()
        inbox.finish(succeeded=True)
        history.version += 1
    assert shares == [50, 50, 100]
