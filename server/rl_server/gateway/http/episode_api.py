"""The routes that show stored episodes. What they send keeps to the caps."""

import asyncio
import gzip
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response

from rl_server.gateway.http import schemas
from rl_server.gateway.http.episode_views import EpisodeViews, Window
from rl_server.gateway.http.paced import paced_response
from rl_server.gateway.state import AppState
from rl_server.replay.episodes import Choice, StoredEpisodes
from rl_server.runs.active_run import ActiveRun
from rl_shared.rollouts.fragment import Fragment

_MAX_STEPS, _MAX_DECODED_BYTES = 1024, 32 << 20
_MAX_FRAMES = 32

_Id = Annotated[str, Query(description="The episode's id, from /api/episode.")]
_Start = Annotated[int, Query(ge=0, lt=1 << 32, description="The index of the first step.")]


def add_routes(router: APIRouter, state: AppState, named: Callable[..., Any]) -> None:
    """`named` is the dependency that gives the policy that a request names."""
    Named = Annotated[ActiveRun, Depends(named)]

    @router.get("/api/episode")
    async def find_episode(
        active: Named, which: Annotated[Choice, Query(description="recent, best or worst.")] = "recent"
    ) -> schemas.Episode:
        """Finds a training episode in the newest stored play."""
        if (found := await asyncio.to_thread(_episodes(active).find, which)) is None:
            raise HTTPException(404, "no play has been stored yet")
        real_time = active.run.policy.spaces.real_time
        return schemas.Episode(
            **vars(found),
            images=_views(active).image_names,
            fps=real_time.fps if real_time else None,
            page_steps=_page_steps(active),
        )

    @router.get("/api/episode/steps", response_model=schemas.Steps)
    async def episode_steps(request: Request, active: Named, id: _Id, start: _Start = 0) -> Response:
        """One page of an episode's steps, with the present critic's values. It is sent under the caps."""
        fragments, window = await _read(active, id, start, _page_steps(active))
        values = await state.manager.side_thread.run(partial(active.trainer.values, fragments))
        steps = await asyncio.to_thread(_views(active).steps, window, np.array(values))
        data, headers = steps.model_dump_json().encode(), {}
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            data, headers = gzip.compress(data), {"Content-Encoding": "gzip"}
        return paced_response(state, request, data, "application/json", headers)

    @router.get(
        "/api/episode/frames", response_class=Response, responses={200: {"content": {"image/webp": {}}}}
    )
    async def episode_frames(
        request: Request,
        active: Named,
        id: _Id,
        start: _Start = 0,
        count: Annotated[int, Query(ge=1, le=_MAX_FRAMES, description="How many steps.")] = 1,
        image: Annotated[int, Query(ge=0, description="The index among the episode's images.")] = 0,
        exact: Annotated[bool, Query(description="Loses no detail, for several times the bytes.")] = False,
    ) -> Response:
        """An image as the model got it, one stored step below another. It is sent under the caps."""
        views = _views(active)
        if image >= len(views.image_names):
            raise HTTPException(404, f"this policy shows {len(views.image_names)} images")
        if count > _page_steps(active):
            raise HTTPException(
                422, f"these frames are so large that count may be at most {_page_steps(active)}"
            )
        _, window = await _read(active, id, start, count)
        try:
            data = await asyncio.to_thread(views.frames, window, image, exact=exact)
        except ValueError as error:
            raise HTTPException(422, f"{error}; ask for fewer") from None
        return paced_response(state, request, data, "image/webp")


def _episodes(active: ActiveRun) -> StoredEpisodes:
    if active.run.replay is None:
        raise HTTPException(404, "no play is stored, because train.replay is off")
    return active.run.replay.episodes


def _views(active: ActiveRun) -> EpisodeViews:
    return EpisodeViews(active.run.policy.spaces, active.run.settings.model.images)


def _page_steps(active: ActiveRun) -> int:
    return min(_MAX_STEPS, _MAX_DECODED_BYTES // active.run.policy.step_bytes)


async def _read(active: ActiveRun, episode: str, start: int, count: int) -> tuple[list[Fragment], Window]:
    if not (fragments := await asyncio.to_thread(_episodes(active).read, episode, start, start + count)):
        raise HTTPException(404, "those steps are not in the stored play")
    return fragments, Window(fragments, start, start + count)
