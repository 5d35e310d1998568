"""Spaces, made-up fragments, and a loop that plays."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from rl_shared.fragment import Fragment
from rl_shared.spaces import Spaces

DISCRETE = Spaces(Box(-10, 10, (4,), np.float32), Discrete(3))
CONTINUOUS = Spaces(Box(-10, 10, (2, 3), np.float32), Box(-2, 6, (2,), np.float32))


def fragment(steps=4, spaces=DISCRETE, seed=0, **fields):
    rng = np.random.default_rng(seed)
    if isinstance(spaces.action, Discrete):
        actions = rng.integers(spaces.action.n, size=steps, dtype=np.int32)
        log_probs = np.full(steps, -np.log(spaces.action.n), np.float32)
    else:
        actions = rng.standard_normal((steps, spaces.action.low.size), np.float32)
        log_probs = (-0.5 * actions**2 - 0.5 * np.log(2 * np.pi)).sum(1).astype(np.float32)
    made = {
        "episode": seed,
        "start": 0,
        "version": 0,
        "terminated": False,
        "observations": rng.uniform(0, 5, (steps + 1, *spaces.observation.shape)).astype(
            spaces.observation.dtype
        ),
        "actions": actions,
        "rewards": rng.standard_normal(steps, np.float32),
        "log_probs": log_probs,
        "masks": None,
    }
    return Fragment(**made | fields)


def play(client, steps, wait=False, episode_steps=10):
    """Episodes of random observations, with a reward of 1 for each step."""
    rng = np.random.default_rng(0)
    shape = client.observation_space.shape
    for _ in range(steps // episode_steps):
        episode = client.episode()
        for _ in range(episode_steps):
            assert not wait or client.wait_for_learner(60)
            assert episode.act(rng.uniform(-1, 1, shape)) in client.action_space
            episode.reward(1)
        episode.end(rng.uniform(-1, 1, shape))


def play_until(client, condition):
    for _ in range(5000):
        if condition():
            return
        play(client, 10, wait=True)
    raise AssertionError("the condition never held")
