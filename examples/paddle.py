"""A pygame game that owns its 60 Hz loop. Hold an arrow key to take over and show the paddle what to do.

pip install pygame
python examples/paddle.py LINK
"""

import random
import sys

import pygame
from gymnasium.spaces import Box, Discrete

from rl_client import Client

SIZE, FPS = 480, 60
REACH = 0.2


class Game:
    """One ball falls, bouncing off the walls. Positions run from -1 to 1."""

    def __init__(self):
        self.paddle, self.x, self.y = 0.0, random.uniform(-1, 1), -1.0
        self.drift = random.uniform(-0.02, 0.02)

    def observe(self):
        return [self.paddle, self.x, self.y, self.drift]

    def tick(self, move):
        self.paddle = max(-1.0, min(1.0, self.paddle + 0.08 * (move - 1)))
        self.drift *= -1 if abs(self.x + self.drift) > 1 else 1
        self.x, self.y = self.x + self.drift, min(1.0, self.y + 1 / 16)

    def draw(self, screen):
        def pixels(position):
            return (position + 1) * SIZE / 2

        screen.fill("midnightblue")
        pygame.draw.circle(screen, "gold", (pixels(self.x), pixels(self.y)), 8)
        pygame.draw.rect(screen, "white", (pixels(self.paddle - REACH), SIZE - 8, REACH * SIZE, 8))
        pygame.display.flip()


pygame.display.init()
screen, clock, caught = pygame.display.set_mode((SIZE, SIZE)), pygame.time.Clock(), []

with Client(
    sys.argv[1], policy="paddle", observation_space=Box(-1, 1, (4,)), action_space=Discrete(3)
) as client:
    game, episode = Game(), client.episode()
    while not any(event.type == pygame.QUIT for event in pygame.event.get()):
        keys = pygame.key.get_pressed()
        if keys[pygame.K_LEFT] or keys[pygame.K_RIGHT]:
            move = 1 - keys[pygame.K_LEFT] + keys[pygame.K_RIGHT]
            episode.record(game.observe(), move)
        else:
            move = episode.act(game.observe())
        game.tick(move)
        if game.y == 1:
            miss = abs(game.paddle - game.x)
            caught = [*caught[-49:], miss < REACH]
            episode.reward(caught[-1] - miss)
            episode.end(metrics={"caught": caught[-1]})
            game, episode = Game(), client.episode()
            pygame.display.set_caption(
                f"version {client.status().version}: caught {sum(caught)} of {len(caught)}"
            )
        game.draw(screen)
        clock.tick(FPS)
