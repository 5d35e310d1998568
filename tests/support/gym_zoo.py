"""One game in each generation of the older gym's API. An episode pays 1 for each of its three steps."""

import gym
import numpy as np

SEED = 7


class Gym21(gym.Env):
    """Its first episode hits a time limit, and its second is lost."""

    observation_space, action_space = gym.spaces.Box(-10, 10, (4,)), gym.spaces.Discrete(3)
    episodes, given_seed = 0, None

    def seed(self, seed=None):
        self.given_seed = seed

    def reset(self):
        assert self.given_seed == SEED
        self.turn, self.episodes = 0, self.episodes + 1
        return np.zeros(4)

    def step(self, action):
        self.turn += 1
        over = self.turn == 3
        return (
            np.full(4, self.turn),
            1,
            over,
            {"TimeLimit.truncated": True} if over and self.episodes == 1 else {},
        )


class Gym23(Gym21):
    def reset(self, *, seed=None, return_info=False, options=None):
        self.given_seed = self.given_seed or seed
        observation = super().reset()
        return (observation, {"action_mask": [0, 0, 1]}) if return_info else observation

    def step(self, action):
        assert self.turn or action == 2
        return super().step(action)


class Gym25(Gym23):
    """With `new_step_api=True`."""

    def step(self, action):
        observation, reward, over, info = super().step(action)
        return observation, reward, over and not info, bool(info), {}


class Gym26(Gym25):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed, return_info=True)


def wrapped_21():
    class Wrapper(gym.Wrapper):
        def reset(self, **arguments):
            return self.env.reset(**arguments)

    return Wrapper(Gym21())


class Unlimited21(Gym21):
    """Its first episode would never end, but for the limit that it is registered with."""

    def step(self, action):
        observation, reward, over, info = super().step(action)
        return observation, reward, over and not info, {}


def made():
    return gym.make("Registered-v0")


gym.register("Registered-v0", entry_point=Unlimited21, max_episode_steps=3)
