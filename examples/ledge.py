"""A walk along a winding ledge, which pays only at its far end. It is learned with lessons, and not without.

rl-server serve --config examples/ledge.toml
rl-client play examples.ledge:Ledge --server LINK --num-envs 16
"""

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete, MultiBinary

MOVES = np.array([(1, 0), (0, -1), (0, 1), (-1, 0)])
"""Forward, left, right and back."""
FULL_LENGTH, SIGHT = 40, 2


class Ledge(gymnasium.Env):
    """The walker sees the 5 x 5 cells around it. Each crumbles behind it, so a wrong step is a fall."""

    observation_space, action_space = MultiBinary((2 * SIGHT + 1) ** 2), Discrete(len(MOVES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps_left = (options or {}).get("length", FULL_LENGTH)
        side = 2 * (self.steps_left + 2 * SIGHT) + 1
        self.ground, self.place = np.zeros((side, side), np.int8), np.full(2, side // 2)
        cell, moves = self.place, []
        while len(moves) < self.steps_left + SIGHT:
            # Two steps forward follow each turn, so that the ledge never runs beside itself.
            moves += [self.np_random.choice([1, 2])] * self.np_random.integers(3) + [0, 0]
        for move in moves[: self.steps_left + SIGHT]:
            cell = cell + MOVES[move]
            self.ground[tuple(cell)] = 1
        return self.look(), {}

    def step(self, action):
        self.place = self.place + MOVES[action]
        has_fallen = not self.ground[tuple(self.place)]
        self.ground[tuple(self.place)], self.steps_left = 0, self.steps_left - 1
        has_won = not (has_fallen or self.steps_left)
        return self.look(), float(has_won), has_fallen or has_won, False, {}

    def look(self):
        row, column = self.place
        return self.ground[row - SIGHT : row + SIGHT + 1, column - SIGHT : column + SIGHT + 1].flatten()
