"""Frames that behave like a 3D game's: smooth, moving, and too noisy for a lossless codec."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from rl_shared.spaces.layout import Spaces

SCREEN = Spaces(Box(0, 255, (120, 160, 3), np.uint8), Discrete(2))


def screen(step, height=120, width=160):
    """Red on the left, blue on the right, and green waves that move with each step."""
    y, x = np.mgrid[:height, :width]
    waves = 128 + 60 * np.sin(y / 9 + step / 3) + 40 * np.cos(x / 7 - step / 5)
    colours = np.stack([230 - 200 * x / width, waves, 30 + 200 * x / width], axis=-1)
    noise = np.random.default_rng(step).normal(0, 6, (height, width, 1))
    return (colours + noise).clip(0, 255).astype(np.uint8)


def play_screens(client, steps, reward=1.0, first=0, truncated=False, between=lambda: None):
    episode = client.episode()
    for step in range(first, first + steps):
        episode.act(screen(step))
        episode.reward(reward)
        between()
    episode.end(screen(first + steps), truncated=truncated)
