"""Shares the server's upload between its clients."""

import asyncio
import time

from rl_shared.rates import MIN_BPS, Pacer


class Uplink:
    def __init__(self, total_bps: int | None, per_client_bps: int | None) -> None:
        self.pacer = Pacer(total_bps)
        # asyncio's lock is first come, first served, so busy clients take turns, a frame each.
        self.turn = asyncio.Lock()
        self._per_client_bps = per_client_bps

    def lane(self, asked_bps: int | None = None) -> "Lane":
        """One client's share, under the lower of the server's cap for it and its own."""
        caps = [max(bps, MIN_BPS) for bps in (self._per_client_bps, asked_bps) if bps]
        return Lane(self, Pacer(min(caps, default=None)))


class Lane:
    def __init__(self, uplink: Uplink, pacer: Pacer) -> None:
        self._uplink = uplink
        self._pacer = pacer
        self.frame_bytes = min(pacer.frame_bytes, uplink.pacer.frame_bytes)

    async def wait_to_send(self, size: int) -> None:
        # The client's own cap comes first, so that it never holds the shared turn while waiting for it.
        await asyncio.sleep(self._pacer.reserve(size, time.monotonic()))
        async with self._uplink.turn:
            if delay_s := self._uplink.pacer.reserve(size, time.monotonic()):
                await asyncio.sleep(delay_s)
