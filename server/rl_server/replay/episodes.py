"""Finds whole episodes in the stored play, for the dashboard. Nothing here runs until one is asked for."""

import contextlib
import math
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

from rl_server.replay.store import ReplayStore, Segment
from rl_shared.errors import ProtocolError
from rl_shared.rollouts import fragment
from rl_shared.rollouts.fragment import Fragment, Summary
from rl_shared.spaces.layout import Spaces

Choice = Literal["recent", "best", "worst"]

_MAX_SEGMENTS, _MAX_PIECES = 256, 50_000
"""Only this much of the newest play is searched."""


class _Piece(NamedTuple):
    """One fragment, and where it is stored."""

    client: str
    segment: Segment
    record: int
    summary: Summary

    @property
    def episode(self) -> str:
        return f"{self.client}-{self.summary.episode}"


class _Uploads:
    """Tells from one client's uploads which of its episodes have stopped, as a time limit leaves no mark.

    An upload may hold only some of a client's agents. So an episode has stopped once it has been missing for
    longer than any has been that then went on.
    """

    def __init__(self) -> None:
        self._latest: tuple[Segment, int] | None = None
        self._count = self._longest_absence = 0
        self._last_seen: dict[str, int] = {}

    def add(self, piece: _Piece) -> None:
        """Call it in the order of arrival."""
        self._count += (piece.segment, piece.record) != self._latest
        self._latest = piece.segment, piece.record
        absence = self._count - self._last_seen.get(piece.episode, self._count) - 1
        self._longest_absence = max(self._longest_absence, absence)
        self._last_seen[piece.episode] = self._count

    def has_stopped(self, episode: str) -> bool:
        return self._count - self._last_seen[episode] > self._longest_absence


@dataclass(frozen=True)
class StoredEpisode:
    """What the store has of one episode. Any thread may read it."""

    id: str
    first_step: int
    end_step: int
    """One more than the index of its last stored step."""
    total: float
    """The sum of its stored rewards."""
    is_whole: bool
    """Whether it is over, and every step is there."""


class StoredEpisodes:
    """An index of one policy's store, which catches up at each search. Any thread may use it."""

    def __init__(self, store: ReplayStore, spaces: Spaces, memory_size: int) -> None:
        self._store, self._shapes = store, (spaces, memory_size)
        self._lock = threading.Lock()
        self._pieces: dict[Segment, list[_Piece]] = {}
        """Newest segment first."""

    def find(self, choice: Choice) -> StoredEpisode | None:
        """Returns a whole episode if there is one. A game that never ends has none, and gets a part."""
        by_episode, clients = defaultdict[str, list[_Piece]](list), defaultdict[str, _Uploads](_Uploads)
        for piece in self._index():
            by_episode[piece.episode].append(piece)
            clients[piece.client].add(piece)
        by_end = sorted(by_episode.values(), key=lambda pieces: (pieces[-1].segment, pieces[-1].record))
        episodes = [_described(pieces, clients[pieces[0].client]) for pieces in by_end]
        newest_first = [each for each in reversed(episodes) if math.isfinite(each.total)]
        candidates = [each for each in newest_first if each.is_whole] or newest_first
        sign = {"recent": 0, "best": 1, "worst": -1}[choice]
        return max(candidates, key=lambda each: sign * each.total, default=None)

    def read(self, episode: str, start: int, end: int) -> list[Fragment]:
        """Returns the episode's fragments that hold any step from `start` to before `end`, in order."""

        def overlaps(each: Summary | Fragment) -> bool:
            return each.start < end and start < each.start + each.steps

        wanted = [each for each in self._index() if each.episode == episode and overlaps(each.summary)]
        by_start: dict[int, Fragment] = {}
        for segment, pieces in groupby(wanted, lambda each: each.segment):
            records = self._store.read(segment)
            for piece in pieces:
                with contextlib.suppress(ProtocolError, IndexError):  # The segment may have gone since.
                    decoded = fragment.decode(records[piece.record].data, *self._shapes)
                    by_start |= {
                        x.start: x for x in decoded if x.episode == piece.summary.episode and overlaps(x)
                    }
        in_order = (each for _, each in sorted(by_start.items()))
        return [each for each in in_order if not fragment.invalid_reason(each, self._shapes[0])]

    def _index(self) -> list[_Piece]:
        """Returns the fragments in the order of their arrival."""
        with self._lock:
            known, self._pieces, count = self._pieces, {}, 0
            for segment in reversed(self._store.segments[-_MAX_SEGMENTS:]):
                self._pieces[segment] = known.get(segment) or list(self._scan(segment))
                if (count := count + len(self._pieces[segment])) >= _MAX_PIECES:
                    break
            return [piece for pieces in reversed(self._pieces.values()) for piece in pieces]

    def _scan(self, segment: Segment) -> Iterator[_Piece]:
        for number, record in enumerate(self._store.read(segment)):
            with contextlib.suppress(ProtocolError):
                client = record.client[:6].hex()
                yield from (
                    _Piece(client, segment, number, x) for x in fragment.summaries(record.data, *self._shapes)
                )


def _described(pieces: list[_Piece], uploads: _Uploads) -> StoredEpisode:
    parts = [each.summary for each in pieces]
    first, end = min(each.start for each in parts), max(each.start + each.steps for each in parts)
    is_over = any(each.terminated for each in parts) or uploads.has_stopped(pieces[0].episode)
    is_whole = is_over and sum(each.steps for each in parts) == end
    return StoredEpisode(pieces[0].episode, first, end, sum(each.total for each in parts), is_whole)
