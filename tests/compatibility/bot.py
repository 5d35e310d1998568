"""A bot that uses only the public client, so that it runs on any release: python bot.py LINK STEPS

It records one demonstration, trains for STEPS steps on a game in which it must name the number that it is
shown, and evaluates the result. Then it prints what happened, as JSON.
"""

import dataclasses
import json
import sys

import numpy as np
from gymnasium.spaces import Box, Discrete

import rl_client

SPACES = {"observation_space": Box(0, 1, (3,)), "action_space": Discrete(4)}
MASK = [1, 1, 1, 0]


def play(episode, answer):
    episode.reward(episode.act(np.eye(3)[answer], mask=MASK) == answer)
    episode.end(metrics={"answer": answer})
    return episode.total_reward


def train(client, steps):
    for answer in np.random.default_rng(0).integers(3, size=steps):
        assert client.wait_for_learner(120)
        play(client.episode(), answer)


def score(client):
    """The share of sampled actions that are right. An untrained policy gets a third."""
    return float(np.mean([play(client.episode(training=False), number % 3) for number in range(150)]))


if __name__ == "__main__":
    with rl_client.Client(sys.argv[1], **SPACES) as client:
        demonstration = client.episode()
        demonstration.record(np.eye(3)[0], 0, mask=MASK)
        demonstration.end()
        train(client, int(sys.argv[2]))
        result = {"score": score(client), "source": rl_client.__file__}
        client.close(60)
    print(json.dumps(result | dataclasses.asdict(client.status())))
