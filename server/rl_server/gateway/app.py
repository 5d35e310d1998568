"""The routes, and the web server that answers them."""

import contextlib
from collections.abc import AsyncIterator
from typing import Annotated, Any

import uvicorn
from fastapi import Depends, FastAPI, Header, HTTPException, Response, WebSocket

from rl_server.gateway.auth import Auth
from rl_server.gateway.connection import MAX_MESSAGE_BYTES, Connection
from rl_server.gateway.pacing import Uplink
from rl_server.hub import Hub
from rl_server.settings import Rate, Section


class Limits(Section):
    """A rate sets a cap, null lifts it, and a key that is left out stays as it is."""

    max_upload: Rate | None = None
    max_upload_per_client: Rate | None = None


def build_app(hub: Hub, auth: Auth, uplink: Uplink) -> FastAPI:
    present: dict[bytes, Connection] = {}

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        hub.open()
        yield
        await hub.close()

    async def admin(authorization: Annotated[str, Header()] = "") -> None:
        if not auth.accepts_header(authorization):
            raise HTTPException(
                401, "send the header 'Authorization: Bearer TOKEN'", {"WWW-Authenticate": "Bearer"}
            )

    def limits() -> dict[str, int | None]:
        return {"max_upload_bps": uplink.pacer.bps, "max_upload_per_client_bps": uplink.per_client_bps}

    app = FastAPI(lifespan=lifespan, openapi_url=None)

    # Every route is async, which keeps it on the event loop that owns the state.
    @app.get("/healthz")
    async def health(response: Response) -> dict[str, str]:
        if hub.is_healthy():
            return {"status": "ok"}
        response.status_code = 503
        return {"status": "a policy cannot train; /api/status has the cause"}

    @app.get("/api/status", dependencies=[Depends(admin)])
    async def status() -> dict[str, Any]:
        return {
            "policies": {name: run.status() for name, run in hub.runs.items()},
            "clients": [connection.status() for connection in present.values()],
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
        await Connection(socket, hub, auth, uplink, present).serve()

    return app


def build_server(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        ws="websockets-sansio",
        ws_max_size=MAX_MESSAGE_BYTES,
        # Deflate is wasted on zstd, and a ping would wait behind data on a slow link and be taken for dead.
        ws_per_message_deflate=False,
        ws_ping_interval=None,
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=2,
    )
    return uvicorn.Server(config)
