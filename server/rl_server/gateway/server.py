"""The FastAPI application, and the uvicorn server that runs it."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from functools import partial
from importlib.metadata import version
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.exceptions import InvalidState

from rl_server.gateway.http import api, pages
from rl_server.gateway.state import AppState
from rl_server.gateway.ws.connection import MAX_MESSAGE_BYTES, Connection
from rl_server.runs import watchdog
from rl_server.runs.workers import Workers
from rl_shared.errors import Error

BackgroundTask = Callable[[], Coroutine[Any, Any, None]]
"""A coroutine function that runs on the event loop for as long as the server does, and again if it fails."""

_HTTP_KEEP_ALIVE_S = 55
"""The dashboard keeps its connection between polls, because a TLS handshake costs as much as a poll."""


def build_app(state: AppState, background: dict[str, BackgroundTask]) -> FastAPI:
    manager = state.manager

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        monitor, disk = manager.monitor, Workers("files", threads=None)
        asyncio.get_running_loop().set_default_executor(disk)
        hangs = partial(watchdog.watch_for_hangs, [disk, *state.workers.all], monitor)
        work = background | {"watching for hangs": hangs}
        with watchdog.reporting_uncaught(monitor):
            manager.open()
            tasks = [asyncio.create_task(monitor.supervise(name, task)) for name, task in work.items()]
            yield
            for task in tasks:
                task.cancel()
            state.workers.close()
            await manager.close()

    about = "Every route but /healthz needs the header 'Authorization: Bearer TOKEN', with the admin's token."
    app = FastAPI(
        title="rl-server",
        description=about,
        version=version("rl-client"),
        lifespan=lifespan,
        openapi_url=None,
    )
    app.add_middleware(GZipMiddleware, minimum_size=200, compresslevel=6)

    @app.get("/healthz", responses={503: {"description": "A policy cannot train. `fault` names the kind."}})
    async def health(response: Response) -> dict[str, str]:
        """200 once clients can join, and 503 while a policy cannot train."""
        # The listener would close a kept connection that never shows a token, perhaps during a later check.
        response.headers["Connection"] = "close"
        if (worst := manager.health()).can_train:
            return {"status": "ok"}
        response.status_code = 503
        return {"status": "a policy cannot train; /api/status has the cause", "fault": worst.name.lower()}

    @app.exception_handler(Error)
    async def server_error(_: Request, error: Error) -> Response:
        return JSONResponse({"detail": str(error)}, 503)

    @app.exception_handler(RequestValidationError)
    async def invalid_request(_: Request, invalid: RequestValidationError) -> Response:
        if isinstance(invalid.body, bytes):
            return JSONResponse(
                {"detail": "send JSON, with the header 'Content-Type: application/json'"}, 422
            )
        problems = (
            f"{each['loc'][-1]}: {each['msg'].removeprefix('Value error, ')}" for each in invalid.errors()
        )
        return JSONResponse({"detail": "; ".join(problems).encode(errors="replace").decode()}, 422)

    app.include_router(api.routes(state))
    app.include_router(pages.routes(state))
    return app


def _with_games(http_app: FastAPI, state: AppState) -> ASGIApp:
    """Sends games' WebSockets straight to a `Connection`, and everything else to FastAPI.

    FastAPI's middleware does nothing for a WebSocket, and would slow every connect and disconnect.
    """

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # A proxy that takes its path off without the final slash, and puts its own there, leaves two.
        if scope.get("path", "").startswith("//"):
            scope["path"] = scope["path"][1:]
        if scope["type"] != "websocket" or scope["path"] != "/":
            await http_app(scope, receive, send)
        elif socket := state.listener.socket_for(scope):
            await Connection(WebSocket(scope, receive, send), socket, state).serve()

    return app


class _WebSockets(WebSocketsSansIOProtocol):
    def shutdown(self) -> None:
        # uvicorn raises here for a client that has closed its WebSocket but not yet its TLS connection. That
        # would end the shutdown before the last checkpoint.
        with contextlib.suppress(InvalidState):
            super().shutdown()


class Server(uvicorn.Server):
    """Serves the application on the listener. The thread that runs it becomes the event loop."""

    def __init__(self, state: AppState, tls: ssl.SSLContext | None) -> None:
        self.background: dict[str, BackgroundTask] = {
            "closing connections without a token": state.listener.evict_expired,
            "sampling the bottleneck": state.manager.sample_bottlenecks,
        }
        """Each task by the name that its errors are reported under."""
        config = uvicorn.Config(
            _with_games(build_app(state, self.background), state),
            # The listener needs asyncio's own loop, which calls its sockets' methods, and the real addresses.
            loop="asyncio",
            proxy_headers=False,
            ws=_WebSockets,
            ws_max_size=MAX_MESSAGE_BYTES,
            # Deflate gains nothing on zstd, and would decompress unauthenticated data.
            ws_per_message_deflate=False,
            ws_ping_interval=None,  # The protocol has its own keepalive.
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=_HTTP_KEEP_ALIVE_S,
            timeout_graceful_shutdown=2,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)
        self.state = state

    def run_until_stopped(self) -> None:
        self.run([self.state.listener])

    def stop(self) -> None:
        """Makes `run_until_stopped` write the checkpoints and return. A signal handler may call it."""
        self.should_exit = True

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Leaves signals to the caller. uvicorn's own handler prints a traceback at a second Ctrl+C."""
        yield
