"""The admin's routes. Each is async, so that FastAPI runs it on the event loop, which owns the state."""

import asyncio
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from rl_server.gateway.http import episode_api, policy_api, prometheus, schemas
from rl_server.gateway.http.admin_guard import AdminGuard
from rl_server.gateway.http.paced import paced_response
from rl_server.gateway.state import AppState
from rl_server.runs import management
from rl_server.runs.active_run import ActiveRun
from rl_server.runs.past_versions import NoSuchVersionError
from rl_server.status import League, Lesson, Limits, LostClient, Status
from rl_shared.errors import InputError
from rl_shared.protocol.messages import DEFAULT_POLICY

_BINARY = "application/octet-stream"


def routes(state: AppState) -> APIRouter:
    failure: dict[str, Any] = {"model": schemas.Failure, "description": "It did not work."}
    router = APIRouter(dependencies=[Depends(AdminGuard(state))], responses={"4XX": failure, "5XX": failure})
    uplink = state.uplink

    async def named(
        policy: Annotated[str, Query(description="The policy's name.")] = DEFAULT_POLICY,
    ) -> ActiveRun:
        try:
            return management.find(state.manager, policy)
        except management.NoSuchPolicyError as error:
            raise HTTPException(404, str(error)) from None

    Named = Annotated[ActiveRun, Depends(named)]

    @router.get("/api/status")
    async def status() -> Status:
        """Every policy, client and learner, and the caps."""
        return state.status()

    @router.get("/api/history")
    async def history(
        active: Named,
        since: Annotated[
            int, Query(ge=0, lt=1 << 63, description="Leaves out the points before this many steps.")
        ] = 0,
    ) -> schemas.History:
        """A policy's figures over its whole run, in at most 256 points."""
        steps, series = await asyncio.to_thread(active.metrics_logger.curves.read, since)
        lessons = [schemas.LessonStart(**asdict(each)) for each in active.run.curriculum.changes]
        return schemas.History(steps=steps, series=series, lessons=lessons)

    @router.get("/api/league")
    async def league(active: Named) -> League:
        """The past versions that a policy meets in self-play, and their ratings."""
        return active.run.league.status()

    @router.patch("/api/lesson")
    async def change_lesson(active: Named, wanted: schemas.NewLesson) -> Lesson | None:
        """Moves a policy's games to another lesson of its curriculum."""
        try:
            active.run.begin_lesson(wanted.number)
        except InputError as error:
            raise HTTPException(422, str(error)) from None
        active.notify_if_news()
        return active.run.curriculum.status()

    @router.patch("/api/limits")
    async def change_limits(wanted: schemas.NewLimits) -> Limits:
        """Changes the bandwidth caps, until the server stops."""
        if "max_upload" in wanted.model_fields_set:
            uplink.pacer.bps = wanted.max_upload
        if "max_upload_per_client" in wanted.model_fields_set:
            uplink.per_client_bps = wanted.max_upload_per_client
        return state.limits()

    @router.delete("/api/lost-clients")
    async def forget_lost_clients(active: Named) -> list[LostClient]:
        """Takes a policy's lost clients off the status, and returns them."""
        return state.lost_clients.forget(active.run.name)

    @router.patch("/api/training")
    async def pause(active: Named, wanted: schemas.Training) -> schemas.Training:
        """Pauses or resumes a policy's training, until the server stops. Games play on."""
        active.training_loop.pause(wanted.paused)
        return wanted

    @router.delete("/api/replay")
    async def clear_stored_play(active: Named) -> schemas.Cleared:
        """Deletes a policy's stored play, as after a change to the game. What it has learned stays."""
        return schemas.Cleared(steps=await active.clear_stored_play())

    @router.post("/api/checkpoint")
    async def save_checkpoint(active: Named) -> schemas.Saved:
        """Answers once a checkpoint is on disk, after any update that is under way."""
        try:
            return schemas.Saved(
                version=await asyncio.wait_for(active.training_loop.request_checkpoint(), policy_api.ANSWER_S)
            )
        except asyncio.TimeoutError:
            raise HTTPException(504, "an update is still under way; the checkpoint will follow it") from None

    @router.get("/api/export", response_class=Response, responses={200: {"content": {_BINARY: {}}}})
    async def export(
        request: Request,
        active: Named,
        best: Annotated[bool, Query(description="The best rated or evaluated version.")] = False,
        version: Annotated[str | None, Query(description="One that /api/policies lists.")] = None,
    ) -> Response:
        """A policy as one ONNX file. It is sent under the caps, after the games' deltas."""
        if best and version is not None:
            raise HTTPException(422, "ask for either best or a version")
        wanted = "best" if best else None if version is None else policy_api.parse_version(version)
        try:
            if isinstance(wanted, int):
                data = await active.versions.export(wanted)
            else:
                data = await asyncio.to_thread(
                    (active.files.best if wanted else active.files.latest).read_bytes
                )
        except NoSuchVersionError as error:
            raise HTTPException(404, str(error)) from None
        except FileNotFoundError:
            why = "no version has been evaluated" if wanted else "the policy is not on disk"
            raise HTTPException(404, f"{why} yet") from None
        name = active.files.folder.name + ("" if wanted is None else f"-{wanted}")
        headers = {"Content-Disposition": f'attachment; filename="{name}.onnx"'}
        return paced_response(state, request, data, _BINARY, headers)

    episode_api.add_routes(router, state, named)
    policy_api.add_routes(router, state)

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def prometheus_metrics() -> Response:
        """The status, for Prometheus."""
        journalled = {name: each.run.journalled for name, each in state.manager.runs.items()}
        page = await asyncio.to_thread(prometheus.page, state.status(), journalled)
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    return router
