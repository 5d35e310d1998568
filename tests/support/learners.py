import functools

import numpy as np
import torch

from rl_client.acting.context import EpisodeContext
from rl_client.acting.inputs import Inputs
from rl_client.buffer.outbox import Outbox
from rl_client.buffer.steps import to_columns
from rl_client.episode import Episode
from rl_client.sync.weight_receiver import WeightReceiver
from rl_server import config
from rl_server.stream.history import History
from rl_server.training.algo import update as algorithm
from rl_server.training.algo.learner import Learner
from rl_server.training.algo.rollout_batch import RolloutBatch
from rl_server.training.devices import limit_threads
from rl_server.training.trainer import Trainer
from rl_shared.protocol import wire
from rl_shared.protocol.messages import Delta
from rl_shared.rollouts import fragment
from rl_shared.rollouts.joining import join_consecutive
from tests.support.games import DISCRETE

CPU = torch.device("cpu")
limit_threads(1)


def settings(*assignments):
    return config.load(assignments=["model.hidden=16,16", "train.epochs=2", "seed=0", *assignments])


def flat(spaces, observation):
    record = np.frombuffer(Inputs(spaces).observation(observation), spaces.observations.dtype)
    return torch.from_numpy(spaces.observations.flatten(record))


def learner(*assignments, spaces=DISCRETE, device=CPU):
    return Learner(spaces, settings(*assignments), None, device, seed=0)


def update(learner, fragments, steps_before=0, spaces=DISCRETE):
    return algorithm.update(learner, RolloutBatch(fragments, spaces, learner.device), steps_before).metrics


@functools.cache
def small_policy(hidden=4):
    """A real exported model, for tests that only need one to exist."""
    return Trainer(settings(f"model.hidden={hidden}"), CPU, None, DISCRETE).policy


class Loop:
    """The real trainer and the real client, joined by their bytes but with no network, so a run repeats."""

    def __init__(self, spaces, *assignments, device="cpu", factory=None, distributed=None):
        self.trainer = Trainer(
            settings(*assignments), torch.device(device), factory, spaces, distributed=distributed
        )
        self.receiver = WeightReceiver(b"run", self.trainer.policy.model)
        self.receiver.apply(self.trainer.policy.keyframe)
        self.policy = self.receiver.policy()
        self.spaces = self.trainer.policy.spaces
        self.rng, self.outbox, self.sizes = np.random.default_rng(0), Outbox(), []
        start = self.trainer.policy
        self.history = History(start.replica, start.model.seed, start.keyframe)
        self.outbox.set_filter(b"run", 0)
        self._context, self._episodes = EpisodeContext(spaces, self.rng), 0

    def episode(self, training=True, explore=True):
        self._episodes += 1
        return Episode(
            self._episodes,
            self._context,
            lambda: self.policy,
            self.outbox,
            training=training,
            explore=explore,
        )

    def take(self, demonstrations=False):
        return join_consecutive(self.upload(demonstrations))

    def upload(self, demonstrations=False):
        steps = self.outbox.take(10**6, demonstrations=demonstrations)
        sent = to_columns(steps, self.spaces).split() if steps else []
        memory = 0 if demonstrations else self.policy.memory_size
        uploads = (fragment.encode([each], self.spaces) for each in sent)
        received = [each for data in uploads for each in fragment.decode(data, self.spaces, memory)]
        assert [fragment.invalid_reason(each, self.spaces) for each in received] == [None] * len(sent)
        return [(b"", each) for each in received]

    def train(self, fragments=None, imitation=None):
        made = self.trainer.train(self.take() if fragments is None else fragments, imitation)
        return self.apply(made)

    def replay(self, new, rounds, imitation=None):
        return self.apply(self.trainer.replay(new, rounds, imitation))

    def apply(self, made):
        self.last = Delta(self.receiver.version + 1, made.encoded.replica.checksum, made.encoded.data)
        self.receiver.apply(self.last)
        self.history.append(made.encoded)
        self.policy = self.receiver.policy()
        self.sizes.append(len(self.last.data))
        return made.metrics

    def join_bytes(self):
        """Of the messages that would bring a new client up to date, with the keyframe in one piece."""
        messages = [self.history.after(None)]
        while messages[-1].version < self.history.version:
            messages.append(self.history.after(messages[-1].version))
        return sum(len(wire.encode(each)) for each in messages) + len(self.trainer.policy.model.graph)

    def learn(self, game, updates, steps=256):
        """`game(episode, rng)` plays one episode."""
        for _ in range(updates):
            while len(self.outbox) < steps:
                game(self.episode(), self.rng)
            self.train()

    def score(self, game, episodes=100, explore=False):
        played = [self.episode(training=False, explore=explore) for _ in range(episodes)]
        for episode in played:
            game(episode, self.rng)
        return np.mean([episode.total_reward for episode in played])
