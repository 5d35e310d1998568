"""Sends a large answer under the bandwidth caps, after the games' deltas."""

from collections.abc import AsyncIterator, Mapping

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from rl_server.gateway.listener import AcceptedSocket
from rl_server.gateway.state import AppState
from rl_server.gateway.uplink import ClientUplink


def paced_response(
    state: AppState, request: Request, data: bytes, media_type: str, headers: Mapping[str, str] | None = None
) -> Response:
    """It may take longer than the listener allows a request, so its connection serves no other."""
    if (socket := state.listener.socket_for(request.scope)) is None:
        return Response()
    state.listener.lift_limits(socket)
    own = {"Content-Length": str(len(data)), "Content-Encoding": "identity", "Connection": "close"}
    chunks = _chunks(data, ClientUplink(state.uplink), socket)
    return StreamingResponse(chunks, headers={**own, **(headers or {})}, media_type=media_type)


async def _chunks(data: bytes, uplink: ClientUplink, socket: AcceptedSocket) -> AsyncIterator[bytes]:
    end = 0
    while chunk := data[end : (end := end + uplink.frame_bytes())]:
        await socket.wait_until_writable()
        await uplink.wait_to_send(len(chunk), catching_up=True)
        yield chunk
