from collections import Counter

import numpy as np
import pytest

from rl_server.replay import buffer
from rl_server.replay.buffer import ReplayBuffer
from rl_server.replay.store import Record, ReplayStore
from rl_shared.rollouts.fragment import encode
from tests.support.games import DISCRETE, fragment, records

CLIENT = bytes(16)


@pytest.fixture
def store(tmp_path):
    return ReplayStore(tmp_path, 10**9, step_bytes=16)


def counting(start, steps, **fields):
    """Each observation shows its position in the episode."""
    positions = np.arange(start, start + steps + 1).repeat(4)
    return fragment(steps, start=start, observations=records(positions), **fields)


def record(whole):
    return Record(CLIENT, whole.steps, encode([whole], DISCRETE))


def test_every_step_is_equally_likely_and_only_an_episodes_last_step_terminates(store):
    replay = ReplayBuffer(store, DISCRETE, 0)
    replay.add([(CLIENT, counting(0, 40, terminated=True)), (CLIENT, counting(100, 1, episode=1))])
    drawn = replay.draw(100_000, np.random.default_rng(0))
    counts = Counter(position for each in drawn for position in range(each.start, each.start + each.steps))
    assert counts.keys() == {*range(40), 100}
    assert max(counts.values()) < 1.15 * min(counts.values())
    assert all(each.terminated == (each.start + each.steps == 40) for each in drawn)
    assert all(each.observations.view("f4")[-1] == each.start + each.steps for each in drawn)


def test_the_single_steps_of_a_slow_game_are_joined(store):
    replay = ReplayBuffer(store, DISCRETE, 0)
    for start in range(30):
        replay.add([(CLIENT, counting(start, 1))])
    assert max(each.steps for each in replay.draw(1000, np.random.default_rng(0))) == 16


def test_steps_from_before_a_games_restart_are_not_joined_to_a_new_episode_of_the_same_number(store):
    replay = ReplayBuffer(store, DISCRETE, 0)
    replay.add([(CLIENT, counting(0, 4)), (CLIENT, fragment(4, start=4))])
    assert max(each.steps for each in replay.draw(1000, np.random.default_rng(0))) == 4


def test_with_a_memory_only_whole_fragments_are_drawn(store):
    replay, whole = ReplayBuffer(store, DISCRETE, 3), fragment(50, memory_size=3)
    replay.add([(CLIENT, whole)])
    assert replay.draw(100, np.random.default_rng(0)) == [whole, whole]


def test_a_restart_loads_the_store_without_what_is_invalid(store):
    invalid = fragment(4, seed=2, rewards=np.full(4, np.nan, np.float32))
    store.append([record(fragment(4, seed=1)), record(invalid), Record(CLIENT, 4, b"not an upload")])
    drawn = ReplayBuffer(store, DISCRETE, 0).draw(100, np.random.default_rng(0))
    assert {each.episode for each in drawn} == {1}


def test_all_of_a_store_that_is_larger_than_the_buffer_is_replayed(tmp_path, monkeypatch):
    monkeypatch.setattr(buffer, "_HALF_STEPS", 40)
    store = ReplayStore(tmp_path, 10**9, step_bytes=10**9)  # Each upload gets its own segment.
    replay, rng = ReplayBuffer(store, DISCRETE, 0), np.random.default_rng(0)
    for seed in range(20):
        store.append([record(whole := fragment(10, seed=seed))])
        replay.add([(CLIENT, whole)])
    batches = [{each.episode for each in replay.draw(200, rng)} for _ in range(800)]
    assert set().union(*batches) == set(range(20))
    assert max(map(len, batches)) == 8
