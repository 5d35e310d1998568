"""Recognises the admin: a program by its bearer token, and a browser by the cookie from signing in."""

import time

from fastapi import HTTPException, Request, Security
from fastapi.security import HTTPBearer

from rl_server.gateway.auth import bearer
from rl_server.gateway.state import AppState

_DOCUMENTED = Security(HTTPBearer(scheme_name="admin", description="The admin's token.", auto_error=False))


class AdminGuard:
    """A FastAPI dependency that lets only the admin through. The event loop owns it."""

    def __init__(self, state: AppState) -> None:
        self._auth, self._listener = state.auth, state.listener

    async def __call__(self, request: Request, _: object = _DOCUMENTED) -> None:
        if self.admits(request):
            return
        if self._auth.may_play(_token(request)):
            raise HTTPException(403, "this is a player's token, and only the admin's may do this")
        advice = "send the header 'Authorization: Bearer TOKEN'"
        raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})

    def admits(self, request: Request) -> bool:
        # Against CSRF: another site can make a browser send the cookie, but not a custom header.
        intended = request.method == "GET" or "X-Dashboard" in request.headers
        signed_in = self._auth.is_cookie(request.cookies.get(self._auth.cookie_name, ""), time.time())
        admitted = (intended and signed_in) or self._auth.is_admin(_token(request))
        if admitted and (socket := self._listener.socket_for(request.scope)):
            self._listener.restart_limits(socket)
        return admitted


def _token(request: Request) -> bytes:
    return bearer(request.headers.get("Authorization", ""))
