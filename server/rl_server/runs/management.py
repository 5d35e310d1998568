"""What an admin may do to a policy while the server runs: reset, delete, roll back and fork it."""

import asyncio
import gc
import logging
from functools import partial

from rl_server.runs.active_run import ActiveRun
from rl_server.runs.manager import RunManager
from rl_server.runs.past_versions import Wanted
from rl_server.storage.data_folder import DataFolder
from rl_shared.errors import Error, InputError, RefusedError
from rl_shared.protocol.messages import POLICY_NAME_RULE, is_policy_name

_log = logging.getLogger(__name__)

_STOP_S = 30.0


class NoSuchPolicyError(InputError):
    """A name is not that of a policy which has had a client."""


def find(manager: RunManager, name: str) -> ActiveRun:
    if name in manager.runs:
        return manager.runs[name]
    if name in manager.forks:
        raise NoSuchPolicyError(f"policy {name!r} is a fork that waits for its first client")
    names = ", ".join(map(repr, [*manager.runs, *manager.forks]))
    raise NoSuchPolicyError(f"there is no policy {name!r}; the server has {names or 'none yet'}")


async def reset(manager: RunManager, name: str, *, keep_demonstrations: bool) -> None:
    """Begins a new run with the same spaces. Its games connect again, and get the new weights."""
    async with manager.changing:
        factory, spaces = manager.factory, find(manager, name).run.policy.spaces.full
        trainer = await manager.side_thread.run(partial(factory.fresh_trainer, name, spaces))
        await _stop(find(manager, name), RefusedError("busy", f"policy {name!r} is being reset"))
        try:
            replace = partial(factory.reset, name, trainer, keep_demonstrations=keep_demonstrations)
            manager.activate(await manager.side_thread.run(replace))
        except Error:
            del manager.runs[name]  # Its next client starts it anew.
            raise
        _free_memory()
    _log.info("Policy %r has been reset.", name)


async def delete(manager: RunManager, name: str, *, keep_demonstrations: bool) -> None:
    """Its games are refused for good, or they would start it again at once."""
    async with manager.changing:
        files = DataFolder(manager.settings.data_dir).policy(name)
        has_leftovers = not keep_demonstrations and files.demonstrations.exists()
        if name in manager.runs or not (name in manager.forks or has_leftovers):
            await _stop(find(manager, name), RefusedError("policy", f"policy {name!r} has been deleted"))
        await asyncio.to_thread(files.erase, keep=[files.demonstrations] if keep_demonstrations else [])
        manager.runs.pop(name, None)
        manager.forks.pop(name, None)
        _free_memory()
    _log.info("Policy %r has been deleted.", name)


async def roll_back(manager: RunManager, name: str, wanted: Wanted) -> tuple[int, int]:
    """Returns the version that was wanted, and the new version that has its weights."""
    active = find(manager, name)
    found = await active.versions.find(wanted)
    snapshot = await asyncio.to_thread(active.versions.as_snapshot, found)
    return found.version, await active.training_loop.roll_back(snapshot)


async def fork(manager: RunManager, origin: str, name: str, wanted: Wanted | None) -> int:
    """Returns the version that the fork will start from. None asks for the newest."""
    active = find(manager, origin)
    if not is_policy_name(name):
        raise InputError(POLICY_NAME_RULE)
    found = await active.versions.find(
        await active.training_loop.request_checkpoint() if wanted is None else wanted
    )
    snapshot = await asyncio.to_thread(active.versions.as_snapshot, found)
    async with manager.changing:
        if name in manager.runs or name in manager.forks:
            raise InputError(f"there is a policy {name!r} already; choose another name, or delete it first")
        manager.require_room()
        manager.forks[name] = await asyncio.to_thread(manager.factory.save_fork, name, snapshot)
    _log.info("Policy %r will start from version %d of %r.", name, found.version, origin)
    return found.version


async def _stop(active: ActiveRun, refusal: RefusedError) -> None:
    """Returns once nothing writes to the policy's files any more."""
    active.stop(refusal)
    _, running = await asyncio.wait(active.tasks, timeout=_STOP_S)
    if running:
        raise Error(f"policy {active.run.name!r} does not stop, so nothing was deleted; restart the server")
    await asyncio.to_thread(active.run.intake.demonstrations.close)


def _free_memory() -> None:
    """A trainer refers to itself, and `rl-server serve` has hidden it from the garbage collector."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        gc.freeze()
