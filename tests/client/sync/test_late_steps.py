"""A game at 60 Hz with no link, under a simulated clock."""

import numpy as np
import pytest

from rl_client.buffer.outbox import Outbox
from rl_client.sync import saved_steps
from rl_client.sync.late_steps import TICK_S, LateSteps
from rl_client.sync.saved_steps import SavedSteps
from rl_client.sync.uploader import Uploader
from rl_shared.protocol.messages import Welcome
from tests.support.games import DISCRETE


class Outage:
    def __init__(self, path):
        self.outbox, self._now = Outbox(), 0.0
        uploader, self.saved = Uploader(self.outbox, None), SavedSteps(path, bytes(16), self.outbox)
        self.late_steps = LateSteps(uploader, self.outbox, self.saved)
        uploader.begin(b"run", DISCRETE, 0)
        self.late_steps.welcome(Welcome(1, b"run", 0, 256, 1.0, late_steps=True))

    def play(self, seconds):
        for _ in range(round(seconds / TICK_S)):
            for _ in range(round(60 * TICK_S)):
                seen = np.random.default_rng(number := self.outbox.steps_put).random(4, np.float32).tobytes()
                choice = (b"run", 0, ()), seen, b"", None, bytes(4), -0.7
                self.outbox.put((*choice, 1, number, seen, 0.0, False))
            self._now += TICK_S
            self.late_steps.tick(self._now)
        return self

    def uploads(self):
        self.late_steps.close()
        return [each.steps for each in iter(lambda: self.saved.take(b"run"), None)]


def test_an_outage_is_saved_in_uploads_of_some_seconds(tmp_path):
    uploads = Outage(tmp_path / "unsent").play(60).uploads()
    assert sum(uploads) == 3600
    assert len(uploads) <= 16


@pytest.mark.parametrize("seconds", [20, 21, 22, 23])
def test_the_steps_of_a_file_that_is_deleted_count_as_dropped(tmp_path, seconds):
    outage = Outage(path := tmp_path / "unsent").play(seconds)
    lost = outage.saved.own_steps
    path.unlink()
    assert sum(outage.play(30 - seconds).uploads()) == 1800 - lost
    assert outage.outbox.dropped() == {"cache_full": lost}


def test_steps_that_cannot_be_written_are_bounded_and_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_steps, "MAX_UNWRITTEN_BYTES", 10_000)
    outage = Outage(tmp_path).play(60)
    assert 0 < outage.saved.own_steps < 1000
    assert outage.uploads() == []
    assert outage.outbox.dropped() == {"cache_full": 3600}
