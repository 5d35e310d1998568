"""A game's uploads through a link of known speed, under a fake clock. No codec runs: sizes follow a table."""

import math

import pytest

from rl_client import InputError
from rl_client.sync.frame_quality import FrameQuality

FRAME_BYTES = {
    100: 8300,
    95: 2300,
    90: 1750,
    85: 1380,
    80: 1150,
    75: 950,
    60: 740,
    45: 560,
    30: 380,
    15: 240,
    5: 140,
    0: 90,
}


class Game:
    def __init__(self, frames="auto", takes_lossy=True):
        self.control, self.now, self.played, self.waiting, self.link_s = FrameQuality(frames), 0, 0, 0, 0.0
        self.control.welcome(takes_lossy=takes_lossy)

    def play(self, seconds, fps, kbit, has_late_steps=False):
        """Returns the quality of the last upload."""
        for _ in range(seconds):
            self.now, self.played, self.waiting = self.now + 1, self.played + fps, self.waiting + fps
            self.control.note_play(self.now, self.played, has_late_steps=has_late_steps)
            self.link_s = min(self.link_s, 0) + 1
            while self.waiting and self.link_s > 0:
                self.waiting -= (steps := min(self.waiting, fps))
                data = self.control.fit(
                    lambda q, n=steps: bytes(n * FRAME_BYTES[q]), steps, self.waiting, 125 * kbit
                )
                self.link_s -= len(data) / (125 * kbit)
        return self.control.quality


@pytest.mark.parametrize(
    ("fps", "kbit", "quality"), [(10, 700, 100), (10, 600, 95), (10, 256, 95), (10, 128, 85), (60, 256, 30)]
)
def test_it_settles_on_the_best_quality_that_fits(fps, kbit, quality):
    game = Game()
    assert (game.play(60, fps, kbit), game.waiting) == (quality, 0)


def test_it_follows_the_link_down_and_up():
    game = Game()
    assert [game.play(30, 10, kbit) for kbit in (2000, 64, 256, 2000)] == [100, 45, 95, 100]


def test_it_leaves_room_for_late_steps():
    assert Game().play(30, 10, 256, has_late_steps=True) == 90


def test_a_game_that_can_wait_keeps_a_good_quality():
    game = Game()
    game.control.game_can_wait = True
    assert game.play(30, 500, 256) == 75


@pytest.mark.parametrize("options", [{"frames": "exact"}, {"takes_lossy": False}])
def test_the_game_or_the_server_can_rule_out_any_loss(options):
    assert Game(**options).play(30, 10, 64) == 100


def test_nothing_is_lost_before_the_link_is_measured_or_where_the_codec_saves_nothing():
    control = Game().control
    assert len(control.fit(lambda quality: bytes(FRAME_BYTES[quality]), 1, 500, math.inf)) == 8300
    control.fit(lambda _: bytes(8300), 1, 500, 1000)
    assert control.quality == 100


def test_a_wrong_choice_is_named():
    with pytest.raises(InputError, match="frames is 'lossless', but must be"):
        FrameQuality("lossless")
