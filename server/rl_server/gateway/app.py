"""The routes, and the web server that answers them."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator
from typing import Annotated, Any

import uvicorn
from fastapi import Depends, FastAPI, Header, HTTPException, Request, Response, WebSocket
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.exceptions import InvalidState

from rl_server.gateway.auth import bearer
from rl_server.gateway.connection import MAX_MESSAGE_BYTES, Connection, House
from rl_server.settings import Rate, Section


class Limits(Section):
    """A rate sets a cap, null lifts it, and a key that is left out stays as it is."""

    max_upload: Rate | None = None
    max_upload_per_client: Rate | None = None


def build_app(house: House) -> FastAPI:
    hub, uplink = house.hub, house.uplink

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        hub.open()
        sweeping = asyncio.create_task(house.door.sweep())
        yield
        sweeping.cancel()
        await hub.close()

    async def admin(request: Request, authorization: Annotated[str, Header()] = "") -> None:
        if house.auth.is_admin(token := bearer(authorization)):
            if line := house.door.line(request.scope):
                house.door.renew(line)
        elif house.auth.may_play(token):
            raise HTTPException(403, "this is a player's token, and only the admin's may do this")
        else:
            raise HTTPException(
                401, "send the header 'Authorization: Bearer TOKEN'", {"WWW-Authenticate": "Bearer"}
            )

    def limits() -> dict[str, int | None]:
        return {"max_upload_bps": uplink.pacer.bps, "max_upload_per_client_bps": uplink.per_client_bps}

    app = FastAPI(lifespan=lifespan, openapi_url=None)

    # Every route is async, which keeps it on the event loop that owns the state.
    @app.get("/healthz")
    async def health(response: Response) -> dict[str, str]:
        response.headers["Connection"] = "close"  # Or the door would cut a prober off, perhaps in mid-probe.
        if hub.is_healthy():
            return {"status": "ok"}
        response.status_code = 503
        return {"status": "a policy cannot train; /api/status has the cause"}

    @app.get("/api/status", dependencies=[Depends(admin)])
    async def status() -> dict[str, Any]:
        return {
            "policies": {name: run.status(hub.problem) for name, run in hub.runs.items()},
            "clients": [connection.status() for connection in house.present.values()],
            "learners": house.learners(),
            "limits": limits(),
        }

    @app.patch("/api/limits", dependencies=[Depends(admin)])
    async def change_limits(wanted: Limits) -> dict[str, int | None]:
        if "max_upload" in wanted.model_fields_set:
            uplink.pacer.bps = wanted.max_upload
        if "max_upload_per_client" in wanted.model_fields_set:
            uplink.per_client_bps = wanted.max_upload_per_client
        return limits()

    @app.websocket("/")
    async def play(socket: WebSocket) -> None:
        if line := house.door.line(socket.scope):
            await Connection(socket, line, house).serve()

    return app


class _WebSockets(WebSocketsSansIOProtocol):
    def shutdown(self) -> None:
        # It raises for a client that has said goodbye but not yet left TLS, and then nothing would be saved.
        with contextlib.suppress(InvalidState):
            super().shutdown()


class Server(uvicorn.Server):
    def __init__(self, house: House, tls: ssl.SSLContext | None) -> None:
        config = uvicorn.Config(
            build_app(house),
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
            timeout_graceful_shutdown=2,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)
        self.house = house

    def run_until_stopped(self) -> None:
        self.run([self.house.door])
