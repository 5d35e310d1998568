"""The admin's routes that list, reset, delete, roll back and fork policies."""

import asyncio
from collections import Counter
from collections.abc import Coroutine
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, HTTPException, Query

from rl_server.gateway.http import schemas
from rl_server.gateway.state import AppState
from rl_server.runs import management
from rl_server.runs.active_run import ActiveRun
from rl_server.runs.past_versions import NoSuchVersionError, Wanted
from rl_shared.errors import InputError, RefusedError

_Result = TypeVar("_Result")

ANSWER_S = 45.0
"""This is less than the time that the listener allows a request."""
_MAX_DIGITS = 18

Name = Annotated[str, Query(description="The policy's name.")]
Confirm = Annotated[str | None, Query(description="The policy's name again. Without it, nothing is done.")]
Demonstrations = Annotated[bool, Query(description="Deletes the policy's demonstrations too.")]
_VERSION = Query(description="A version's number, or `best`.")


def add_routes(router: APIRouter, state: AppState) -> None:
    manager = state.manager

    @router.get("/api/policies")
    async def list_policies() -> list[schemas.Listed]:
        """Every policy, with the versions that are kept of it."""
        clients = Counter(each.status().policy for each in state.clients.values())
        waiting = [
            schemas.Listed(
                name=name,
                state=f"waiting for a first client, to start from version {x.version} of {x.origin!r}",
                clients=0,
            )
            for name, x in manager.forks.items()
        ]
        return [await _listed(each, clients[name]) for name, each in list(manager.runs.items())] + waiting

    @router.post("/api/policies/reset")
    async def reset(
        policy: Name, confirm: Confirm = None, delete_demonstrations: Demonstrations = False
    ) -> schemas.Done:
        """Deletes all that a policy has learned, and its stored play. Its games go on with new weights."""
        _require_confirmation(policy, confirm, "deletes all that the policy has learned")
        await _finished(management.reset(manager, policy, keep_demonstrations=not delete_demonstrations))
        return schemas.Done(detail=f"Policy {policy!r} starts again from version 0.")

    @router.delete("/api/policies")
    async def delete(
        policy: Name, confirm: Confirm = None, delete_demonstrations: Demonstrations = False
    ) -> schemas.Done:
        """Deletes a policy. Its games are disconnected, and play on with the weights that they have."""
        _require_confirmation(policy, confirm, "deletes the policy")
        await _finished(management.delete(manager, policy, keep_demonstrations=not delete_demonstrations))
        state.lost_clients.forget(policy)
        kept = "" if delete_demonstrations else " Any demonstrations stay, for a new policy of that name."
        return schemas.Done(detail=f"Policy {policy!r} has been deleted.{kept}")

    @router.post("/api/policies/rollback")
    async def roll_back(policy: Name, to: Annotated[str, _VERSION], confirm: Confirm = None) -> schemas.Done:
        """Takes the learner and the games back to an earlier version's weights, under a new number."""
        _require_confirmation(policy, confirm, "replaces the policy's weights")
        earlier, version = await _finished(management.roll_back(manager, policy, parse_version(to)))
        detail = f"Policy {policy!r} goes on as version {version}, with the weights of version {earlier}."
        return schemas.Done(detail=detail, version=version)

    @router.post("/api/policies/fork")
    async def fork(
        policy: Name,
        name: Annotated[str, Query(description="The new policy's name.")],
        version: Annotated[str | None, _VERSION] = None,
    ) -> schemas.Done:
        """Makes a policy that starts from what another has learned, with the spaces of its first client."""
        wanted = None if version is None else parse_version(version)
        start = await _finished(management.fork(manager, policy, name, wanted))
        detail = (
            f"Policy {name!r} will start from version {start} of {policy!r}, when its first client joins."
        )
        return schemas.Done(detail=detail, version=start)


async def _listed(active: ActiveRun, clients: int) -> schemas.Listed:
    older, status = await active.versions.older(), active.run.status()
    shown = {"state", "version", "steps_trained", "return_mean", "best", "demonstration_steps"}
    return schemas.Listed(
        name=active.run.name,
        clients=clients,
        oldest_recent_version=active.versions.oldest_recent,
        older_versions=tuple(older),
        **status.model_dump(include=shown),
    )


def parse_version(text: str) -> Wanted:
    if (word := text.strip().lower()) == "best":
        return "best"
    # The dashboard and the log write large numbers with commas.
    if not (digits := word.replace(",", "")).isdecimal() or len(digits) > _MAX_DIGITS:
        raise HTTPException(422, f"{text!r:.40} is no version; give its number, or best")
    return int(digits)


def _require_confirmation(policy: str, confirm: str | None, effect: str) -> None:
    if confirm != policy:
        raise HTTPException(400, f"this {effect}; to go ahead, pass the policy's name again as confirm")


async def _finished(change: Coroutine[Any, Any, _Result]) -> _Result:
    """The change runs to its end even if the request does not."""
    try:
        return await asyncio.wait_for(asyncio.shield(change), ANSWER_S)
    except asyncio.TimeoutError:
        raise HTTPException(
            504, "this is still under way, and the server's log will say when it is done"
        ) from None
    except (management.NoSuchPolicyError, NoSuchVersionError) as error:
        raise HTTPException(404, str(error)) from None
    except (InputError, RefusedError) as error:
        raise HTTPException(409, str(error)) from None
