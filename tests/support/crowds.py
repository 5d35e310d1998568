"""Games of many agents. Each observation and reward says whose it is and when, so that a mix-up shows."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv

SEEN, MOVES = Box(0, 99, (2,)), Discrete(3)


def only(choice):
    return np.arange(3) == choice % 3


class Corridor(gymnasium.Env):
    """It shows its length and the turn, and pays the turn. One of odd length ends by a time limit."""

    observation_space, action_space = SEEN, MOVES

    def __init__(self, length=3, masks="info", render_mode=None, reuses_buffer=True):
        self.length, self.masks, self.render_mode = length, masks, render_mode
        self.reuses_buffer = reuses_buffer
        self.seen = np.float32([length, 0])
        if masks == "method":
            self.action_masks = lambda: only(self.seen[1])

    def reset(self, *, seed=None, options=None):
        self.seen[1] = 0
        return self.seen, self._info()

    def step(self, action):
        assert action == self.seen[1] % 3
        assert self.seen[1] < self.length
        self.seen[1] += 1
        over, is_odd = bool(self.seen[1] == self.length), self.length % 2 == 1
        info = {"metrics": {f"length {self.length}": 1}} if over else self._info()
        seen = self.seen if self.reuses_buffer else self.seen.copy()
        return seen, float(self.seen[1]), over and not is_odd, over and is_odd, info

    def render(self):
        if self.render_mode == "rgb_array":
            return np.full((33, 47, 3), 50 * self.seen[1], np.uint8)
        return f"turn {self.seen[1]:.0f}"

    def _info(self):
        return {"action_mask": only(self.seen[1])} if self.masks == "info" else {}


def corridors(mode, masks="info", render_mode=None):
    makers = [lambda n=n: Corridor(n, masks, render_mode, reuses_buffer=False) for n in (3, 4, 5)]
    env = gymnasium.vector.SyncVectorEnv(makers, copy=False, autoreset_mode=mode)
    env.metadata = dict(env.metadata)  # Gymnasium has put the mode in the metadata of all its environments.
    del gymnasium.Env.metadata["autoreset_mode"]
    return env


class Hunt(ParallelEnv):
    """Four turns. The hare is caught in turn 2, a second wolf comes then, and the first sits out turn 1."""

    metadata, possible_agents = {"name": "hunt"}, ["wolf_0", "wolf_1", "hare_0"]

    def observation_space(self, agent):
        return Box(0, 99, (3,)) if agent == "hare_0" else SEEN

    def action_space(self, agent):
        return MOVES

    def reset(self, seed=None, options=None):
        self.turn, self.agents = 0, ["wolf_0", "hare_0"]
        return self._observations(self.agents), self._infos()

    def step(self, actions):
        assert actions == dict.fromkeys(self._observations(self.agents), self.turn % 3)
        self.turn += 1
        agents = self.agents + ["wolf_1"] * (self.turn == 2)
        terminated = {agent: agent == "hare_0" and self.turn == 2 for agent in agents}
        self.agents = [agent for agent in agents if not terminated[agent] and self.turn < 4]
        rewards, truncated = dict.fromkeys(agents, self.turn), dict.fromkeys(agents, self.turn == 4)
        return self._observations(agents), rewards, terminated, truncated, self._infos()

    def _observations(self, agents):
        seeing = [agent for agent in agents if (agent, self.turn) != ("wolf_0", 1)]
        shapes = {agent: self.observation_space(agent).shape for agent in seeing}
        return {x: np.resize([self.possible_agents.index(x), self.turn], shapes[x]) for x in seeing}

    def _infos(self):
        return {agent: {"action_mask": only(self.turn)} for agent in self.agents}


class Arrivals(Hunt):
    """It does not say which agents will come."""

    def __init__(self):
        self._names = Hunt.possible_agents
        self.possible_agents = []

    def reset(self, seed=None, options=None):
        self.possible_agents = self._names
        return super().reset()


class Duel(AECEnv):
    """Two moves each. Every move costs the other player its number, so all rewards come late."""

    metadata, possible_agents = {"name": "duel"}, ["first", "second"]

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return MOVES

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.turn = list(self.possible_agents), "first", 0
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {"action_mask": only(0)} for agent in self.agents}

    def observe(self, agent):
        return np.float32([agent == "second", self.turn])

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            self._was_dead_step(action)
            return
        assert action == self.turn % 3
        self.turn += 1
        self.agent_selection = other = self.possible_agents[self.turn % 2]
        self.rewards, self._cumulative_rewards[mover] = {mover: 0, other: -self.turn}, 0
        self.terminations = dict.fromkeys(self.agents, self.turn == 4)
        self.infos = {agent: {"action_mask": only(self.turn)} for agent in self.agents}
        self._accumulate_rewards()
