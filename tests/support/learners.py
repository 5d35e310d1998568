import functools

import torch

from rl_server import config
from rl_server.learning import batches
from rl_server.learning.devices import limit_threads
from rl_server.learning.learner import Learner
from rl_server.trainer import Trainer
from tests.support.games import DISCRETE

CPU = torch.device("cpu")
limit_threads(1)


def settings(*assignments):
    return config.load(assignments=["model.hidden=16,16", "train.epochs=2", "seed=0", *assignments])


def learner(*assignments, spaces=DISCRETE, device=CPU):
    return Learner(spaces, settings(*assignments), device, seed=0)


def update(learner, fragments, steps_trained=1):
    return learner.update(batches.lay_out(fragments, learner.device), steps_trained)


@functools.cache
def small_start():
    """A real exported model, for tests that only need one to exist."""
    return Trainer(DISCRETE, settings("model.hidden=4"), CPU).start
