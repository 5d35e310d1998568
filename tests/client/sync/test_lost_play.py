"""The one warning of a client that loses most of its play."""

from types import SimpleNamespace

import pytest

from rl_client.buffer.outbox import Outbox
from rl_client.sync.lost_play import LostPlay
from rl_shared.protocol.messages import Grant
from tests.support.games import play


class Game:
    def __init__(self):
        schedule = SimpleNamespace(is_backlogged=False)
        self.uploader = SimpleNamespace(steps_sent=0, grant=Grant(0, 0, 5), schedule=schedule)
        self.connected, self.finished, self.policy = True, False, SimpleNamespace(version=5)
        self.outbox = Outbox()
        self.watcher = LostPlay(self, self.outbox)

    def play(self, samples, sent, lost, reason="stale"):
        """Returns the warnings."""
        warnings = []
        for _ in range(samples):
            self.uploader.steps_sent += sent
            self.outbox.count_dropped(reason, lost)
            warnings.append(self.watcher.sample())
        return list(filter(None, warnings))


@pytest.mark.parametrize(
    ("state", "schedule", "words"),
    [
        (
            {},
            {},
            "faster than the learner trains, or training is paused. If this game can wait, call",
        ),
        ({"connected": False}, {}, "could not be reached. Check the link with `rl-client doctor"),
        ({"finished": True}, {}, "has finished training"),
        ({"policy": SimpleNamespace(version=3)}, {}, "weights reach this game too late"),
        ({}, {"is_backlogged": True, "is_capped": True}, "max_upload holds them back"),
        ({}, {"is_backlogged": True, "is_capped": False}, "upload is too slow"),
    ],
)
def test_it_warns_once_with_the_share_and_the_cause(state, schedule, words):
    game = Game()
    vars(game).update(state), vars(game.uploader.schedule).update(schedule)
    (warning,) = game.play(1000, sent=5, lost=15)
    assert warning.startswith("75% of this game's last 2,400 steps did not reach the learner")
    assert words in warning


def test_a_short_outage_a_minority_or_abandoned_episodes_are_no_reason_to_warn():
    game = Game()
    assert game.play(40, sent=0, lost=15) + game.play(1000, sent=15, lost=0) == []
    assert game.play(1000, sent=8, lost=7) + game.play(1000, sent=1, lost=9, reason="unfinished") == []


def test_steps_that_turn_out_stale_after_an_outage_are_blamed_on_it():
    game = Game()
    game.connected = False
    game.outbox._steps.append("a waiting step")
    assert game.play(260, sent=0, lost=0) == []
    game.connected = True
    (warning,) = game.play(1, sent=0, lost=3900) + game.play(200, sent=15, lost=0)
    assert "could not be reached" in warning


def test_the_wait_for_the_first_policy_is_not_blamed_for_a_later_loss():
    game = Game()
    policy, game.policy, game.connected = game.policy, None, False
    game.play(100, sent=0, lost=0)
    game.policy, game.connected, game.finished = policy, True, True
    assert "has finished training" in game.play(120, sent=0, lost=9)[0]


def test_a_long_good_run_does_not_hide_a_later_loss():
    game = Game()
    assert game.play(12_000, sent=15, lost=0) == []
    assert len(game.play(120, sent=0, lost=15)) == 1


def test_a_short_run_that_could_not_send_its_steps_says_so_when_it_closes(join, proxy, caplog):
    with join() as client:
        proxy.close()
        play(client, 11_000, episode_steps=100)
    (warning,) = (each for each in caplog.messages if "have not reached the server" in each)
    assert warning.startswith(f"{client.status().steps_queued} steps")
    assert client.status().steps_queued > 10_000
