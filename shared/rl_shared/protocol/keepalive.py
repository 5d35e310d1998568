"""Tells a dead link from a slow one.

A ping cannot, since it waits behind data. So each side speaks at least every few ticks, and gives up only
when not one byte has come for many. Ticks are counted, not seconds, so a process that was itself suspended
blames nobody when it wakes.
"""

TICK_S = 5.0
KEEPALIVE_TICKS = 2
DEAD_TICKS = 9


class IdleCounter:
    def __init__(self) -> None:
        self._count = self._ticks = 0

    def tick(self, count: int) -> int:
        """For how many ticks in a row this count of bytes has stood still."""
        self._count, self._ticks = count, self._ticks + 1 if count == self._count else 0
        return self._ticks
