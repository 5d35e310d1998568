"""The games of the benchmarks, each as a factory for `rl-client play`, with the settings it is trained by."""

from collections.abc import Callable
from typing import NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple


class Board(gymnasium.Env):
    """Has the shape of a real auto-battler's observations, and a known best play.

    283 integers (4,855 wide as one-hot) and 84 floats lie in 56 parts, and 0.4% of them change at each step.
    Three of the integers are cues. Each branch of the action pays 1/3 for naming its cue, the last branch
    the cue of one step ago. Everything else is a distraction, in which a few fields change often and most
    seldom, and small values are the commonest. Chance scores 114 of 760.
    """

    STEPS = 760
    _COUNTS = np.array_split([18] * 44 + [17] * 233, 43)
    _ENDS = np.cumsum([len(part) for part in _COUNTS])
    _WIDTHS = np.concatenate([*_COUNTS, [17] * 6])
    _ZIPF = np.cumsum(1 / np.random.default_rng(0).permutation(np.arange(1, 365)))

    observation_space = Tuple([*map(MultiDiscrete, _COUNTS), *[Discrete(17)] * 6, *[Box(0, 100, (12,))] * 7])
    action_space = MultiDiscrete([8, 8, 5])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._integers, self._floats = np.zeros(283, np.int64), np.zeros(84, np.float32)
        self._steps, self._earlier_cue = 0, 0
        return self._observation(), {}

    def step(self, action):
        rng, cues = self.np_random, self._integers[-3:]
        reward = np.mean(action == np.array([cues[0], cues[1], self._earlier_cue]))
        self._earlier_cue = cues[2]
        if (which := rng.integers(6)) < 3:
            cues[which] = rng.integers(self.action_space.nvec[which])
        if (field := self._ZIPF.searchsorted(rng.uniform(0, self._ZIPF[-1]))) < 280:
            self._integers[field] = rng.geometric(0.3) % self._WIDTHS[field]
        else:
            self._floats[field - 280] = rng.integers(101)
        self._steps += 1
        return self._observation(), reward, self._steps == self.STEPS, False, {}

    def _observation(self):
        *parts, singles = np.split(self._integers.copy(), self._ENDS)
        return (*parts, *singles.tolist(), *self._floats.reshape(7, 12).copy())


class Couriers(gymnasium.Env):
    """Two couriers collect parcels on a small grid, and a collected parcel appears again somewhere else.

    The action has a branch for each courier's move. A move off the grid, or to where the other one stands, is
    masked.
    """

    SIZE, PARCELS, STEPS = 6, 2, 50
    _MOVES = np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])

    observation_space = Box(0, SIZE - 1, (2 * (2 + PARCELS),))
    action_space = MultiDiscrete([len(_MOVES)] * 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._places, self._steps = self.np_random.integers(self.SIZE, size=(2 + self.PARCELS, 2)), 0
        return self._observe()

    def step(self, action):
        couriers, parcels = np.split(self._places, [2])
        couriers += self._MOVES[action]
        collected = (parcels[:, None] == couriers).all(2).any(1)
        parcels[collected] = self.np_random.integers(self.SIZE, size=(collected.sum(), 2))
        self._steps += 1
        observation, info = self._observe()
        return observation, float(collected.sum()), False, self._steps == self.STEPS, info

    def _observe(self):
        targets = self._places[:2, None] + self._MOVES
        legal = ((targets >= 0) & (targets < self.SIZE)).all(2) & (targets != self._places[1::-1, None]).any(
            2
        )
        legal[:, 0] = True
        return self._places.ravel().astype(np.float32), {"action_mask": legal.ravel()}


def cart_pole_without_speeds():
    """It shows only the cart's position and the pole's angle, so balancing needs memory."""
    env = gymnasium.make("CartPole-v1")
    space = Box(env.observation_space.low[::2], env.observation_space.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda observation: observation[::2], space)


def minatar():
    from minatar.gym import BaseEnv

    return gymnasium.wrappers.TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 5000)


def atari(name):
    """Four stacked grey frames of 84 x 84."""
    import ale_py

    gymnasium.register_envs(ale_py)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(f"ALE/{name}-v5", frameskip=1))
    return gymnasium.wrappers.FrameStackObservation(env, 4)


def kung_fu_master():
    """Its return rises within 100 updates. Breakout's does not, which makes that one cheap to follow."""
    return atari("KungFuMaster")


def pong():
    return atari("Pong")


def doom(scenario):
    """320 x 240 colour frames and a number, such as health. Four of Doom's tics make a step of 0.11 s."""
    from vizdoom import gymnasium_wrapper

    gymnasium.register_envs(gymnasium_wrapper)
    return gymnasium.make(f"Vizdoom{scenario}-v1", frame_skip=4)


def doom_basic():
    """Step sideways until the monster is ahead, and shoot it."""
    return doom("Basic")


def doom_health():
    """Walk over health kits on a floor that hurts. Standing still scores 284, and surviving 2,100."""
    return doom("HealthGathering")


def nature_cnn(observation_space, action_space):
    from torch import nn

    layers = nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3), nn.Linear(3136, 512)
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
        nn.init.zeros_(layer.bias)
    *convolutions, dense = ((layer, nn.ReLU()) for layer in layers)
    return nn.Sequential(*(part for pair in convolutions for part in pair), nn.Flatten(), *dense)


class Game(NamedTuple):
    make: Callable[[], gymnasium.Env]
    steps: int
    settings: tuple[str, ...] = ()
    players: int = 2


BOARD_MODEL = "model.hidden=1280,1280", "model.memory=lstm", "model.memory_size=512"
_NATURE = "model.custom=benchmarks.games:nature_cnn", "train.batch_size=1024", "train.epochs=4"

GAMES = {
    "lander": Game(lambda: gymnasium.make("LunarLander-v3"), 200_000),
    "lander-continuous": Game(lambda: gymnasium.make("LunarLanderContinuous-v3"), 200_000),
    "minatar": Game(minatar, 1_000_000, ("model.hidden=80", "train.epochs=4")),
    "atari": Game(kung_fu_master, 100 * 1024, (*_NATURE, "train.gamma=0.99", "train.gae_lambda=0.9"), 8),
    "board": Game(
        Board,
        100 * 2000,
        (*BOARD_MODEL, "train.batch_size=2000", "train.epochs=2", "train.gamma=0.5", "train.lr=1e-4"),
        8,
    ),
}
