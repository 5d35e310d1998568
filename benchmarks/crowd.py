"""Stand-ins for clients, so that two cores can hold hundreds of them.

To the server each is a game: it has its own TLS connection, takes every delta, sends receipts, keeps to its
grants, and comes back as a client would. But it applies no weights, and always uploads the same steps.
"""

import asyncio
import contextlib
import dataclasses
import functools
import os
import random
import time

import gymnasium
from websockets.exceptions import WebSocketException

from rl_client.sync import network_thread
from rl_client.sync.connect import open_websocket
from rl_shared.protocol import wire
from rl_shared.protocol.link import Link
from rl_shared.protocol.messages import (
    PROTOCOL,
    Delta,
    Grant,
    Hello,
    Holding,
    Keyframe,
    Receipt,
    Upload,
    Welcome,
)
from rl_shared.rollouts import fragment
from rl_shared.spaces.layout import Spaces
from tests.support import games

GAME = "CartPole-v1"
SPACES = Spaces(gymnasium.make(GAME).observation_space, gymnasium.make(GAME).action_space)


@functools.lru_cache(8)
def steps(count: int, version: int) -> bytes:
    return fragment.encode([dataclasses.replace(games.fragment(count, SPACES), version=version)], SPACES)


class StandIn:
    def __init__(self, link: Link, fps: int, played) -> None:
        self._link, self._fps, self._played = link, fps, played
        self._hello = Hello(PROTOCOL, link.token, os.urandom(16), "stand-in", receipts=True)
        self._holding, self._grant, self._socket = None, Grant(0, 0, 0), None
        self._retry_s = 0.0

    def cut(self) -> None:
        if self._socket is not None:
            self._socket.transport.abort()

    async def stay_connected(self) -> None:
        while True:
            with contextlib.suppress(OSError, WebSocketException):
                socket, _ = await open_websocket(self._link)
                await socket.send(wire.encode(dataclasses.replace(self._hello, holding=self._holding)))
                self._socket = socket
                await self._follow(socket)
            self._socket, self._grant = None, Grant(0, 0, 0)
            await asyncio.sleep(max(network_thread._FIRST_RETRY_S, self._retry_s) * random.uniform(0.5, 1))

    async def play(self) -> None:
        """One upload a second, as the server's default `fragment_s` asks."""
        due, sequence = time.monotonic() + random.random(), 0
        while True:
            await asyncio.sleep((due := due + 1) - time.monotonic())
            self._played.value += self._fps
            grant, version = self._grant, self._holding and self._holding.version
            if self._socket and grant.steps > 0 and version is not None and version >= grant.min_version:
                count, sequence = min(self._fps, grant.steps), sequence + 1
                self._grant = dataclasses.replace(grant, steps=grant.steps - count)
                with contextlib.suppress(WebSocketException):
                    upload = Upload(sequence, version, steps(count, version))
                    await self._socket.send(wire.encode(upload))

    async def _follow(self, socket) -> None:
        reader, arrivals_ms, run = wire.Reader(1 << 30), [], b""
        async for frame in socket:
            if (message := reader.read(frame)) is None:
                continue
            arrivals_ms.append(round(1000 * time.monotonic()))
            if isinstance(message, Welcome):
                run, self._retry_s = message.run, message.retry_s
            elif isinstance(message, Grant):
                self._grant = message
            elif isinstance(message, Delta | Keyframe):
                if isinstance(message, Delta) or message.offset + len(message.data) == message.size:
                    self._holding = Holding(run, message.version, message.checksum)
                await socket.send(wire.encode(Receipt(tuple(arrivals_ms))))
                arrivals_ms = []
