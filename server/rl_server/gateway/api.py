"""The admin's routes. Each is async, which keeps it on the event loop that owns the state."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST

from rl_server.founder import DEFAULT_POLICY
from rl_server.gateway import metrics, schemas
from rl_server.gateway.admin import Guard
from rl_server.gateway.door import Line
from rl_server.gateway.house import House
from rl_server.gateway.pacing import Lane
from rl_server.hub import Staff

_BINARY = "application/octet-stream"
_SAVE_S = 45.0
"""Within the time that the door leaves a request."""


def routes(house: House) -> APIRouter:
    failure: dict[str, Any] = {"model": schemas.Failure, "description": "It did not work."}
    router = APIRouter(dependencies=[Depends(Guard(house))], responses={"4XX": failure, "5XX": failure})
    uplink = house.uplink

    async def named(
        policy: Annotated[str, Query(description="The policy's name.")] = DEFAULT_POLICY,
    ) -> Staff:
        if policy not in house.hub.staff:
            raise HTTPException(404, f"there is no policy {policy!r}; /api/status lists them")
        return house.hub.staff[policy]

    Named = Annotated[Staff, Depends(named)]

    @router.get("/api/status", response_model=schemas.Status)
    async def status() -> Any:
        """Every policy, client and learner, and the caps."""
        return house.status()

    @router.get("/api/history", response_model=schemas.History)
    async def history(
        staff: Named, since: Annotated[int, Query(ge=0, lt=1 << 63, description="The first steps.")] = 0
    ) -> Any:
        """A policy's figures over its whole run, in at most 256 points."""
        steps, series = await asyncio.to_thread(staff.chronicler.curves.read, since)
        return {"steps": steps, "series": series}

    @router.patch("/api/limits", response_model=schemas.Limits)
    async def change_limits(wanted: schemas.NewLimits) -> Any:
        """Changes the bandwidth caps, until the server stops."""
        if "max_upload" in wanted.model_fields_set:
            uplink.pacer.bps = wanted.max_upload
        if "max_upload_per_client" in wanted.model_fields_set:
            uplink.per_client_bps = wanted.max_upload_per_client
        return house.limits()

    @router.patch("/api/training")
    async def pause(staff: Named, wanted: schemas.Training) -> schemas.Training:
        """Pauses or resumes a policy's training, until the server stops. Games play on."""
        staff.coach.pause(wanted.paused)
        return wanted

    @router.post("/api/checkpoint")
    async def save_checkpoint(staff: Named) -> schemas.Saved:
        """Answers once a checkpoint is on disk, after any update that is under way."""
        try:
            return schemas.Saved(version=await asyncio.wait_for(staff.coach.save_soon(), _SAVE_S))
        except asyncio.TimeoutError:
            raise HTTPException(504, "an update is still under way; the checkpoint will follow it") from None

    @router.get("/api/export", response_class=Response, responses={200: {"content": {_BINARY: {}}}})
    async def export(
        request: Request, staff: Named, best: Annotated[bool, Query(description="Not the newest.")] = False
    ) -> Response:
        """A policy as one ONNX file. It is sent under the caps, behind the games' deltas."""
        try:
            data = await asyncio.to_thread((staff.files.best if best else staff.files.latest).read_bytes)
        except FileNotFoundError:
            why = "no version has been evaluated" if best else "the policy is not on disk"
            raise HTTPException(404, f"{why} yet") from None
        if (line := house.door.line(request.scope)) is None:
            return Response()
        house.door.spare(line)
        headers = {
            "Content-Disposition": f'attachment; filename="{staff.files.latest.parent.name}.onnx"',
            "Content-Length": str(len(data)),
            "Content-Encoding": "identity",
            "Connection": "close",
        }
        return StreamingResponse(_paced(data, Lane(uplink), line), headers=headers, media_type=_BINARY)

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def prometheus_metrics() -> Response:
        """The status, for Prometheus."""
        return Response(await asyncio.to_thread(metrics.page, house.status()), media_type=CONTENT_TYPE_LATEST)

    return router


async def _paced(data: bytes, lane: Lane, line: Line) -> AsyncIterator[bytes]:
    end = 0
    while chunk := data[end : (end := end + lane.frame_bytes())]:
        await line.wait_for_room()
        await lane.wait_to_send(len(chunk), catching_up=True)
        yield chunk
