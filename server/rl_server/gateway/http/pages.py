"""The dashboard's pages and sign-in. Links are relative, so they also work under a reverse proxy's path."""

import asyncio
import base64
import hashlib
import logging
import time
from pathlib import Path
from urllib.parse import parse_qs

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles

from rl_server.gateway.auth import SIGNED_IN_S
from rl_server.gateway.http.admin_guard import AdminGuard
from rl_server.gateway.state import AppState
from rl_server.storage.data_folder import StorageError

_log = logging.getLogger(__name__)

_STATIC = Path(__file__).parent / "static"
_ADD_FINAL_SLASH = (
    'if (!location.pathname.endsWith("/")) location.replace(location.pathname + "/" + location.hash)'
)
"""Relative links leave a proxy's path unless it ends in a slash, and only the browser knows whether it does.

The script is inline, because the link to a script file would be one of those links.
"""
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_ADD_FINAL_SLASH.encode()).digest()).decode()
_HEADERS = {
    "Content-Security-Policy": f"default-src 'self'; script-src 'self' 'sha256-{_SCRIPT_HASH}'; "
    "style-src 'self' 'unsafe-inline'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def routes(state: AppState) -> APIRouter:
    router, guard, files = (
        APIRouter(include_in_schema=False),
        AdminGuard(state),
        StaticFiles(directory=_STATIC),
    )
    pages = {name: (_STATIC / f"{name}.html").read_text("utf-8") for name in ("dashboard", "docs", "sign-in")}

    def html(name: str, request: Request) -> str:
        script = f"<script>{_ADD_FINAL_SLASH}</script>" if request.url.path == "/" else ""
        return pages[name].replace("<!--final slash-->", script)

    def sign_in_form(request: Request, problem: str = "") -> Response:
        page = html("sign-in", request).replace("<!--problem-->", problem)
        return HTMLResponse(page, 401, _HEADERS | {"WWW-Authenticate": "Bearer"})

    def admins_page(name: str, request: Request) -> Response:
        if not guard.admits(request):
            return sign_in_form(request)
        return HTMLResponse(html(name, request), headers=_HEADERS)

    @router.get("/")
    async def dashboard(request: Request) -> Response:
        return admins_page("dashboard", request)

    @router.get("/docs")
    async def docs(request: Request) -> Response:
        return admins_page("docs", request)

    @router.post("/")
    @router.post("/docs")
    async def sign_in(request: Request) -> Response:
        token = parse_qs((await request.body()).decode("latin-1")).get("token", [""])[0].strip().encode()
        if not state.auth.is_admin(token):
            whose = "a player's token" if state.auth.may_play(token) else "not a token of this server"
            return sign_in_form(request, f"That is {whose}. Use the admin's.")
        response = RedirectResponse(f".{request.url.path}", 303)
        secure = "https" in (request.url.scheme, request.headers.get("X-Forwarded-Proto"))
        cookie = state.auth.cookie_name, state.auth.cookie(int(time.time()) + SIGNED_IN_S)
        response.set_cookie(*cookie, SIGNED_IN_S, httponly=True, secure=secure, samesite="strict")
        return response

    @router.post("/sign-out")
    async def sign_out(request: Request) -> Response:
        response: Response = RedirectResponse("./", 303)
        cookie = request.cookies.get(state.auth.cookie_name, "")
        try:
            await asyncio.to_thread(state.auth.sign_out, cookie, time.time())
        except StorageError as error:
            problem = (
                f"This browser is signed out, but a copy of its cookie would work again after a restart: "
                f"{error}. Changing the admin's token prevents that."
            )
            _log.error("%s", problem)
            response = PlainTextResponse(problem, 503)
        response.delete_cookie(state.auth.cookie_name)
        return response

    @router.get("/api/ping", dependencies=[Depends(guard)])
    async def ping() -> Response:
        """The cheapest answer that shows the dashboard that the server is still there."""
        return Response(status_code=204)

    @router.get("/static/{name}", dependencies=[Depends(guard)])
    async def static(name: str, request: Request) -> Response:
        response = await files.get_response(name, request.scope)
        response.headers.update(_HEADERS)
        return response

    @router.get("/openapi.json", dependencies=[Depends(guard)])
    async def openapi(request: Request) -> object:
        return request.app.openapi()

    return router
