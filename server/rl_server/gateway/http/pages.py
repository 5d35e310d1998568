"""The dashboard's pages and sign-in. Links are relative, so they also work under a reverse proxy's path."""

import time
from pathlib import Path
from urllib.parse import parse_qs

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles

from rl_server.gateway.http.admin_guard import AdminGuard
from rl_server.gateway.state import AppState

_STATIC = Path(__file__).parent / "static"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}
_SIGNED_IN_S = 7 * 86_400


def routes(state: AppState) -> APIRouter:
    router, guard, files = (
        APIRouter(include_in_schema=False),
        AdminGuard(state),
        StaticFiles(directory=_STATIC),
    )
    pages = {name: (_STATIC / f"{name}.html").read_text("utf-8") for name in ("dashboard", "docs", "sign-in")}

    def sign_in_form(problem: str = "") -> Response:
        page = pages["sign-in"].replace("<!--problem-->", problem)
        return HTMLResponse(page, 401, _HEADERS | {"WWW-Authenticate": "Bearer"})

    @router.get("/")
    async def dashboard(request: Request) -> Response:
        return HTMLResponse(pages["dashboard"], headers=_HEADERS) if guard.admits(request) else sign_in_form()

    @router.get("/docs")
    async def docs(request: Request) -> Response:
        return HTMLResponse(pages["docs"], headers=_HEADERS) if guard.admits(request) else sign_in_form()

    @router.post("/")
    @router.post("/docs")
    async def sign_in(request: Request) -> Response:
        token = parse_qs((await request.body()).decode("latin-1")).get("token", [""])[0].strip().encode()
        if not state.auth.is_admin(token):
            whose = "a player's token" if state.auth.may_play(token) else "not a token of this server"
            return sign_in_form(f"That is {whose}. Use the admin's.")
        response = RedirectResponse(f".{request.url.path}", 303)
        secure = "https" in (request.url.scheme, request.headers.get("X-Forwarded-Proto"))
        cookie = state.auth.cookie_name, state.auth.cookie(int(time.time()) + _SIGNED_IN_S)
        response.set_cookie(*cookie, _SIGNED_IN_S, httponly=True, secure=secure, samesite="strict")
        return response

    @router.post("/sign-out")
    async def sign_out() -> Response:
        response = RedirectResponse("./", 303)
        response.delete_cookie(state.auth.cookie_name)
        return response

    @router.get("/static/{name}", dependencies=[Depends(guard)])
    async def static(name: str, request: Request) -> Response:
        response = await files.get_response(name, request.scope)
        response.headers.update(_HEADERS)
        return response

    @router.get("/openapi.json", dependencies=[Depends(guard)])
    async def openapi(request: Request) -> object:
        return request.app.openapi()

    return router
