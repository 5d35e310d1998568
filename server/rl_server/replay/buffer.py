"""The decoded steps from which replay draws its batches. Its memory is bounded, however large the store is.

Half of it holds the newest play. The other half holds segments drawn at random from the rest of the store,
and keeps exchanging them. So all of a small store is replayed evenly, and of a large one the recent part is
favoured, which also lets the agent follow a game that has changed.
"""

import bisect
import contextlib
import dataclasses
import itertools
from collections import deque
from collections.abc import Sequence

import numpy as np

from rl_server.replay.store import ReplayStore, Segment
from rl_shared.errors import ProtocolError
from rl_shared.rollouts import fragment
from rl_shared.rollouts.fragment import Fragment
from rl_shared.rollouts.joining import join_consecutive
from rl_shared.spaces.layout import Spaces

_HALF_STEPS, _HALF_BYTES = 1 << 17, 128 << 20
"""The most that each half holds."""
_FRAGMENT_OBJECT_BYTES = 1000
_BLOCKS_IN_A_HALF = 64
_WINDOW_STEPS = 16
"""A batch consists of windows of this many consecutive steps. A longer one adds little to a lambda-return."""
_DRAWS_PER_EXCHANGE = 8

Received = tuple[bytes, Fragment]
"""A fragment with the id of the client that sent it."""


class _Block:
    """Fragments that arrived at about the same time, joined where one continues another."""

    def __init__(self, received: Sequence[Received]) -> None:
        self._fragments = join_consecutive(received)
        counts = (1 if each.memory.size else each.steps + _WINDOW_STEPS - 1 for each in self._fragments)
        self._starts = [0, *itertools.accumulate(counts)]
        self.windows, self.steps = self._starts[-1], sum(each.steps for each in self._fragments)
        size = sum(_FRAGMENT_OBJECT_BYTES + each.nbytes for each in self._fragments)
        self.share = max(self.steps / _HALF_STEPS, size / _HALF_BYTES)
        """How much of one half it fills."""

    def window(self, number: int) -> Fragment:
        """Windows hang over both ends of a fragment, so that every step is in equally many.

        A memory is known only at a fragment's start, so a fragment that has one is a single window.
        """
        index = bisect.bisect_right(self._starts, number) - 1
        whole, end = self._fragments[index], number - self._starts[index] + 1
        return (
            whole if whole.memory.size else _sliced(whole, max(end - _WINDOW_STEPS, 0), min(end, whole.steps))
        )


class ReplayBuffer:
    """One policy's steps in memory. The training thread owns it."""

    def __init__(self, store: ReplayStore, spaces: Spaces, memory_size: int) -> None:
        """The store's present segments are loaded at the first draw. Later play must be passed to `add`."""
        self._store, self._spaces, self._memory_size = store, spaces, memory_size
        self._from_earlier_start = list(store.segments)
        self._newest: deque[_Block] = deque()
        self._unfinished: list[Received] = []
        """The fragments of the last block, which is joined anew until it is full."""
        self._older: dict[int, _Block] = {}
        self._draws = 0

    def add(self, received: Sequence[Received]) -> None:
        if self._unfinished:
            self._newest.pop()
        self._unfinished += received
        if self._unfinished:
            self._newest.append(block := _Block(self._unfinished))
            if block.share * _BLOCKS_IN_A_HALF >= 1:
                self._unfinished = []
        while len(self._newest) > 1 and sum(each.share for each in self._newest) > 1:
            self._newest.popleft()
            self._from_earlier_start = []

    def draw(self, steps: int, rng: np.random.Generator) -> list[Fragment]:
        """Returns random windows with about this many steps in all. Each step held is equally likely."""
        while self._from_earlier_start and sum(each.share for each in self._newest) < 1:
            self._newest.appendleft(self._load(self._from_earlier_start.pop()))
        self._from_earlier_start = []
        if self._draws % _DRAWS_PER_EXCHANGE == 0:
            self._exchange_older(rng)
        self._draws += 1

        blocks = [each for each in (*self._older.values(), *self._newest) if each.steps]
        starts, drawn = np.cumsum([0, *(each.windows for each in blocks)]), []
        while steps > 0 and blocks:
            number = rng.integers(starts[-1])
            index = starts.searchsorted(number, side="right") - 1
            drawn.append(blocks[index].window(int(number - starts[index])))
            steps -= drawn[-1].steps
        return drawn

    def _exchange_older(self, rng: np.random.Generator) -> None:
        """Loads a random segment from before the newest half, in place of the one that was loaded first."""
        segments = self._store.segments
        if not segments or sum(each.share for each in self._newest) < 0.5:
            return
        end = segments[-1].first + segments[-1].steps - sum(each.steps for each in self._newest)
        if end > segments[0].first:
            step = int(rng.integers(segments[0].first, end))
            segment = segments[bisect.bisect_right(segments, step, key=lambda each: each.first) - 1]
            if segment.first not in self._older:
                self._older[segment.first] = self._load(segment)
        while len(self._older) > 1 and sum(each.share for each in self._older.values()) > 1:
            del self._older[next(iter(self._older))]

    def _load(self, segment: Segment) -> _Block:
        """The store has uploads as they came, so their invalid fragments are left out here."""
        received: list[Received] = []
        for record in self._store.read(segment):
            with contextlib.suppress(ProtocolError):
                decoded = fragment.decode(record.data, self._spaces, self._memory_size)
                received += [
                    (record.client, x) for x in decoded if not fragment.invalid_reason(x, self._spaces)
                ]
        return _Block(received)


def _sliced(whole: Fragment, start: int, end: int) -> Fragment:
    return dataclasses.replace(
        whole,
        start=whole.start + start,
        terminated=whole.terminated and end == whole.steps,
        observations=whole.observations[start : end + 1],
        actions=whole.actions[start:end],
        rewards=whole.rewards[start:end],
        log_probs=whole.log_probs[start:end],
        masks=None if whole.masks is None else whole.masks[start:end],
    )
