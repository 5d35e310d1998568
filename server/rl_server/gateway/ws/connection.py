"""Runs one client's session over its WebSocket. Whatever goes wrong here ends this connection only."""

import asyncio
import contextlib
import enum
import logging
import os
import time
from collections.abc import Coroutine
from typing import Any

from fastapi import WebSocket, WebSocketDisconnect

from rl_server import logs, status
from rl_server.gateway.listener import AcceptedSocket
from rl_server.gateway.state import AppState
from rl_server.gateway.uplink import ClientUplink
from rl_server.gateway.ws.client_monitor import SILENT_CAUSES, ClientMonitor
from rl_server.gateway.ws.session import MAX_NAME_LENGTH, Session
from rl_server.gateway.ws.weight_sender import DetourJob
from rl_server.runs.active_run import ActiveRun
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
"""This is less than the listener's time limit, so that a slow client is told why it is refused."""
_READ_AHEAD_BYTES = 256 << 10
"""Each time this much has been read, reading waits for the uploads in it, so that they cannot pile up."""
_CLOSE_S = 5.0
_NORMAL_CLOSES, _POLICY_VIOLATION, _SERVER_STOPS = (1000, 1001), 1008, 1012
_MAX_CLOSE_REASON_BYTES = 123
_MAX_LISTED_REASON = 200
_BROKEN = "Its connection broke: its game crashed or was killed, or its link was cut."


class State(enum.Enum):
    """A connection goes from `AWAITING_HELLO` either to `PROBING`, or through `JOINING` to `PLAYING`."""

    AWAITING_HELLO = enum.auto()
    PROBING = enum.auto()
    """The client is `rl-client doctor`, which measures the link and joins no policy."""
    JOINING = enum.auto()
    """The client's token is valid, and its policy may still be being built."""
    PLAYING = enum.auto()


