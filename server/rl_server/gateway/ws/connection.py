"""Carries one client's session over its WebSocket. Whatever goes wrong here ends this connection only."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Coroutine
from typing import Any

from fastapi import WebSocket, WebSocketDisconnect

from rl_server import logs
from rl_server.gateway.listener import AcceptedSocket
from rl_server.gateway.state import AppState
from rl_server.gateway.uplink import ClientUplink
from rl_server.gateway.ws.session import Session
from rl_server.gateway.ws.weight_sender import DetourJob
from rl_server.storage.data_folder import StorageError
from rl_shared.errors import ProtocolError, RefusedError
from rl_shared.protocol import keepalive, wire
from rl_shared.protocol.messages import (
    MAX_HELLO_BYTES,
    MAX_PROBE_BYTES,
    Hello,
    Message,
    Probe,
    Pulse,
    Refusal,
    Upload,
)
from rl_shared.rollouts import fragment

_log = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = fragment.MAX_BYTES + (1 << 20)
_HELLO_S = 50.0
"""Within the door's time for a stranger, so that a slow one is told why."""
_GOODBYE_S = 5.0
_POLICY_VIOLATION = 1008
_MAX_CLOSE_REASON_BYTES = 123


class Connection:
    def __init__(self, socket: WebSocket, line: AcceptedSocket, state: AppState) -> None:
        self._socket, self._line, self._state, self._manager = socket, line, state, state.manager
        self._lane = ClientUplink(state.uplink)
        self._reader = wire.Reader(MAX_HELLO_BYTES)
        self._name: str | None = None
        self._session: Session | None = None
        self._news = asyncio.Event()
        self._replaced = asyncio.Event()
        self._bytes_sent = 0
        self._bytes_received = 0

    async def serve(self) -> None:
        with contextlib.suppress(WebSocketDisconnect):
            await self._socket.accept()
            try:
                hello = await self._greet()
                work = self._answer_probes() if hello.probing else self._converse(hello)
                await _first_of(work, self._watch(hello), self._pulse(hello))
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
            finally:
                self._state.listener.dismiss(self._line)

    def status(self) -> dict[str, Any]:
        assert self._session is not None
        return self._session.status() | {
            "address": self._line.ends[0][0],
            "bytes_sent": self._bytes_sent,
            "bytes_received": self._bytes_received,
        }

    async def _greet(self) -> Hello:
        state = self._state
        try:
            hello = await asyncio.wait_for(self._next(), _HELLO_S)
        except asyncio.TimeoutError:
            raise ProtocolError(f"no hello within {_HELLO_S:.0f} s") from None
        if not isinstance(hello, Hello):
            raise ProtocolError("the first message must be a hello")
        if not state.auth.may_play(hello.token.encode()):
            raise RefusedError("token", "the token is wrong or revoked; use the link that the server printed")
        if len(hello.client) != 16:
            raise ProtocolError("hello.client must be 16 bytes")
        if state.listener.admitted >= state.max_clients and hello.client not in state.present:
            raise RefusedError(
                "busy", f"the server has {state.max_clients} clients, which is its max_clients"
            )
        state.listener.admit(self._line)
        self._name, self._lane.asked_bps = hello.name[:64], hello.max_download_bps
        self._reader.max_bytes = MAX_MESSAGE_BYTES
        # Only now, so that strangers have no place in the uplink's queue and cannot hold it up.
        self._lane.charge(state.uplink.pacer.handshake_bytes)
        return hello

    async def _converse(self, hello: Hello) -> None:
        present = self._state.present
        session = self._session = Session(hello, await self._manager.run_for(hello), len(present))
        # A client that comes back has given up its old connection, though this side may not have noticed.
        if earlier := present.get(session.client):
            earlier._replaced.set()
        present[session.client] = self
        self._manager.watchers[self._news] = session.run
        _log.info("%r joined policy %r", session.name, session.run.name)
        try:
            await _first_of(self._receive(session), self._send(session), self._replaced.wait())
        finally:
            del self._manager.watchers[self._news]
            session.close(replaced=self._replaced.is_set())
            if not self._replaced.is_set():
                del present[session.client]
                _log.info("%r left", session.name)

    async def _answer_probes(self) -> None:
        """Under the caps and behind other clients' deltas, so that a measurement harms no training."""
        probe: Message = Probe()
        while True:
            if not isinstance(probe, Probe) or probe.wanted > MAX_PROBE_BYTES:
                raise ProtocolError(f"only probes may follow, each for at most {MAX_PROBE_BYTES:,} bytes")
            answer = Probe(padding=os.urandom(probe.wanted), cap_bps=self._lane.cap_bps)  # Zeros compress.
            for frame in wire.frames(wire.encode(answer), self._lane.frame_bytes):
                await self._write(frame, catching_up=True)
            probe = await self._next()

    async def _watch(self, hello: Hello) -> None:
        silence = keepalive.IdleCounter()
        while True:
            await asyncio.sleep(keepalive.TICK_S)
            if not self._state.auth.may_play(hello.token.encode()):
                raise RefusedError("token", "the token has been revoked")
            if self._session is None:  # Nothing is read yet, so nothing else would notice that it has left.
                if self._line.fileno() < 0:
                    raise WebSocketDisconnect
            elif hello.pulses and silence.tick(self._line.bytes_read) >= keepalive.DEAD_TICKS:
                _log.warning(
                    "%r has been silent for %.0f s", self._name, keepalive.DEAD_TICKS * keepalive.TICK_S
                )
                self._line.hang_up()
                raise WebSocketDisconnect

    async def _pulse(self, hello: Hello) -> None:
        """Past the uplink's queue, where a crowd could hold it up until the client has given up."""
        quiet, frame = keepalive.IdleCounter(), wire.encode(Pulse())
        while True:
            await asyncio.sleep(keepalive.TICK_S)
            if hello.pulses and quiet.tick(self._bytes_sent) >= keepalive.KEEPALIVE_TICKS:
                self._lane.charge(len(frame))
                with contextlib.suppress(WebSocketDisconnect):
                    await self._write_now(frame)

    async def _receive(self, session: Session) -> None:
        while True:
            session.receive(message := await self._next())
            self._lane.asked_bps = session.asked_bps
            if isinstance(message, Upload):
                self._manager.upload_arrived(session.run)
            self._news.set()
            # Messages that have piled up come with no wait, so a flood would keep the loop to itself.
            await asyncio.sleep(0)

    async def _send(self, session: Session) -> None:
        # A send fails once the client has closed, but its last uploads may still be unread.
        with contextlib.suppress(WebSocketDisconnect):
            while True:
                self._news.clear()
                while (message := session.next_message()) is not None:
                    if isinstance(message, DetourJob):
                        message = session.feed.detour(message, await self._manager.aside(message.encode))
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
            message = self._reader.read(frame)
            if message is not None and not isinstance(message, Pulse):
                return message

    async def _transmit(self, session: Session, message: Message) -> None:
        data, catching_up = wire.encode(message), session.is_catching_up(message)
        session.sending(message, len(data), time.monotonic(), self._lane.cap_bps)
        for frame in wire.frames(data, self._lane.frame_bytes):
            await self._write(frame, catching_up=catching_up)
        session.sent(time.monotonic())

    async def _write(self, frame: bytes, *, catching_up: bool = False) -> None:
        await self._lane.wait_to_send(len(frame), catching_up=catching_up)
        await self._write_now(frame)

    async def _write_now(self, frame: bytes) -> None:
        try:
            await self._socket.send_bytes(frame)
        except RuntimeError as error:  # How Starlette and uvicorn report a send after the close.
            raise WebSocketDisconnect from error
        self._bytes_sent += len(frame)

    async def _refuse(self, refusal: Refusal) -> None:
        log = logging.getLogger(logs.STRANGERS) if self._name is None else _log
        log.warning("Closing the connection of %r: %r", self._name or self._line.ends[0][0], refusal.reason)
        short = refusal.reason.encode("ascii", "replace")[:_MAX_CLOSE_REASON_BYTES].decode()
        with contextlib.suppress(asyncio.TimeoutError, RuntimeError):
            # Never in parts, since it may interrupt a message that is.
            await asyncio.wait_for(self._write_now(wire.encode(refusal)), _GOODBYE_S)
            await asyncio.wait_for(self._socket.close(_POLICY_VIOLATION, short), _GOODBYE_S)


async def _first_of(*work: Coroutine[Any, Any, object]) -> None:
    """Ends as the first of them does, and takes the others with it."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
