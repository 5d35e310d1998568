"""The keepalive, which tells a dead link from a slow one.

A WebSocket ping cannot do that, because it waits behind data. Instead, each side sends a `Pulse` message when
it has sent nothing for a few ticks, and closes the connection only when not one byte has arrived for many.
Counting ticks, and not seconds, keeps a process that was itself suspended from taking its peer for dead.
"""

TICK_S = 5.0
KEEPALIVE_TICKS = 2
"""After this many ticks without sending, a side sends a `Pulse`."""
DEAD_TICKS = 9
"""After this many ticks without receiving, a side closes the connection."""


class IdleCounter:
    """Counts the ticks for which a byte count has not changed. The thread that ticks it owns it."""

    def __init__(self) -> None:
        self._bytes = self._idle_ticks = 0

    def tick(self, total_bytes: int) -> int:
        """Returns how many ticks in a row have seen this same total."""
        self._idle_ticks = self._idle_ticks + 1 if total_bytes == self._bytes else 0
        self._bytes = total_bytes
        return self._idle_ticks