class Connection:
    """The I/O for one WebSocket. The event loop owns it."""

    def __init__(self, websocket: WebSocket, socket: AcceptedSocket, app: AppState) -> None:
        self._websocket, self._socket, self._app = websocket, socket, app
        self._state, self._name = State.AWAITING_HELLO, ""
        self._health = app.manager.monitor
        """Where a crash is reported: the server's health, and its policy's once it has one."""
        self._uplink = ClientUplink(app.uplink)
        self._reader = wire.Reader(MAX_HELLO_BYTES)
        self._may_send = asyncio.Event()
        """Set whenever the session may have something new to send."""
        self._replaced = asyncio.Event()
        self._uploads: asyncio.Queue[Upload] = asyncio.Queue()
        """The uploads that have been read, but not yet counted."""
        self._paused = asyncio.Event()
        """Set while reading waits for earlier uploads."""
        self._bytes_sent = self._bytes_received = 0
        self._why_lost: str | None = None
        """How the connection ended, unless the client closed it or the server is stopping."""
        self._was_dismissed = False
        """Whether it ended because the admin reset or deleted its policy."""

    async def serve(self) -> None:
        """Returns when the connection has ended."""
        with contextlib.suppress(WebSocketDisconnect):
            await self._websocket.accept()
            try:
                hello = await self._authenticate()
                self._state = State.PROBING if hello.probing else State.JOINING
                work = self._answer_probes() if hello.probing else self._play(hello)
                await _first_of(work, self._watch(hello), self._send_keepalives(hello))
            except ProtocolError as error:
                await self._refuse(Refusal("malformed", str(error)))
            except RefusedError as error:
                await self._refuse(Refusal(error.code, str(error)))
            except WebSocketDisconnect:
                raise
            except Exception as error:
                self._health.report_crash("a connection", error)
                await self._refuse(Refusal("internal", "the server failed; its log has the cause"))
            finally:
                self._app.listener.end_session(self._socket)
                self._list_if_lost()

    def status(self) -> status.Client:
        """Call it only while the state is `PLAYING`."""
        client = self._session.status(self._socket.peer_host, self._bytes_sent, self._bytes_received)
        trouble = self._monitor.trouble()
        return client.model_copy(update={"trouble": trouble}) if trouble else client

    def replace(self) -> None:
        """Ends this connection, because the same client has opened another."""
        self._replaced.set()

    async def _authenticate(self) -> Hello:
        app = self._app
        try:
            hello = await asyncio.wait_for(self._read(), _HELLO_S)
        except asyncio.TimeoutError:
            raise ProtocolError(f"no hello within {_HELLO_S:.0f} s") from None
        if not isinstance(hello, Hello):
            raise ProtocolError("the first message must be a hello")
        if not app.auth.may_play(hello.token.encode()):
            raise RefusedError("token", "the token is wrong or revoked; use the link that the server printed")
        if len(hello.client) != 16:
            raise ProtocolError("hello.client must be 16 bytes")
        if app.listener.sessions >= app.max_clients and hello.client not in app.clients:
            raise RefusedError("busy", f"the server has {app.max_clients} clients, which is its max_clients")
        app.listener.begin_session(self._socket)
        self._name, self._uplink.asked_bps = hello.name[:MAX_NAME_LENGTH], hello.max_download_bps
        self._reader.max_bytes = MAX_MESSAGE_BYTES
        # The handshake is charged only now, so that connections without a token cannot use up the caps.
        self._uplink.charge(app.uplink.pacer.handshake_bytes)
        return hello

    async def _play(self, hello: Hello) -> None:
        self._app.auth.require_policy(hello.token.encode(), hello.policy)
        player = self._app.auth.player(hello.token.encode())
        clients, active = self._app.clients, await self._app.manager.run_for(hello, player)
        self._health = active.run.health
        session = self._session = Session(hello, active.run, len(clients))
        socket, paused = self._socket, self._paused  # A reference to `self` would make a cycle.
        self._monitor = ClientMonitor(
            session, lambda: None if paused.is_set() else socket.bytes_read, pulses=hello.pulses
        )
        self._state = State.PLAYING
        # A client that reconnects has abandoned its old connection, which this side may not have noticed.
        if earlier := clients.get(session.client):
            earlier.replace()
        clients[session.client] = self
        self._app.lost_clients.note_joined(self.status())
        active.run.stats.detector.clients.add(self._monitor)
        active.subscribers.add(self._may_send)
        _log.info("%r joined policy %r", session.name, active.run.name)
        try:
            await _first_of(
                active.refuse_when_stopped(),
                self._receive(session, active),
                self._process_uploads(session, active),
                self._send(session),
                self._replaced.wait(),
            )
        finally:
            self._was_dismissed = active.refusal is not None
            active.subscribers.remove(self._may_send)
            active.run.stats.detector.clients.remove(self._monitor)
            session.close(replaced=self._replaced.is_set())
            if not self._replaced.is_set():
                del clients[session.client]
                _log.info("%r left", session.name)

    def _list_if_lost(self) -> None:
        is_gone = self._state is State.PLAYING and self._session.client not in self._app.clients
        if is_gone and self._why_lost and not self._was_dismissed:
            who = self.status().model_dump(include={"id", "name", "address", "policy"})
            lost = status.LostClient(**who, lost_at=int(time.time()), explanation=self._why_lost)
            self._app.lost_clients.listed.append(lost)

    async def _receive(self, session: Session, active: ActiveRun) -> None:
        """Reads on while earlier uploads wait for a worker thread.

        Otherwise a slow disk would hold back the client's receipts, and what a closing game had sent would be
        lost in the socket's buffer.
        """
        next_pause = _READ_AHEAD_BYTES
        try:
            while True:
                message = await self._read()
                if isinstance(message, Upload):
                    self._uploads.put_nowait(message)
                else:
                    session.receive(message)
                    self._uplink.asked_bps = session.max_download_bps
                    self._may_send.set()
                    active.notify_if_news()
                if self._bytes_received > next_pause:
                    await self._wait_for_uploads()
                    next_pause = self._bytes_received + _READ_AHEAD_BYTES
                # A message that has already arrived is read without a wait, so a flood would starve the loop.
                await asyncio.sleep(0)
        except (WebSocketDisconnect, ProtocolError):
            await self._wait_for_uploads()
            raise

    async def _wait_for_uploads(self) -> None:
        self._paused.set()
        await self._uploads.join()
        self._paused.clear()

    async def _process_uploads(self, session: Session, active: ActiveRun) -> None:
        workers = self._app.workers
        while True:
            if job := session.receive(await self._uploads.get()):
                thread = workers.demonstrations if job.writes_to_disk else workers.uploads
                result = await asyncio.wrap_future(thread.submit(job.run))
                session.uploads.finish(job, result, time.monotonic())
                active.notify_upload()
            self._uploads.task_done()
            self._may_send.set()

    async def _send(self, session: Session) -> None:
        with contextlib.suppress(WebSocketDisconnect):
            while True:
                self._may_send.clear()
                while (message := session.next_message()) is not None:
                    if isinstance(message, DetourJob):
                        encoded = await asyncio.wrap_future(self._app.workers.detours.submit(message.encode))
                        message = session.weights.finish_detour(message, encoded)
                    data = wire.encode(message)
                    session.before_write(message, len(data), time.monotonic(), self._uplink.cap_bps)
                    await self._write_paced(data, catching_up=session.is_catching_up(message))
                    session.after_write(time.monotonic())
                await self._may_send.wait()
        # Sending fails once the client has closed, but its last uploads may still be unread. So it is left to
        # `_receive` to end the connection, when it comes to the close.
        await asyncio.Event().wait()

    async def _answer_probes(self) -> None:
        """Answers keep to the caps and have a low priority, so that a measurement does not harm training."""
        probe: Message = Probe()
        while True:
            if not isinstance(probe, Probe) or probe.wanted > MAX_PROBE_BYTES:
                raise ProtocolError(f"only probes may follow, each for at most {MAX_PROBE_BYTES:,} bytes")
            # The padding is random, because something on the way might compress zeros.
            answer = Probe(padding=os.urandom(probe.wanted), cap_bps=self._uplink.cap_bps)
            await self._write_paced(wire.encode(answer), catching_up=True)
            probe = await self._read()

    async def _watch(self, hello: Hello) -> None:
        """Raises when the client's token is revoked or limited, or its link is dead."""
        idle = keepalive.IdleCounter()
        while True:
            await asyncio.sleep(keepalive.TICK_S)
            if not self._app.auth.may_play(hello.token.encode()):
                raise RefusedError("token", "the token has been revoked")
            if not hello.probing:
                self._app.auth.require_policy(hello.token.encode(), hello.policy)
            if self._state is not State.PLAYING:
                if self._socket.fileno() < 0:  # While a policy is built, no read would notice the close.
                    raise WebSocketDisconnect
            elif self._paused.is_set() or not hello.pulses:
                continue  # Silence means nothing then.
            elif idle.tick(self._socket.bytes_read) >= keepalive.DEAD_TICKS:
                silent_s = keepalive.DEAD_TICKS * keepalive.TICK_S
                _log.warning("%r has been silent for %.0f s", self._name, silent_s)
                self._why_lost = f"It was dropped after being silent for {silent_s:.0f} s: {SILENT_CAUSES}."
                self._socket.abort()
                raise WebSocketDisconnect

    async def _send_keepalives(self, hello: Hello) -> None:
        """A keepalive skips the uplink's queue, where many clients could delay it past the client's limit."""
        idle, frame = keepalive.IdleCounter(), wire.encode(Pulse())
        while True:
            await asyncio.sleep(keepalive.TICK_S)
            if hello.pulses and idle.tick(self._bytes_sent) >= keepalive.KEEPALIVE_TICKS:
                self._uplink.charge(len(frame))
                with contextlib.suppress(WebSocketDisconnect):
                    await self._write_now(frame)

    async def _read(self) -> Message:
        """Returns the next whole message that is not a keepalive."""
        while True:
            event = await self._websocket.receive()
            if event["type"] == "websocket.disconnect":
                if event["code"] not in (*_NORMAL_CLOSES, _SERVER_STOPS):
                    self._why_lost = self._why_lost or _BROKEN
                raise WebSocketDisconnect(event["code"])
            frame = event["text"] if event.get("bytes") is None else event["bytes"]
            self._bytes_received += len(frame)
            message = self._reader.read(frame)
            if message is not None and not isinstance(message, Pulse):
                return message

    async def _write_paced(self, data: bytes, *, catching_up: bool) -> None:
        for frame in wire.frames(data, self._uplink.frame_bytes):
            await self._uplink.wait_to_send(len(frame), catching_up=catching_up)
            await self._write_now(frame)

    async def _write_now(self, frame: bytes) -> None:
        try:
            await self._websocket.send_bytes(frame)
        except RuntimeError as error:  # This is how Starlette and uvicorn report a send after the close.
            raise WebSocketDisconnect from error
        self._bytes_sent += len(frame)

    async def _refuse(self, refusal: Refusal) -> None:
        log = logging.getLogger(logs.UNAUTHENTICATED) if self._state is State.AWAITING_HELLO else _log
        log.warning("Closing the connection of %r: %r", self._name or self._socket.peer_host, refusal.reason)
        self._why_lost = f"The server closed its connection: {refusal.printable[:_MAX_LISTED_REASON]}."
        short = refusal.reason.encode("ascii", "replace")[:_MAX_CLOSE_REASON_BYTES].decode()
        with contextlib.suppress(asyncio.TimeoutError, RuntimeError):
            # A refusal is never cut into parts, because it may interrupt a message that is.
            await asyncio.wait_for(self._write_now(wire.encode(refusal)), _CLOSE_S)
            await asyncio.wait_for(self._websocket.close(_POLICY_VIOLATION, short), _CLOSE_S)


async def _first_of(*work: Coroutine[Any, Any, object]) -> None:
    """Runs the coroutines until one returns or raises, does the same, and cancels the others."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        # A failed task holds its exception, whose traceback holds this frame. That cycle would keep the whole
        # connection alive until a full garbage collection, and make that collection long.
        del tasks, task
