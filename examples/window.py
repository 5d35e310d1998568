"""Plays a game that it knows only by its window: it captures the screen, presses keys and reads the score.

pip install pygame "mss>=10.2" pynput
python examples/window.py LINK

The game is Aliens, which comes with pygame and closes whenever the player is hit. The keys go to whichever
window has the focus, so leave the PC alone while it plays. Ctrl+C in this terminal stops it.
"""

import os
import subprocess
import sys
import time
from contextlib import closing, suppress

import mss
import numpy as np
from gymnasium.spaces import Box, MultiDiscrete
from pynput.keyboard import Controller, Key

from rl_client import Client

WINDOW = {"left": 100, "top": 100, "width": 640, "height": 480}
SCORE = np.s_[450:464, 10:90]  # The rows and columns of the words "Score: 12".
KEYS = [[None, Key.left, Key.right], [None, Key.space]]  # An action chooses one from each list.


class Game:
    """One life, from the start of the game's process to its end."""

    def __init__(self, screen):
        self.screen, self.keyboard, self.held = screen, Controller(), set()
        place = {"SDL_VIDEO_WINDOW_POS": "{left},{top}".format(**WINDOW)}
        command = sys.executable, "-m", "pygame.examples.aliens"
        self.process = subprocess.Popen(command, env=os.environ | place, stdout=subprocess.DEVNULL)

    def capture(self):
        """Returns the window's pixels, or None if the game is not on the screen."""
        frame = np.asarray(self.screen.grab(WINDOW))[:, :, 2::-1]  # From BGRA to RGB.
        return frame if 0.1 < score_pixels(frame).mean() < 0.3 and self.process.poll() is None else None

    def first_frame(self):
        while (frame := self.capture()) is None:
            if self.process.poll() is not None:
                sys.exit("The game ended before its score was seen. Is its window where WINDOW says?")
            time.sleep(0.05)
        return frame

    def hold(self, action):
        wanted = {keys[choice] for keys, choice in zip(KEYS, action, strict=True)} - {None}
        for key in self.held ^ wanted:
            self.keyboard.touch(key, is_press=key in wanted)
        self.held = wanted

    def close(self):
        self.hold([0, 0])
        self.process.kill()
        self.process.wait()


def score_pixels(frame):
    """The score is in pure white, and rises by one at a time. So a change in these pixels is a point."""
    return (frame[SCORE] == 255).all(axis=2)


def play(client, game):
    before = frame = game.first_frame()
    episode, pace = client.episode(), client.pace()
    while frame is not None:
        if (score_pixels(frame) != score_pixels(before)).any():
            episode.reward(1)
        game.hold(episode.act(frame))
        pace.wait()
        before, frame = frame, game.capture()
    episode.end()
    print(f"version {client.status().version}: scored {episode.total_reward:.0f}", flush=True)


spaces = {
    "observation_space": Box(0, 255, (WINDOW["height"], WINDOW["width"], 3), np.uint8),
    "action_space": MultiDiscrete([len(keys) for keys in KEYS]),
}
with (
    suppress(KeyboardInterrupt),
    Client(sys.argv[1], policy="aliens", frame_stack=2, previous_actions=1, fps=10, **spaces) as client,
    mss.MSS() as screen,
):
    while True:
        with closing(Game(screen)) as game:
            play(client, game)
