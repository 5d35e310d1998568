"""The schedule beside a game and a learner of given speeds, under a simulated clock."""

from collections import Counter
from unittest.mock import Mock

import pytest

from rl_server.config.settings import Settings
from rl_server.replay.schedule import ReplaySchedule, Update
from rl_server.runs.bottleneck import BottleneckDetector

TICK_S = 0.05


class Simulation:
    def __init__(self, replay_steps_per_s=15_000, fresh_s=0.3, delta_bytes=200):
        self.schedule, self.now, self.waiting = ReplaySchedule(Settings(), stored_steps=0), 0.0, 0
        self.replay_steps_per_s, self.fresh_s, self.delta_bytes = replay_steps_per_s, fresh_s, delta_bytes
        self.updates, self.trained, self.replayed, self._fraction = Counter(), 0, 0, 0.0

    def run(self, seconds, steps_per_s):
        self.rate, end = steps_per_s, self.now + seconds
        while self.now < end:
            kind, due_at = self.schedule.next_update(self.waiting, 0, self.now)
            self._update(kind) if due_at <= self.now else self._pass(TICK_S)
        return self

    def _pass(self, seconds):
        for _ in range(max(round(seconds / TICK_S), 1)):
            self.now += TICK_S
            steps, self._fraction = divmod(self._fraction + self.rate * TICK_S, 1)
            if steps:
                self.waiting = min(self.waiting + int(steps), 1536)
                self.schedule.note_waiting(self.waiting, self.now)

    def _update(self, kind):
        self.schedule.begin(kind, self.waiting, started := self.now)
        self.trained, self.waiting, replayed = self.trained + self.waiting, 0, 0
        self.updates[kind] += 1
        if kind is Update.FRESH:
            self._pass(self.fresh_s)
        while kind is Update.REPLAY and (
            steps := self.schedule.next_round_steps(replayed, self.now - started)
        ):
            self._pass(steps / self.replay_steps_per_s)
            replayed += steps
        self.replayed += replayed
        self.schedule.end(replayed, self.now - started, self.delta_bytes, self.now)


@pytest.mark.parametrize("steps_per_s", [1, 10, 60])
def test_a_real_game_is_replayed_as_often_as_it_may_be(steps_per_s):
    done = Simulation().run(6000 / steps_per_s, steps_per_s)
    assert done.updates.keys() == {Update.REPLAY}
    assert done.replayed / done.trained == pytest.approx(96, rel=0.05)


@pytest.mark.parametrize(("steps_per_s", "fresh_s"), [(2000, 0.3), (10_000, 0.3), (1000, 20)])
def test_a_simulator_gets_only_fresh_updates(steps_per_s, fresh_s):
    assert Simulation(fresh_s=fresh_s).run(200, steps_per_s).updates.keys() == {Update.FRESH}


def test_a_model_that_is_too_heavy_to_replay_goes_back_to_fresh_updates():
    done = Simulation(replay_steps_per_s=1000, fresh_s=20).run(600, 200)
    assert done.updates[Update.REPLAY] <= 2
    assert done.updates[Update.FRESH] > 20


def test_a_slow_game_gets_frequent_versions_of_a_heavy_model():
    done = Simulation(replay_steps_per_s=500).run(600, 10)
    assert done.updates.keys() == {Update.REPLAY}
    assert done.updates[Update.REPLAY] > 100


def test_a_last_few_steps_are_trained_on_soon_however_little_replay_they_earn():
    schedule = ReplaySchedule(Settings(replay={"max_reuse": 2}), stored_steps=10_000)
    schedule.note_waiting(10, 0)
    schedule.begin(Update.REPLAY, 10, 0)
    schedule.end(20, 0.1, 200, 0.1)
    assert schedule.next_update(0, 2, 1) == (Update.REPLAY, pytest.approx(24))


def test_a_batch_that_has_shrunk_gets_no_fresh_update():
    schedule = ReplaySchedule(Settings(), stored_steps=0)
    schedule.note_waiting(1536, 0)
    assert schedule.next_update(1536, 0, 0)[0] is Update.FRESH
    assert schedule.next_update(1000, 536, 0)[0] is Update.REPLAY


def test_it_follows_a_change_of_pace():
    done = Simulation().run(60, 60).run(5, 5000)
    assert not done.schedule.is_replaying
    assert done.run(10, 60).schedule.is_replaying


@pytest.mark.parametrize("steps_per_s", [60, 5000])
def test_the_learner_rests_through_a_night(steps_per_s):
    done = Simulation().run(100, steps_per_s).run(300, 0)
    updates = done.updates.total()
    assert done.run(3600, 0).updates.total() == updates
    assert done.waiting == 0
    assert 0 < done.replayed <= 96 * done.trained


def test_replay_comes_back_after_a_spell_in_which_the_machine_was_slow():
    simulation = Simulation(replay_steps_per_s=3000).run(120, 400)
    assert not simulation.schedule.is_replaying
    simulation.replay_steps_per_s = 15_000
    fresh_updates = simulation.run(300, 400).updates[Update.FRESH]
    assert simulation.run(300, 400).updates[Update.FRESH] == fresh_updates


def test_loading_the_store_is_not_taken_for_slow_replay():
    schedule = ReplaySchedule(Settings(), stored_steps=10**6)
    schedule.note_waiting(100, 0)
    schedule.begin(Update.REPLAY, 100, 0)
    schedule.end(1024, 6, 200, 6)
    assert schedule.next_update(1536, 0, 6)[0] is Update.REPLAY


def test_a_full_batch_is_forgotten_with_the_stored_play():
    schedule = ReplaySchedule(Settings(), stored_steps=0)
    schedule.note_waiting(1536, 0)
    schedule.forget_stored_play()
    assert schedule.next_update(0, 0, 1)[1] == float("inf")


@pytest.mark.parametrize(("replay_steps_per_s", "limit"), [(6200, "steps"), (3000, "learner")])
def test_a_busy_learner_is_called_the_limit_only_if_replay_falls_behind(replay_steps_per_s, limit):
    schedule, detector = Simulation(replay_steps_per_s).run(120, 60).schedule, BottleneckDetector()
    detector.clients.add(Mock(trouble=lambda: None))
    detector.sample(
        learner_busy=True, paused=False, replaying=schedule.is_replaying, behind=schedule.is_behind
    )
    assert detector.bottleneck().limited_by == limit


@pytest.mark.parametrize("delta_bytes", [200, 1500, 10_000])
def test_versions_stay_under_8_kbit_per_second_at_60_hz(delta_bytes):
    done = Simulation(delta_bytes=delta_bytes).run(600, 60)
    assert 8 * delta_bytes * done.updates.total() / 600 < 8000
