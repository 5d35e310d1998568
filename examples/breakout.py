"""Breakout from pixels, small enough for a CPU. MinAtar is under the GPL, so it is not a dependency.

pip install minatar
cd examples && rl-client play breakout:make --policy breakout --server LINK
"""

import gymnasium
from minatar.gym import BaseEnv


def make():
    return gymnasium.wrappers.TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 5000)
