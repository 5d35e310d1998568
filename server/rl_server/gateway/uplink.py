"""Shares the server's upload between its clients."""

import asyncio
import contextlib
import time

from rl_shared.protocol.rates import MIN_BPS, Pacer


class Uplink:
    """Both caps may be changed at any time."""

    def __init__(self, total_bps: int | None, per_client_bps: int | None, *, secure: bool = False) -> None:
        self.pacer = Pacer(total_bps, secure=secure)
        self.per_client_bps = per_client_bps
        # asyncio's lock is first come, first served, so busy clients take turns, a frame each.
        self.turn = asyncio.Lock()
        self.catching_up = asyncio.Lock()
        """All who are catching up share one place in that queue, so that they cannot crowd out new deltas."""


class ClientUplink:
    """One client's share, under the lower of the server's cap for it and its own."""

    def __init__(self, uplink: Uplink) -> None:
        self.asked_bps: int | None = None
        self._uplink = uplink
        self._pacer = Pacer(None, secure=uplink.pacer.secure)

    @property
    def cap_bps(self) -> int | None:
        return min(filter(None, (self._own_pacer().bps, self._uplink.pacer.bps)), default=None)

    def frame_bytes(self) -> int:
        return min(self._own_pacer().frame_bytes(), self._uplink.pacer.frame_bytes())

    async def wait_to_send(self, size: int, *, catching_up: bool = False) -> None:
        uplink = self._uplink
        # The client's own cap comes first, so that it never holds the shared turn while waiting for it.
        await asyncio.sleep(self._own_pacer().reserve(size, time.monotonic()))
        async with uplink.catching_up if catching_up else contextlib.nullcontext(), uplink.turn:
            # Even with no cap, so that a delta for hundreds does not take one long turn of the event loop.
            await asyncio.sleep(uplink.pacer.reserve(size, time.monotonic()))

    def charge(self, size: int) -> None:
        """For bytes that have left, or cannot wait their turn. Later frames make up for them."""
        for pacer in (self._own_pacer(), self._uplink.pacer):
            pacer.reserve(size, time.monotonic())

    def _own_pacer(self) -> Pacer:
        caps = [max(bps, MIN_BPS) for bps in (self._uplink.per_client_bps, self.asked_bps) if bps]
        self._pacer.bps = min(caps, default=None)
        return self._pacer
