"""Games for self-play and for lessons. Each fails if it is played wrongly."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Bids:
    """A parallel game of one step. Each side's reward is the amount by which its bids are the higher."""

    def __init__(self, agents="left,right", upside_down=False):
        self.possible_agents, self._upside_down = agents.split(","), upside_down

    def observation_space(self, agent):
        return Box(-10, 10, (4,))

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents, self._size = list(self.possible_agents), (options or {}).get("size", 0)
        return {agent: np.zeros(4, np.float32) for agent in self.agents}, {}

    def step(self, actions):
        half = len(self.agents) // 2
        signs = dict(zip(self.agents, [1] * half + [-1] * half, strict=True))
        lead = sum(signs[agent] * int(bid) for agent, bid in actions.items())
        rewards, self.agents = {agent: sign * lead for agent, sign in signs.items()}, []
        infos = {agent: {"metrics": {"size": self._size}} for agent in signs}
        if self._upside_down:
            for agent, reward in rewards.items():
                infos[agent]["result"] = "draw" if not reward else "win" if reward < 0 else "loss"
        return {}, rewards, dict.fromkeys(signs, True), {}, infos

    def close(self):
        pass


class Corridor(gymnasium.Env):
    """An episode has as many steps as its option `size` says, and a reward of 1 for each."""

    observation_space, action_space = Box(-10, 10, (4,)), Discrete(3)
    metadata: ClassVar = {}

    def reset(self, *, seed=None, options=None):
        self._left = (options or {}).get("size", 9)
        return np.zeros(4, np.float32), {}

    def step(self, action):
        assert self._left > 0
        self._left -= 1
        return np.zeros(4, np.float32), 1, self._left == 0, False, {}


class WithoutOptions(Corridor):
    def reset(self, seed=None):
        return super().reset()


def corridors(mode):
    return gymnasium.vector.SyncVectorEnv([Corridor] * 3, autoreset_mode=mode)
