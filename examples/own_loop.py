"""A game that owns its loop: a paddle learns to stay under a wandering ball, at 60 ticks a second.

Start a server with `make serve`, then:  python examples/own_loop.py LINK
"""

import random
import sys
import time

from gymnasium.spaces import Box, Discrete

from rl_client import Client

TICKS_PER_GAME = 120


def within_field(position: float) -> float:
    return max(-1.0, min(1.0, position))


with Client(
    sys.argv[1], policy="paddle", observation_space=Box(-1, 1, (2,)), action_space=Discrete(3)
) as client:
    while True:
        episode, paddle, ball = client.episode(), 0.0, random.uniform(-1, 1)
        for _ in range(TICKS_PER_GAME):
            move = episode.act([paddle, ball]) - 1
            paddle = within_field(paddle + 0.08 * move)
            ball = within_field(ball + random.gauss(0, 0.03))
            episode.reward(abs(paddle - ball) < 0.2)
            time.sleep(1 / 60)
        episode.end([paddle, ball], truncated=True)
        score = episode.total_reward / TICKS_PER_GAME
        print(f"version {client.status().version}: under the ball {score:.0%} of the time", flush=True)
