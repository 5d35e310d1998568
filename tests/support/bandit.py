"""A learner alone on one-step episodes, played a batch at a time. It is far quicker than a client's loop."""

import dataclasses

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from rl_server.training.model.actor_critic import Steps
from rl_shared.spaces.layout import Spaces
from tests.support.games import fragment, records
from tests.support.learners import learner, update

SPACES = Spaces(Box(-1, 1, (4,)), Discrete(2))
QUICK = "train.lr=0.003", "train.value_lr=0.003", "train.epochs=4", "train.minibatch_size=128"
_ONE_STEP = fragment(1, SPACES, terminated=True)


def sign_of(feature):
    """The rule that pays 1 for naming the sign of a feature."""
    return lambda seen, actions: 1.0 * (actions == (seen[:, feature] > 0))


class Bandit:
    def __init__(self, *assignments):
        self.learner = learner(*QUICK, *assignments, spaces=SPACES)
        self.rng, self.steps = np.random.default_rng(0), 0

    def observations(self, count=256):
        return self.rng.uniform(-1, 1, (count, 4)).astype(np.float32)

    @torch.no_grad()
    def policy(self, seen):
        """[n, 2] probabilities."""
        return self.learner.module.actor(Steps(torch.from_numpy(seen))).outputs.double().softmax(1).numpy()

    def train(self, rule, seen=None, bonus=0):
        """One update. `rule(seen, actions)` gives the rewards, and `bonus` is added to the first."""
        seen = self.observations() if seen is None else seen
        policy = self.policy(seen)
        actions = (self.rng.random(len(seen)) < policy[:, 1]).astype(int)
        rewards = rule(seen, actions)
        rewards[0] += bonus
        fragments = [
            dataclasses.replace(
                _ONE_STEP,
                observations=records(seen[[i, i]], SPACES),
                actions=np.float32([[action]]),
                rewards=np.float32([rewards[i]]),
                log_probs=np.float32([np.log(policy[i, action])]),
            )
            for i, action in enumerate(actions)
        ]
        self.steps += len(seen)
        return update(self.learner, fragments, self.steps, SPACES)

    def learn(self, rule, updates):
        return [self.train(rule) for _ in range(updates)]

    def accuracy(self, rule):
        seen = self.observations(1000)
        return rule(seen, self.policy(seen).argmax(1)).mean()
