"""Keeps a tank half full, through a COM object. Windows only.

pip install comtypes
cd examples && rl-client play com_tank:Tank --policy tank --server LINK --targets 1 2

Scripting.Dictionary comes with Windows, and stands in for a simulator's table of variables. For your own
program, attach to the process or open the file that the target names, and leave the physics to it.
"""

import comtypes.client
import gymnasium
import numpy as np

STEPS = 50


class Tank(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (2,))  # The level, and the outflow.
    action_space = gymnasium.spaces.Box(0, 1, (1,))  # The inlet valve.

    def __init__(self, target):
        # This runs in the target's own process, on the thread that will make every later call.
        self.plant = comtypes.client.CreateObject("Scripting.Dictionary", dynamic=True)
        self.target = target

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.write(level=self.np_random.uniform(), outflow=self.np_random.uniform(0.2, 0.8), steps=0)
        return self.read("level", "outflow"), {}

    def step(self, action):
        level, outflow, steps = self.read("level", "outflow", "steps")
        level = np.clip(level + 0.2 * (action[0] - outflow), 0, 1)
        self.write(level=level, outflow=outflow, steps=steps + 1)
        error = abs(level - 0.5)
        info = {"metrics": {f"last error of tank {self.target}": error}}
        return self.read("level", "outflow"), 1 - 2 * error, False, steps + 1 == STEPS, info

    def close(self):
        del self.plant  # COM objects are released on their own thread too.

    def read(self, *names):
        return [self.plant.Item[name] for name in names]

    def write(self, **variables):
        self.plant.RemoveAll()
        for name, value in variables.items():
            self.plant.Add(name, float(value))
