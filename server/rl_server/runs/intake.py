"""The part of a run that clients' uploads write to."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from rl_server.runs.inbox import Inbox
from rl_server.runs.replay_writer import ReplayWriter
from rl_server.storage.counters import MAX_CURSORS, UploadCursor
from rl_server.storage.demonstrations import Demonstrations


class UploadCursors:
    """Each client's newest upload, so that none counts twice or is lost unnoticed. The event loop owns it."""

    def __init__(self, stored: Iterable[UploadCursor] = ()) -> None:
        self.revision = 0
        """Rises with every change."""
        self._by_client = OrderedDict((each.client, (0, each)) for each in stored)
        """Each cursor with the revision that last changed it, oldest first."""

    def __getitem__(self, client: bytes) -> UploadCursor:
        return self._by_client[client][1] if client in self._by_client else UploadCursor(client)

    def advance(self, client: bytes, sequence: int, more_steps: int) -> None:
        self.revision += 1
        self._by_client[client] = (
            self.revision,
            UploadCursor(client, sequence, self[client].steps + more_steps),
        )
        self._by_client.move_to_end(client)
        if len(self._by_client) > MAX_CURSORS:
            self._by_client.popitem(last=False)

    def changed_since(self, revision: int) -> list[UploadCursor]:
        """Returns the cursors that have advanced after that revision, oldest first."""
        newer = takewhile(lambda entry: entry[0] > revision, reversed(self._by_client.values()))
        return [cursor for _, cursor in newer][::-1]


class Intake(NamedTuple):
    """Where uploads go. The event loop owns it, except that demonstrations are written by a disk thread."""

    inbox: Inbox
    cursors: UploadCursors
    demonstrations: Demonstrations
    replay_writer: ReplayWriter | None
    """None if `train.replay` is off."""
