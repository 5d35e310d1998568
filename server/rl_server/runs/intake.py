"""How far each client's uploads have come, so that none counts twice and none goes missing unnoticed."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

REMEMBERED = 65_536


class Sender(NamedTuple):
    client: bytes
    sequence: int = 0
    """Of its newest upload, over all its connections."""
    steps: int = 0
    """In all uploads up to that one."""


class Senders:
    def __init__(self, stored: Iterable[Sender] = ()) -> None:
        self.changes = 0
        self._known = OrderedDict((each.client, (0, each)) for each in stored)

    def __getitem__(self, client: bytes) -> Sender:
        return self._known[client][1] if client in self._known else Sender(client)

    def advance(self, client: bytes, sequence: int, more_steps: int) -> None:
        self.changes += 1
        self._known[client] = self.changes, Sender(client, sequence, self[client].steps + more_steps)
        self._known.move_to_end(client)
        if len(self._known) > REMEMBERED:
            self._known.popitem(last=False)

    def since(self, changes: int) -> list[Sender]:
        """Those that have advanced since there were this many `changes`, oldest first."""
        newer = takewhile(lambda entry: entry[0] > changes, reversed(self._known.values()))
        return [sender for _, sender in newer][::-1]
