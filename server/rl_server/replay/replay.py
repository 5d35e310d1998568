"""Joins one policy's schedule, buffer and store."""

from collections.abc import Callable, Iterator

import numpy as np

from rl_server.config.settings import Settings
from rl_server.replay.buffer import ReplayBuffer
from rl_server.replay.episodes import StoredEpisodes
from rl_server.replay.schedule import ReplaySchedule
from rl_server.replay.store import ReplayStore
from rl_server.training.interface import UpdateResult
from rl_shared.rollouts.fragment import Fragment
from rl_shared.spaces.layout import Spaces


class Replay:
    """All that a policy with `train.replay = auto` keeps of its play. Each part names its own thread."""

    def __init__(self, store: ReplayStore, settings: Settings, spaces: Spaces, memory_size: int) -> None:
        self.store, self._shapes = store, (spaces, memory_size)
        self.schedule = ReplaySchedule(settings, store.steps)
        self.buffer = ReplayBuffer(store, *self._shapes)
        self.episodes = StoredEpisodes(store, *self._shapes)

    def rounds(
        self, seed: int, clock: Callable[[], float], must_yield: Callable[[], bool]
    ) -> Iterator[list[Fragment]]:
        """Yields the batches of one replay update, for as long as the schedule allows, and at least one."""
        rng, replayed, started = np.random.default_rng(seed), 0, clock()
        while steps := self.schedule.next_round_steps(replayed, clock() - started):
            yield self.buffer.draw(steps, rng)
            replayed += steps
            if must_yield():
                return

    def end(self, update: UpdateResult | None, now: float) -> None:
        """Tells the schedule how an update went. None is one that failed."""
        if update is None:
            self.schedule.end(0, 0, 0, now)
        else:
            train_s, encode_s = update.metrics["train_s"], update.metrics["encode_s"]
            self.schedule.end(update.replayed, train_s, len(update.encoded.data), now, encode_s)

    def forget(self) -> None:
        """Starts again with an empty buffer. Call it between updates, once the store has been cleared."""
        self.buffer = ReplayBuffer(self.store, *self._shapes)
        self.episodes = StoredEpisodes(self.store, *self._shapes)
        self.schedule.forget_stored_play()
