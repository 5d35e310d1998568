"""The steps that wait for the learner, and the flow control that keeps them few and fresh.

At every moment, received = trained + queued + dropped.

While the learner trains on one batch, the inbox collects the next one and no more. Grants tell the clients
how many steps it still wants and how old they may be, so steps that it cannot use are never uploaded.
"""

import math
from collections import Counter

from rl_server.storage.backlog import Backlog
from rl_server.storage.counters import Counters
from rl_server.stream.history import History
from rl_shared.rollouts.fragment import Fragment
from rl_shared.rollouts.joining import join_consecutive

_MIN_GRANT_SHARE = 0.25
"""Grants together ask for at least this share of a batch. Ever smaller grants would each cost a message."""


class Inbox:
    """One policy's queue of fragments. The event loop owns it.

    Connections call `put`. The training loop calls `take` or `take_for_warm_start`, and after that `finish`
    or `give_back`.
    """

    def __init__(self, batch_steps: int, max_lag: int, history: History) -> None:
        """The inbox only reads `history`, for the newest version, by which it tells how stale a step is."""
        self.received = 0
        self.trained = 0
        self.dropped: Counter[str] = Counter()
        self.batches_taken = 0
        self.lags: Counter[int] = Counter()
        """How many steps of the latest batch had each lag."""
        self.training = False
        """Whether an update is under way."""
        self.closed = False
        """Whether training has finished for good."""
        self._batch_steps, self._max_lag, self._history = batch_steps, max_lag, history
        self._waiting: list[tuple[bytes, Fragment]] = []
        self._waiting_steps = 0
        self._in_training: list[tuple[bytes, Fragment]] = []
        self._given_back = 0
        """How many of the first waiting fragments form a batch whose update was interrupted."""
        self._suppliers: set[bytes] = set()
        self._previous_suppliers: set[bytes] = set()

    def restore(self, counters: Counters, backlog: Backlog) -> None:
        """Goes on from stored counts. Queued steps that the backlog lacks were lost in a crash."""
        self.received, self.trained = counters.received, counters.trained
        if (steps := sum(each.steps for _, each in backlog.fragments)) <= counters.queued:
            self._waiting, self._waiting_steps, self._given_back = (
                list(backlog.fragments),
                steps,
                backlog.batch,
            )
        self.dropped = Counter(counters.dropped) + Counter(crash=counters.queued - self._waiting_steps)

    def backlog(self) -> Backlog:
        return Backlog(tuple(self._waiting), self._given_back)

    @property
    def training_steps(self) -> int:
        return sum(each.steps for _, each in self._in_training)

    @property
    def queued(self) -> int:
        return self._waiting_steps + self.training_steps

    @property
    def room(self) -> int:
        """The steps that the next batch still lacks."""
        return 0 if self.closed else max(0, self._batch_steps - self._waiting_steps)

    @property
    def min_version(self) -> int:
        """The oldest version that will be within the allowed lag when the next batch starts."""
        newest = self._history.version
        return newest + 1 if self.closed else max(0, newest + self.training - self._max_lag)

    def share(self) -> int:
        """Returns the number of steps to ask of one client now.

        The room is divided among the clients that supplied this batch or the last. Steps already asked of
        others are not subtracted, so a paused game delays nobody, but a batch can overshoot its size.
        """
        if not self.room:
            return 0
        clients = len(self._suppliers | self._previous_suppliers) or 1
        return math.ceil(max(self.room, _MIN_GRANT_SHARE * self._batch_steps) / clients)

    def add_supplier(self, client: bytes) -> None:
        self._suppliers.add(client)

    def remove_supplier(self, client: bytes) -> None:
        self._suppliers.discard(client)
        self._previous_suppliers.discard(client)

    def put(self, client: bytes, fragment: Fragment) -> str | None:
        """Queues the fragment, or drops it and returns the reason."""
        if self.closed:
            reason = "finished"
        elif fragment.version < self.min_version:
            reason = "stale"
        elif self._waiting_steps + fragment.steps > 2 * self._batch_steps:
            reason = "inbox_full"
        else:
            self.received += fragment.steps
            self._waiting_steps += fragment.steps
            self._waiting.append((client, fragment))
            self.add_supplier(client)
            return None
        self.reject(fragment.steps, reason)
        return reason

    def reject(self, steps: int, reason: str) -> None:
        """Counts steps as received and dropped."""
        self.received += steps
        self.dropped += Counter({reason: steps})

    def take(self) -> list[Fragment] | None:
        """Starts an update and returns its batch, if a batch is full and no update is under way."""
        if self.training or self.closed or (self.room and not self._given_back):
            return None
        count, self._given_back = self._given_back or len(self._waiting), 0
        self._in_training, self._waiting = self._waiting[:count], self._waiting[count:]
        self._waiting_steps -= self.training_steps
        self.training = True
        self._previous_suppliers, self._suppliers = self._suppliers, set()
        self.batches_taken += 1
        self.lags = Counter()
        for _, fragment in self._in_training:
            self.lags[self._history.version - fragment.version] += fragment.steps
        return join_consecutive(self._in_training)

    def take_for_warm_start(self) -> list[Fragment]:
        """Starts an update on demonstrations alone, so the batch is empty. Drops what it will make stale."""
        self.training, self._given_back = True, 0
        stale = sum(each.steps for _, each in self._waiting if each.version < self.min_version)
        self._waiting = [entry for entry in self._waiting if entry[1].version >= self.min_version]
        self._waiting_steps -= stale
        self.dropped += Counter(stale=stale)
        return []

    def finish(self, *, succeeded: bool) -> None:
        """Ends the update, and counts its steps as trained or dropped."""
        if succeeded:
            self.trained += self.training_steps
        else:
            self.dropped += Counter(update_failed=self.training_steps)
        self.training, self._in_training = False, []

    def give_back(self) -> None:
        """Ends an interrupted update. Exactly the same fragments will make the next batch."""
        self._waiting, self._given_back = self._in_training + self._waiting, len(self._in_training)
        self._waiting_steps += self.training_steps
        self.training, self._in_training = False, []

    def close(self) -> None:
        """Drops the waiting steps, and all that come later."""
        self.dropped += Counter(finished=self._waiting_steps)
        self.closed, self._waiting, self._waiting_steps, self._given_back = True, [], 0, 0
