"""Carries one client's session over its WebSocket. Whatever goes wrong here ends this connection only."""

import asyncio
import contextlib
import logging
import time
from typing import Any

from fastapi import WebSocket, WebSocketDisconnect

from rl_server.gateway.auth import Auth
from rl_server.gateway.feed import Errand
from rl_server.gateway.pacing import Lane, Uplink
from rl_server.gateway.session import Session
from rl_server.hub import Hub
from rl_server.storage.data_folder import StorageError
from rl_shared import fragment, wire
from rl_shared.errors import ProtocolError, RefusedError
from rl_shared.messages import Hello, Message, Refusal, Upload
from rl_shared.rates import HANDSHAKE_BYTES

_log = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = fragment.MAX_BYTES + (1 << 20)
_HELLO_S = 60.0
_GOODBYE_S = 5.0
_POLICY_VIOLATION = 1008
_MAX_CLOSE_REASON_BYTES = 123


class Connection:
    def __init__(
        self, socket: WebSocket, hub: Hub, auth: Auth, uplink: Uplink, present: dict[bytes, "Connection"]
    ) -> None:
        self._socket = socket
        self._hub = hub
        self._auth = auth
        self._present = present
        self._lane = Lane(uplink)
        self._reader = wire.Reader(MAX_MESSAGE_BYTES)
        self._session: Session | None = None
        self._news = asyncio.Event()
        self._replaced = asyncio.Event()
        self._bytes_sent = 0
        self._bytes_received = 0

    async def serve(self) -> None:
        with contextlib.suppress(WebSocketDisconnect):
            await self._lane.wait_to_send(HANDSHAKE_BYTES)
            await self._socket.accept()
            try:
                await self._converse(await self._greet())
            except ProtocolError as error:
                await self._refuse(Refusal("malformed", str(error)))
            except RefusedError as error:
                await self._refuse(Refusal(error.code, str(error)))
            except StorageError as error:
                _log.error("%s", error)
                await self._refuse(Refusal("storage", "the server cannot write to its disk; see its log"))
            except WebSocketDisconnect:
                raise
            except Exception:
                _log.exception("A connection failed")
                await self._refuse(Refusal("internal", "the server failed; its log has the cause"))

    def status(self) -> dict[str, Any]:
        assert self._session is not None
        return self._session.status() | {
            "bytes_sent": self._bytes_sent,
            "bytes_received": self._bytes_received,
        }

    async def _greet(self) -> Session:
        try:
            hello = await asyncio.wait_for(self._next(), _HELLO_S)
        except asyncio.TimeoutError:
            raise ProtocolError(f"no hello within {_HELLO_S:.0f} s") from None
        if not isinstance(hello, Hello):
            raise ProtocolError("the first message must be a hello")
        if not self._auth.accepts(hello.token):
            raise RefusedError("token", "the token is wrong; use the link that the server printed")
        if len(hello.client) != 16:
            raise ProtocolError("hello.client must be 16 bytes")
        self._lane.asked_bps = hello.max_download_bps
        self._session = Session(hello, await self._hub.run_for(hello))
        return self._session

    async def _converse(self, session: Session) -> None:
        # A client that comes back has given up its old connection, though this side may not have noticed.
        if earlier := self._present.get(session.client):
            earlier._replaced.set()
        self._present[session.client] = self
        self._hub.watchers[self._news] = session.run
        _log.info("%r joined policy %r", session.name, session.run.name)
        receiving = asyncio.create_task(self._receive(session))
        tasks = (
            receiving,
            asyncio.create_task(self._send(session)),
            asyncio.create_task(self._replaced.wait()),
        )
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            del self._hub.watchers[self._news]
            session.close(replaced=self._replaced.is_set())
            if not self._replaced.is_set():
                del self._present[session.client]
                _log.info("%r left", session.name)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _receive(self, session: Session) -> None:
        while True:
            session.receive(message := await self._next())
            self._lane.asked_bps = session.asked_bps
            if isinstance(message, Upload):
                self._hub.upload_arrived(session.run)
            self._news.set()

    async def _send(self, session: Session) -> None:
        # A send fails once the client has closed, but its last uploads may still be unread.
        with contextlib.suppress(WebSocketDisconnect):
            while True:
                self._news.clear()
                while (message := session.next_message()) is not None:
                    if isinstance(message, Errand):
                        message = session.feed.detour(message, await self._hub.aside(message.encode))
                    await self._transmit(session, message)
                await self._news.wait()
        await asyncio.sleep(_GOODBYE_S)

    async def _next(self) -> Message:
        while True:
            event = await self._socket.receive()
            if event["type"] == "websocket.disconnect":
                raise WebSocketDisconnect(event["code"])
            frame = event["text"] if event.get("bytes") is None else event["bytes"]
            self._bytes_received += len(frame)
            if (message := self._reader.read(frame)) is not None:
                return message

    async def _transmit(self, session: Session, message: Message) -> None:
        data, catching_up = wire.encode(message), session.is_catching_up(message)
        session.sending(message, len(data), time.monotonic(), self._lane.cap_bps)
        for frame in wire.frames(data, self._lane.frame_bytes):
            await self._write(frame, catching_up=catching_up)
        session.sent(time.monotonic())

    async def _write(self, frame: bytes, *, catching_up: bool = False) -> None:
        await self._lane.wait_to_send(len(frame), catching_up=catching_up)
        try:
            await self._socket.send_bytes(frame)
        except RuntimeError as error:  # How Starlette and uvicorn report a send after the close.
            raise WebSocketDisconnect from error
        self._bytes_sent += len(frame)

    async def _refuse(self, refusal: Refusal) -> None:
        peer = self._session.name if self._session else self._socket.client and self._socket.client.host
        _log.warning("Closing the connection of %r: %r", peer, refusal.reason)
        short = refusal.reason.encode("ascii", "replace")[:_MAX_CLOSE_REASON_BYTES].decode()
        with contextlib.suppress(asyncio.TimeoutError, RuntimeError):
            # Never in parts, since it may interrupt a message that is.
            await asyncio.wait_for(self._write(wire.encode(refusal)), _GOODBYE_S)
            await asyncio.wait_for(self._socket.close(_POLICY_VIOLATION, short), _GOODBYE_S)
