"""The application, and the web server that runs it."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import AsyncIterator, Callable, Coroutine
from importlib.metadata import version
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import JSONResponse
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.exceptions import InvalidState

from rl_server.gateway.http import api, pages
from rl_server.gateway.state import AppState
from rl_server.gateway.ws.connection import MAX_MESSAGE_BYTES, Connection
from rl_shared.errors import Error

_log = logging.getLogger(__name__)

Chore = Callable[[], Coroutine[Any, Any, None]]
"""It runs on the event loop for as long as the server does."""

_IDLE_S = 55
"""So that the dashboard keeps its connection between polls. A TLS handshake costs as much as a poll."""


def build_app(state: AppState, chores: list[Chore]) -> FastAPI:
    manager = state.manager

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        manager.open()
        tasks = [asyncio.create_task(_reported(chore)) for chore in chores]
        yield
        for task in tasks:
            task.cancel()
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

    @app.get("/healthz", responses={503: {"description": "A policy cannot train."}})
    async def health(response: Response) -> dict[str, str]:
        """200 once clients can join, and 503 while a policy cannot train."""
        response.headers["Connection"] = "close"  # Or the door would cut a prober off, perhaps in mid-probe.
        if manager.is_healthy():
            return {"status": "ok"}
        response.status_code = 503
        return {"status": "a policy cannot train; /api/status has the cause"}

    @app.websocket("/")
    async def play(socket: WebSocket) -> None:
        if line := state.listener.line(socket.scope):
            await Connection(socket, line, state).serve()

    @app.exception_handler(Error)
    async def fault(_: Request, error: Error) -> Response:
        return JSONResponse({"detail": str(error)}, 503)

    @app.exception_handler(RequestValidationError)
    async def mistake(_: Request, invalid: RequestValidationError) -> Response:
        if isinstance(invalid.body, bytes):
            return JSONResponse(
                {"detail": "send JSON, with the header 'Content-Type: application/json'"}, 422
            )
        said = (
            f"{each['loc'][-1]}: {each['msg'].removeprefix('Value error, ')}" for each in invalid.errors()
        )
        return JSONResponse({"detail": "; ".join(said).encode(errors="replace").decode()}, 422)

    app.include_router(api.routes(state))
    app.include_router(pages.routes(state))
    return app


async def _reported(chore: Chore) -> None:
    try:
        await chore()
    except Exception:
        _log.exception("A background task has stopped")


class _WebSockets(WebSocketsSansIOProtocol):
    def shutdown(self) -> None:
        # It raises for a client that has said goodbye but not yet left TLS, and then nothing would be saved.
        with contextlib.suppress(InvalidState):
            super().shutdown()


class Server(uvicorn.Server):
    def __init__(self, state: AppState, tls: ssl.SSLContext | None) -> None:
        self.chores: list[Chore] = [state.listener.sweep, state.manager.watch]
        config = uvicorn.Config(
            build_app(state, self.chores),
            # The door needs the loop to read through its sockets, and to see the addresses that they have.
            loop="asyncio",
            proxy_headers=False,
            ws=_WebSockets,
            ws_max_size=MAX_MESSAGE_BYTES,
            # Deflate is wasted on zstd, and would unpack a stranger's bytes. Pulses take the place of pings.
            ws_per_message_deflate=False,
            ws_ping_interval=None,
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=_IDLE_S,
            timeout_graceful_shutdown=2,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)
        self.state = state

    def run_until_stopped(self) -> None:
        self.run([self.state.listener])
