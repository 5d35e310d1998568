"""Spaces, made-up fragments, and a loop that plays."""

import copy

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rl_client.acting.distributions import Distribution
from rl_shared.rollouts.fragment import Fragment
from rl_shared.spaces.layout import Spaces

DISCRETE = Spaces(Box(-10, 10, (4,), np.float32), Discrete(3))
CONTINUOUS = Spaces(Box(-10, 10, (2, 3), np.float32), Box(-2, 6, (2,), np.float32))
EVERYTHING = Dict(
    [
        ("z", Discrete(5, start=-2)),
        ("nested", Tuple([MultiDiscrete([[2, 3], [300, 1]], np.int16, start=[[1, 1], [-7, 4]]), Dict()])),
        (7, Dict(flags=MultiBinary((2, 2)), level=Box(-3, 3, (), np.float64))),
        ("a", Box(0, 9, (2,), np.int8)),
        ("empty", Box(0, 1, (0,))),
        ("switch", Box(0, 1, (1,), np.bool_)),
    ]
)
"""Every kind of space, with the corners that Gymnasium allows."""
NESTED = Spaces(Tuple([EVERYTHING, Box(0, 255, (11, 13, 3), np.uint8)]), EVERYTHING)
PRIVILEGED = Spaces(
    Dict(secret=Box(0, 5, (2,)), units=MultiDiscrete([5000] * 3, start=[1] * 3)), MultiDiscrete([2, 3])
)
"""Wide ids, and a field for `model.critic_only=secret`."""


def records(values, spaces=DISCRETE):
    """Observations of a space that is one Box."""
    return np.frombuffer(np.asarray(values, spaces.observation.dtype).tobytes(), spaces.observations.dtype)


def fragment(steps=4, spaces=DISCRETE, seed=0, memory_size=0, **fields):
    rng, distribution = np.random.default_rng(seed), Distribution(spaces)
    samples, log_probs = zip(
        *(distribution.choose(distribution.default_outputs, None, rng) for _ in range(steps)), strict=True
    )
    observations = np.zeros(steps + 1, spaces.observations.dtype)
    for leaf, name in zip(spaces.observations.leaves, spaces.observations.fields, strict=True):
        observations[name] = rng.uniform(0, 5 if leaf.is_box else leaf.counts, (steps + 1, leaf.size))
    made = {
        "episode": seed,
        "start": 0,
        "version": 0,
        "terminated": False,
        "observations": observations,
        "actions": np.array(samples),
        "rewards": rng.standard_normal(steps, np.float32),
        "log_probs": np.float32(log_probs),
        "masks": None,
        "memory": rng.random(memory_size, np.float32),
    }
    return Fragment(**made | fields)


def play(client, steps, wait=False, episode_steps=10, seed=0):
    """Episodes of random observations, with a reward of 1 for each step."""
    space = copy.deepcopy(client.observation_space)
    space.seed(seed)
    for _ in range(steps // episode_steps):
        episode = client.episode()
        for _ in range(episode_steps):
            assert not wait or client.wait_for_learner(60)
            assert episode.act(space.sample()) in client.action_space
            episode.reward(1)
        episode.end(space.sample())


def play_until(client, condition, steps=10):
    """The same `steps` observations, again and again."""
    for _ in range(50_000 // steps):
        if condition():
            return
        play(client, steps, wait=True)
    raise AssertionError("the condition never held")


def trains_further(client):
    version = client.status().version
    play_until(client, lambda: client.status().version >= version + 2)
