"""The steps that wait for the learner, and the flow control that keeps them few and fresh.

At every moment, received = trained + queued + dropped.

While the learner trains on one batch, the inbox collects the next one and no more. Grants tell the clients
how many steps it still wants and how old they may be.

Steps that are older, or too many, are late. With `train.replay` off they are dropped, and clients do not even
upload them. Otherwise they wait in a second queue, and some join each update.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence

from rl_server.storage.backlog import Backlog
from rl_server.storage.counters import Counters
from rl_server.stream.history import History
from rl_shared.rollouts.fragment import Fragment
from rl_shared.rollouts.joining import join_consecutive

_MIN_GRANT_SHARE = 0.25
"""Grants together ask for at least this share of a batch. Ever smaller grants would each cost a message."""
_STEPS_PER_AGENT = 16
"""A batch grows to this many steps for each agent. With fewer, advantages would rest on the critic alone."""
_LATE_BATCHES = 3
"""An update takes up to this many batches' worth of late steps."""
_LATE_OVERSHOOT = 4
"""Late steps that were on their way when the queue filled may take it to this multiple of its capacity."""


class Inbox:
    """One policy's queue of fragments. The event loop owns it.

    Connections call `put`. The training loop calls one of the `take` methods, then `finish` or `give_back`.
    """

    def __init__(
        self,
        batch_steps: int,
        max_lag: int,
        history: History,
        late_capacity: int = 0,
        max_batch_steps: int = 0,
    ) -> None:
        """The inbox only reads `history`, for the newest version, by which it tells how stale a step is.

        For clients that play many agents, a batch may grow from `batch_steps` to `max_batch_steps`.
        """
        self.batch_steps = batch_steps
        self.can_grow = max_batch_steps > batch_steps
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
        self._batch_range, self._max_lag, self._history = (batch_steps, max_batch_steps), max_lag, history
        self._agents: dict[bytes, int] = {}
        """How many agents a supplier plays, if it plays many."""
        self._waiting: list[tuple[bytes, Fragment]] = []
        self._waiting_steps = 0
        self._late: deque[tuple[bytes, Fragment]] = deque()
        self._late_capacity = late_capacity
        self.late_steps = 0
        """How many late steps wait."""
        self.is_replaying = False
        """Whether the latest update was one of replay, for which no step is too old."""
        self.in_training: list[tuple[bytes, Fragment]] = []
        self._late_in_training = 0
        """How many of the first fragments in training are late ones."""
        self._given_back = 0
        """How many of the first waiting fragments form a batch whose update was interrupted."""
        self._suppliers: set[bytes] = set()
        """The clients that have joined or sent steps since the last batch was taken."""
        self._recent_suppliers: set[bytes] = set()
        """Those, and the clients that supplied the last batch."""

    def restore(self, counters: Counters, backlog: Backlog) -> None:
        """Goes on from stored counts. Queued steps that the backlog lacks were lost in a crash."""
        self.received, self.trained = counters.received, counters.trained
        self.dropped = Counter(counters.dropped)
        if _steps(backlog.fragments) <= counters.queued:
            self._waiting, self._given_back = list(backlog.fragments[backlog.late :]), backlog.batch
            self._waiting_steps = _steps(self._waiting)
            self._make_late(backlog.fragments[: backlog.late])
        self.dropped += Counter(crash=self.received - self.trained - self.dropped.total() - self.queued)

    def backlog(self) -> Backlog:
        return Backlog((*self._late, *self._waiting), self._given_back, len(self._late))

    @property
    def fresh_steps(self) -> int:
        """How many fresh steps wait."""
        return self._waiting_steps

    @property
    def training_steps(self) -> int:
        return _steps(self.in_training)

    @property
    def late_training_steps(self) -> int:
        return _steps(self.in_training[: self._late_in_training])

    @property
    def queued(self) -> int:
        return self._waiting_steps + self.late_steps + self.training_steps

    @property
    def room(self) -> int:
        """The steps that the next batch still lacks."""
        return 0 if self.closed else max(0, self.batch_steps - self._waiting_steps)

    @property
    def has_late_room(self) -> bool:
        return not self.closed and self.late_steps < self._late_capacity

    @property
    def min_version(self) -> int:
        """The oldest version that will be within the allowed lag when the next batch starts."""
        newest = self._history.version
        if self.is_replaying and not self.closed:
            return 0
        return newest + 1 if self.closed else max(0, newest + self.training - self._max_lag)

    def share(self) -> int:
        """Returns the number of steps to ask of one client now.

        The room is divided among the clients that supplied this batch or the last. Steps already asked of
        others are not subtracted, so a paused game delays nobody, but a batch can overshoot its size.
        """
        if not self.room:
            return 0
        clients = len(self._recent_suppliers) or 1
        return math.ceil(max(self.room, _MIN_GRANT_SHARE * self.batch_steps) / clients)

    def add_supplier(self, client: bytes) -> None:
        self._suppliers.add(client)
        self._recent_suppliers.add(client)

    def remove_supplier(self, client: bytes) -> None:
        self._suppliers.discard(client)
        self._recent_suppliers.discard(client)
        # The batch keeps its size for now. If it became full here, nothing would wake the training loop.
        self._agents.pop(client, None)

    def note_agents(self, client: bytes, agents: int) -> None:
        """Call it before `put`, with the number that the client's upload gives."""
        if agents:
            self._agents[client] = agents
        if agents or self._agents.pop(client, 0):
            self._resize_batch()

    def put(self, client: bytes, fragment: Fragment, *, late: bool = False) -> str | None:
        """Queues the fragment, or drops it and returns the reason."""
        if self.closed:
            reason = "finished"
        elif late or fragment.version < self.min_version:
            reason = "stale"
        elif self._waiting_steps + fragment.steps > 2 * self.batch_steps:
            reason = "inbox_full"
        else:
            self.received += fragment.steps
            self._waiting_steps += fragment.steps
            self._waiting.append((client, fragment))
            self.add_supplier(client)
            return None
        if self._late_capacity and not self.closed:
            if self.late_steps < _LATE_OVERSHOOT * self._late_capacity:
                self.received += fragment.steps
                self._make_late([(client, fragment)])
                return None
            reason = "inbox_full"
        self.reject(fragment.steps, reason)
        return reason

    def reject(self, steps: int, reason: str) -> None:
        """Counts steps as received and dropped."""
        self.received += steps
        self.dropped += Counter({reason: steps})

    @property
    def has_batch(self) -> bool:
        return bool(self._given_back) or not (self.room or self.closed)

    def take(self) -> list[Fragment] | None:
        """Starts a fresh update and returns its batch, if a batch is full and no update is under way."""
        if self.training or not self.has_batch:
            return None
        self.is_replaying, self.lags = False, Counter()
        if self._late_capacity and not self._given_back:
            self._make_stale_steps_late()  # Steps of any age may have waited for a replay update.
        return self._take(self._given_back or len(self._waiting))

    def take_for_replay(self) -> list[Fragment]:
        """Starts a replay update, and returns the waiting steps, however few they are."""
        self.is_replaying = True
        return self._take(len(self._waiting))

    def take_none(self) -> list[Fragment]:
        """Starts a warm start or a rollback, so the batch is empty. It makes older steps late."""
        self.training, self._given_back = True, 0
        self._make_stale_steps_late()
        return []

    def finish(self, *, succeeded: bool) -> None:
        """Ends the update, and counts its steps as trained or dropped."""
        if succeeded:
            self.trained += self.training_steps
        else:
            self.dropped += Counter(update_failed=self.training_steps)
        self.training, self.in_training, self._late_in_training = False, [], 0

    def give_back(self) -> None:
        """Ends an interrupted update. The same fresh fragments will make the next batch."""
        late, fresh = self.in_training[: self._late_in_training], self.in_training[self._late_in_training :]
        self._make_late(late)
        self._waiting, self._given_back = fresh + self._waiting, 0 if self.is_replaying else len(fresh)
        self._waiting_steps += _steps(fresh)
        self.training, self.in_training, self._late_in_training = False, [], 0

    def close(self) -> None:
        """Drops the waiting steps, and all that come later."""
        self.drop_waiting("finished")
        self.closed = True

    def drop_waiting(self, reason: str) -> None:
        self.dropped += Counter({reason: self._waiting_steps + self.late_steps})
        self._waiting, self._waiting_steps, self._given_back = [], 0, 0
        self._late, self.late_steps = deque(), 0

    def _take(self, fresh_count: int) -> list[Fragment]:
        fresh, self._waiting, self._given_back = self._waiting[:fresh_count], self._waiting[fresh_count:], 0
        self._waiting_steps -= _steps(fresh)
        # The newest late steps go first, so that a learner that cannot keep up still trains on recent play.
        late = []
        steps_left = max(self.late_steps - min(_LATE_BATCHES * self.batch_steps, self._late_capacity), 0)
        while self.late_steps > steps_left:
            late.append(self._late.pop())
            self.late_steps -= late[-1][1].steps
        self.training, self.in_training, self._late_in_training = True, late[::-1] + fresh, len(late)
        if fresh:
            self._recent_suppliers, self._suppliers = self._suppliers, set()
            self._agents = {c: n for c, n in self._agents.items() if c in self._recent_suppliers}
            self._resize_batch()
            self.batches_taken += 1
            self.lags = Counter()
            for _, fragment in fresh:
                self.lags[self._history.version - fragment.version] += fragment.steps
        return join_consecutive(self.in_training)

    def _resize_batch(self) -> None:
        least, most = self._batch_range
        self.batch_steps = max(least, min(_STEPS_PER_AGENT * sum(self._agents.values()), most))

    def _make_stale_steps_late(self) -> None:
        stale = [entry for entry in self._waiting if entry[1].version < self.min_version]
        self._waiting = [entry for entry in self._waiting if entry[1].version >= self.min_version]
        self._waiting_steps -= _steps(stale)
        self._make_late(stale)

    def _make_late(self, entries: Sequence[tuple[bytes, Fragment]]) -> None:
        if self._late_capacity:
            self._late.extend(entries)
            self.late_steps += _steps(entries)
        else:
            self.dropped += Counter(stale=_steps(entries))


def _steps(entries: Sequence[tuple[bytes, Fragment]]) -> int:
    return sum(fragment.steps for _, fragment in entries)
