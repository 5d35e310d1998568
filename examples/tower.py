"""A tower that shoots at raiders and must spare traders. It sees a padded list of whoever is on the road.

cd examples
rl-server serve --set model.custom=tower_model:make --set model.critic_only=coming
rl-client play tower:Tower --server LINK
"""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

SLOTS, TURNS, FORESIGHT = 12, 40, 4
DISTANCE, SPEED, IS_RAIDER = range(3)
SHOOT, SHIELD = range(2)


class Tower(gymnasium.Env):
    """Shooting a raider gives 1, and a trader costs 1. A raider who reaches an unshielded wall costs 2."""

    observation_space = Dict(
        units=Box(0, 1, (SLOTS, 3)),
        present=MultiBinary(SLOTS),
        # How many set out in each of the next turns. The game knows this, but a player would not.
        coming=Box(0, 3, (FORESIGHT,), np.int8),
    )
    action_space = Dict(stance=Discrete(2), target=Discrete(SLOTS))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.units, self.present = np.zeros((SLOTS, 3), np.float32), np.zeros(SLOTS, bool)
        self.coming = [*self.np_random.integers(0, 4, TURNS), *[0] * FORESIGHT]
        return self._observation(), {}

    def step(self, action):
        reward = 0.0
        if action["stance"] == SHOOT and self.present[action["target"]]:
            self.present[action["target"]] = False
            reward += 1 if self.units[action["target"], IS_RAIDER] else -1
        self.units[:, DISTANCE] -= self.units[:, SPEED]
        arrived = self.present & (self.units[:, DISTANCE] <= 0)
        if action["stance"] != SHIELD:
            reward -= 2 * float(self.units[arrived, IS_RAIDER].sum())
        self.present &= ~arrived
        for slot in self.np_random.permutation(np.flatnonzero(~self.present))[: self.coming.pop(0)]:
            self.units[slot] = 1, self.np_random.uniform(0.15, 0.5), self.np_random.random() < 0.55
            self.present[slot] = True
        return self._observation(), reward, len(self.coming) == FORESIGHT, False, {}

    def action_masks(self):
        """On an empty road no target is legal, and that part of the action is idle."""
        return {"target": self.present}

    def _observation(self):
        units = np.where(self.present[:, None], self.units, 0)
        return {"units": units, "present": self.present, "coming": self.coming[:FORESIGHT]}
