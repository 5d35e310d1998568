"""Games as people write them, for `rl-client play`. Each fails if it is played wrongly."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete


class Doors(gymnasium.Env):
    """Five turns, at each of which only some doors are legal. Subclasses say which in different ways."""

    observation_space, action_space = Box(-10, 10, (4,)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.turn = 0
        return self.seen(), self.info()

    def step(self, action):
        assert self.allows(action), f"{action} is illegal"
        self.turn += 1
        return self.seen(), 1, self.turn == 5, False, self.info()

    def legal(self):
        """All zeros once the game is over, as in most board games."""
        return np.int8(np.arange(3) == self.turn % 3) * (self.turn < 5)

    def allows(self, action):
        return self.legal()[action]

    def seen(self):
        return np.full(4, self.turn, np.float32)

    def info(self):
        return {}


class MaskInInfo(Doors):
    def info(self):
        return {"action_mask": self.legal()}


class MaskByMethod(Doors):
    def action_masks(self):
        return self.legal().astype(bool).tolist()


class MaskInTwoHalves(Doors):
    """Each source alone allows an illegal door."""

    def info(self):
        return {"action_mask": self.legal() | np.roll(self.legal(), 1)}

    def action_masks(self):
        return self.legal() | np.roll(self.legal(), 2)


def mask_behind_wrappers(_target=None):
    wrappers = gymnasium.wrappers
    return wrappers.RecordEpisodeStatistics(wrappers.TimeLimit(MaskByMethod(), 99))


class WrappedByHand:
    def __init__(self):
        self.env = MaskByMethod()
        self.observation_space, self.action_space = self.env.observation_space, self.env.action_space
        self.step = self.env.step

    def reset(self, seed=None):
        return list(self.env.reset(seed=seed))


class FewerDoors(gymnasium.ActionWrapper):
    def __init__(self):
        super().__init__(MaskByMethod())
        self.action_space = Discrete(2)

    def action(self, action):
        return self.env.legal().argmax()


def flattened():
    game = MaskInObservation()
    game.allows = lambda action: True
    return gymnasium.wrappers.FlattenObservation(game)


class MaskInObservation(Doors):
    observation_space = Dict(action_mask=MultiBinary(3), turn=Discrete(6))

    def seen(self):
        return {"action_mask": self.legal(), "turn": self.turn}


class MaskedButtons(Doors):
    """The mask is in the form of sb3-contrib: flat, with two entries for each button."""

    action_space = Dict(keys=MultiBinary(2), target=MultiDiscrete([3, 3]))

    def action_masks(self):
        return [1, 0, 0, 1, *self.legal(), 0, 0, 0]

    def allows(self, action):
        return [*action["keys"], *action["target"]] == [0, 1, self.turn % 3, 0]


class EndsOnRubbish(Doors):
    observation_space = Box(0, 9, (32, 32))

    def __init__(self, _target=None):
        self.endings = iter([None, "game over", np.full((32, 32), np.nan), [1, 2]] * 9)

    def allows(self, action):
        return True

    def seen(self):
        return next(self.endings) if self.turn == 5 else np.zeros((32, 32), np.float32)


def cut_off_on_rubbish(_target=None):
    class CutOff(EndsOnRubbish):
        def step(self, action):
            observation, reward, over, _, info = super().step(action)
            return observation, reward, False, over, info

    return CutOff()


class Misreads(Doors):
    """Its second observation has two wrong values, and its second reward one."""

    observation_space = Dict(gold=Box(0, 99, (1,)), round=Discrete(5))

    def __init__(self, _target=None):
        pass

    def step(self, action):
        self.turn += 1
        seen = {"gold": np.nan, "round": -18} if self.turn == 1 else self.seen()
        return seen, None if self.turn == 2 else 1, self.turn == 5, False, {}

    def seen(self):
        return {"gold": 5, "round": self.turn}


class DeclaresOtherSpaces(Doors):
    observation_space = Box(-10, 10, (5,))


class ByAgent(Doors):
    """Several agents in the manner of RLlib, without its base class. The spaces are one agent's."""

    def seen(self):
        return {"left": super().seen(), "right": super().seen()}


class Foragers(Doors):
    """Two agents, whose spaces look like one's."""

    n_agents, action_space = 2, MultiDiscrete([3, 3])

    def step(self, action):
        return self.seen(), [0, 1], False, False, {}


class Batched(Foragers):
    num_envs = 2


class Team(MaskInInfo):
    """It has several agents, but is played as one."""

    n_agents = 2


def vector():
    return gymnasium.make_vec("CartPole-v1", num_envs=4, vectorization_mode="sync")


def pettingzoo():
    from pettingzoo.classic.tictactoe import tictactoe

    return tictactoe.env()
