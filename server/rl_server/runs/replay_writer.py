"""Appends a run's uploads to its replay store, in the background. A slow or full disk delays nothing else."""

import asyncio

from rl_server.replay.store import Record, ReplayStore
from rl_server.runs.health import Health, HealthMonitor
from rl_server.runs.waiting import wait_at_most
from rl_shared.errors import Error

_MAX_WAITING_BYTES = 64 << 20
_ROOM_CHECK_S = 2.0
"""How often a store without new play gives way, if something else has filled the disk."""


class ReplayWriter:
    """The uploads to store, and the task that has a disk thread write them. The event loop owns it."""

    def __init__(self, store: ReplayStore, health: HealthMonitor) -> None:
        self._store, self._health = store, health
        self._waiting: list[Record] = []
        self._waiting_bytes = 0
        self._wakeup, self._closing = asyncio.Event(), False

    def put(self, record: Record) -> None:
        if self._waiting_bytes > _MAX_WAITING_BYTES:
            self._health.report(Health.PLAY_NOT_STORED, Error("the disk is too slow"))
            return
        self._waiting.append(record)
        self._waiting_bytes += len(record.data)
        self._wakeup.set()

    async def loop(self) -> None:
        """Writes until `close` is called and nothing waits."""
        while self._waiting or not self._closing:
            self._wakeup.clear()
            if not self._waiting:
                if not await wait_at_most(self._wakeup, _ROOM_CHECK_S) and self._store.segments:
                    await asyncio.to_thread(self._store.make_room)
                continue
            records, self._waiting, self._waiting_bytes = self._waiting, [], 0
            with self._health.attempt(Health.PLAY_NOT_STORED):
                await asyncio.to_thread(self._store.append, records)

    async def clear(self) -> None:
        """Deletes all stored play. Raises `StorageError` if it cannot."""
        self._waiting, self._waiting_bytes = [], 0
        await asyncio.to_thread(self._store.clear)

    def close(self) -> None:
        self._closing = True
        self._wakeup.set()
