import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from rl_server.training import turns
from rl_server.training.trainer import Trainer
from tests.support import games
from tests.support.learners import CPU, settings
from tests.support.waiting import eventually


def test_updates_that_take_turns_give_what_each_gives_alone(monkeypatch):
    monkeypatch.setattr(turns, "_SLICE_S", 0)
    batch = [games.fragment(64, seed=seed) for seed in range(4)]
    alone, first, second = (
        Trainer(settings("train.minibatch_size=32"), CPU, None, games.DISCRETE) for _ in range(3)
    )
    expected, passes = alone.train(batch).encoded.data, []
    second.turns = shared = first.turns

    def train(trainer):
        trainer.learner.module.actor.network.register_forward_hook(
            lambda *_: passes.append(threading.get_ident())
        )
        with shared.taken():
            return trainer.train(batch).encoded.data

    with ThreadPoolExecutor(2) as threads:
        with shared.taken():
            results = threads.map(train, (first, second))
            eventually(lambda: len(shared._queue) == 3)
        assert list(results) == [expected, expected]
    assert np.count_nonzero(np.diff(passes)) > 20
