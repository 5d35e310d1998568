"""The steps that wait for the learner, and the flow control that keeps them few and fresh.

received = trained + queued + dropped, at every moment.

While the learner trains on one batch, the inbox collects the next and no more. It tells clients how many
steps it still wants and how old they may be, so what it cannot use is never uploaded.
"""

import math
from collections import Counter
from typing import NamedTuple

from rl_server.storage.counters import Counters
from rl_shared.rollouts.fragment import Fragment
from rl_shared.rollouts.joining import join_consecutive

_SMALLEST_SHARE = 0.25
"""Of an even split of the batch. Ever smaller top-ups would each cost a message on the scarce link."""


class Backlog(NamedTuple):
    fragments: tuple[tuple[bytes, Fragment], ...] = ()
    """Each with its sender."""
    batch: int = 0
    """How many of them, from the first on, were in an update that a stop cut short."""


class Inbox:
    def __init__(self, batch_steps: int, max_lag: int) -> None:
        self.version = 0
        """The newest published version."""
        self.round = 0
        """Batches taken so far."""
        self.received = 0
        self.trained = 0
        self.dropped: Counter[str] = Counter()
        self.lags: Counter[int] = Counter()
        """Steps by lag, in the last batch taken."""
        self.training = False
        self.closed = False
        self._batch_steps = batch_steps
        self._max_lag = max_lag
        self._fragments: list[tuple[bytes, Fragment]] = []
        self._taken: list[tuple[bytes, Fragment]] = []
        self._returned = 0
        self._waiting = 0
        self._suppliers: set[bytes] = set()
        self._earlier_suppliers: set[bytes] = set()

    def resume(self, version: int, tally: Counters, backlog: Backlog) -> None:
        """Steps that `tally` has as queued, and `backlog` lacks, were lost in a crash."""
        self.version, self.received, self.trained = version, tally.received, tally.trained
        if (steps := sum(each.steps for _, each in backlog.fragments)) <= tally.queued:
            self._fragments, self._returned, self._waiting = list(backlog.fragments), backlog.batch, steps
        self.dropped = Counter(tally.dropped) + Counter(crash=tally.queued - self._waiting)

    def backlog(self) -> Backlog:
        return Backlog(tuple(self._fragments), self._returned)

    @property
    def training_steps(self) -> int:
        return sum(each.steps for _, each in self._taken)

    @property
    def queued(self) -> int:
        return self._waiting + self.training_steps

    @property
    def room(self) -> int:
        """Steps that the next batch still lacks."""
        return 0 if self.closed else max(0, self._batch_steps - self._waiting)

    @property
    def min_version(self) -> int:
        """The oldest version that will be within the allowed lag when the next batch starts."""
        return self.version + 1 if self.closed else max(0, self.version + self.training - self._max_lag)

    def share(self) -> int:
        """The steps to ask of one client now.

        Steps already asked of others are not subtracted, and clients that have gone quiet are not counted,
        so a paused game holds nobody up. The price is a batch that can overshoot.
        """
        if not self.room:
            return 0
        clients = len(self._suppliers | self._earlier_suppliers) or 1
        return math.ceil(max(self.room, _SMALLEST_SHARE * self._batch_steps) / clients)

    def expect(self, sender: bytes) -> None:
        self._suppliers.add(sender)

    def forget(self, sender: bytes) -> None:
        self._suppliers.discard(sender)
        self._earlier_suppliers.discard(sender)

    def put(self, sender: bytes, fragment: Fragment) -> str | None:
        """Returns the reason, if it is dropped."""
        if self.closed:
            reason = "finished"
        elif fragment.version < self.min_version:
            reason = "stale"
        elif self._waiting + fragment.steps > 2 * self._batch_steps:
            reason = "inbox_full"
        else:
            self.received += fragment.steps
            self._waiting += fragment.steps
            self._fragments.append((sender, fragment))
            self.expect(sender)
            return None
        self.reject(fragment.steps, reason)
        return reason

    def reject(self, steps: int, reason: str) -> None:
        self.received += steps
        self.dropped += Counter({reason: steps})

    def take(self) -> list[Fragment] | None:
        """Starts a batch if there is one and none is running. `finish` must follow."""
        if self.training or self.closed or (self.room and not self._returned):
            return None
        count, self._returned = self._returned or len(self._fragments), 0
        taken = self._taken = self._fragments[:count]
        self._fragments = self._fragments[count:]
        self.training = True
        self._waiting -= self.training_steps
        self._earlier_suppliers, self._suppliers = self._suppliers, set()
        self.round += 1
        self.lags = Counter()
        for _, fragment in taken:
            self.lags[self.version - fragment.version] += fragment.steps
        return join_consecutive(taken)

    def take_nothing(self) -> list[Fragment]:
        """Starts an update that needs no steps from here, while none is running. `finish` must follow."""
        self.training, self._returned = True, 0
        stale = sum(each.steps for _, each in self._fragments if each.version < self.min_version)
        self._fragments = [entry for entry in self._fragments if entry[1].version >= self.min_version]
        self._waiting -= stale
        self.dropped += Counter(stale=stale)
        return []

    def finish(self, *, succeeded: bool) -> None:
        if succeeded:
            self.trained += self.training_steps
            self.version += 1
        else:
            self.dropped += Counter(update_failed=self.training_steps)
        self.training, self._taken = False, []

    def give_back(self) -> None:
        """In place of `finish`: the same steps will make the next batch."""
        self._fragments, self._returned = self._taken + self._fragments, len(self._taken)
        self._waiting += self.training_steps
        self.training, self._taken = False, []

    def close(self) -> None:
        self.dropped += Counter(finished=self._waiting)
        self.closed, self._fragments, self._returned, self._waiting = True, [], 0, 0
