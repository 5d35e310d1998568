"""Shares the server's upload between its clients, under the bandwidth caps."""

import asyncio
import contextlib
import time

from rl_shared.protocol.rates import MIN_BPS, Pacer


class Uplink:
    """The server's upload, with its total cap and its cap for each client. The event loop owns it.

    Both caps may be changed at any time.
    """

    def __init__(self, total_bps: int | None, per_client_bps: int | None, *, secure: bool = False) -> None:
        self.pacer = Pacer(total_bps, secure=secure)
        self.per_client_bps = per_client_bps
        self.queue = asyncio.Lock()
        """An asyncio lock is first come, first served, so busy clients send one frame each in round robin."""
        self.catch_up_queue = asyncio.Lock()
        """Clients that are catching up queue here first. They thus hold one place in `queue` between them,
        and cannot crowd out new deltas."""


class ClientUplink:
    """Paces what is sent to one client, under every cap that applies to it. The event loop owns it."""

    def __init__(self, uplink: Uplink) -> None:
        self.asked_bps: int | None = None
        """The cap that the client itself asks for."""
        self._uplink = uplink
        self._pacer = Pacer(None, secure=uplink.pacer.secure)

    @property
    def cap_bps(self) -> int | None:
        return min(filter(None, (self._own_pacer().bps, self._uplink.pacer.bps)), default=None)

    def frame_bytes(self) -> int:
        return min(self._own_pacer().frame_bytes(), self._uplink.pacer.frame_bytes())

    async def wait_to_send(self, size: int, *, catching_up: bool = False) -> None:
        uplink = self._uplink
        # The client's own cap comes first, so that it does not block the shared queue while it waits.
        await asyncio.sleep(self._own_pacer().reserve(size, time.monotonic()))
        async with uplink.catch_up_queue if catching_up else contextlib.nullcontext(), uplink.queue:
            # This yields even without a cap, so that sending to hundreds of clients does not block the loop.
            await asyncio.sleep(uplink.pacer.reserve(size, time.monotonic()))

    def charge(self, size: int) -> None:
        """Counts bytes that were sent without waiting. Later frames wait longer to make up for them."""
        for pacer in (self._own_pacer(), self._uplink.pacer):
            pacer.reserve(size, time.monotonic())

    def _own_pacer(self) -> Pacer:
        caps = [max(bps, MIN_BPS) for bps in (self._uplink.per_client_bps, self.asked_bps) if bps]
        self._pacer.bps = min(caps, default=None)
        return self._pacer
