from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_server.runs.inbox import Inbox
from rl_server.storage.counters import Counters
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
                inbox.take_none()
        elif isinstance(event, str):
            if inbox.training:
                inbox.finish(succeeded=event == "succeed")
                history.version += event == "succeed"
        else:
            offered += event[0]
            inbox.put(b"a", fragment(event[0], version=max(0, history.version - event[1])))
        assert offered == inbox.received == inbox.trained + inbox.queued + inbox.dropped.total()
        assert inbox.queued <= 80


@pytest.mark.parametrize("max_lag", [0, 1, 2])
@given(st.lists(puts | st.sampled_from(["take", "replay", "succeed", "interrupt", "restart"]), min_size=30))
def test_with_replay_no_step_is_dropped_each_counts_once_and_fresh_lag_is_held(max_lag, events):
    history = SimpleNamespace(version=0)
    inbox, offered = Inbox(20, max_lag, history, late_capacity=10_000), 0
    for event in events:
        if not isinstance(event, str):
            offered += event[0]
            inbox.put(b"a", fragment(event[0], version=max(0, history.version - event[1])))
        elif inbox.training:
            inbox.finish(succeeded=True) if event == "succeed" else inbox.give_back()
            history.version += event == "succeed"
        elif event == "restart":
            stored = Counters(received=inbox.received, trained=inbox.trained), inbox.backlog()
            (inbox := Inbox(20, max_lag, history, late_capacity=10_000)).restore(*stored)
        else:
            batch = inbox.take() if event == "take" else inbox.take_for_replay()
            assert sum(each.steps for each in batch or []) == inbox.training_steps
            assert inbox.late_training_steps < 3 * 20 + 30
            if event == "take" and batch is not None:
                assert max(inbox.lags, default=0) <= max_lag
        assert (offered, inbox.dropped.total()) == (inbox.trained + inbox.queued, 0)


@pytest.mark.parametrize(("versions", "lags"), [((3, 4, 5), {0: 10, 1: 10}), ((2, 3, 3), {})])
def test_old_steps_that_waited_for_replay_are_late_in_a_fresh_update(versions, lags):
    inbox = Inbox(20, 1, SimpleNamespace(version=5), late_capacity=100)
    inbox.put(b"a", fragment(10, version=4))
    inbox.take_for_replay()
    inbox.finish(succeeded=True)
    for version in versions:
        inbox.put(b"a", fragment(10, version=version))
    assert sum(each.steps for each in inbox.take()) == 30
    assert (inbox.lags, inbox.late_training_steps) == (lags, 30 - sum(lags.values()))


def test_late_steps_are_bounded_too():
    inbox = Inbox(20, 1, SimpleNamespace(version=0), late_capacity=10)
    reasons = [inbox.put(b"a", fragment(10), late=True) for _ in range(5)]
    assert (reasons, inbox.has_late_room) == ([None, None, None, None, "inbox_full"], False)


def test_cut_fragments_are_joined_again_but_only_with_their_own_episode():
    inbox = Inbox(9, 1, SimpleNamespace(version=0))
    first, second = fragment(2, seed=1, episode=7), fragment(3, seed=2, episode=7, start=2, terminated=True)
    others = fragment(1, episode=7, start=2), fragment(1, episode=8, start=2)
    for each in (second, *others):
        each.observations[0] = first.observations[-1]
    inbox.put(b"a", first)
    inbox.put(b"b", others[0])
    inbox.put(b"a", others[1])
    inbox.put(b"a", second)
    inbox.put(b"b", fragment(2, episode=7, start=4))
    joined, *others = inbox.take()
    assert [f.steps for f in others] == [1, 1, 2]
    assert joined.terminated
    assert np.array_equal(joined.rewards, [*first.rewards, *second.rewards])
    assert np.array_equal(joined.observations, np.concatenate([first.observations[:2], second.observations]))


def test_a_memory_is_carried_over_a_cut_but_not_over_a_new_version():
    cuts = [fragment(2, start=2 * i, version=version, memory_size=3) for i, version in enumerate((0, 0, 1))]
    for cut in cuts:
        cut.observations[-1] = cut.observations[0]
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
