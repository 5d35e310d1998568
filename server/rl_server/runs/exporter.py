"""Keeps a run's newest policy, and its best evaluated one, on disk."""

import asyncio
import logging
import time
from pathlib import Path

from rl_server.runs.run import Run
from rl_server.runs.waiting import wait_at_most
from rl_server.storage import policy_file
from rl_server.storage.data_folder import PolicyFiles, write_whole
from rl_server.storage.policy_file import SavedPolicy
from rl_shared.errors import Error
from rl_shared.weights.manifest import FORMAT, Manifest
from rl_shared.weights.replica import Replica

_log = logging.getLogger(__name__)

_REST_PER_WRITE = 20
"""After a write it rests this many times as long, so that a large model costs little of the machine."""


class PolicyExporter:
    def __init__(self, run: Run, files: PolicyFiles, inherited: SavedPolicy | None) -> None:
        """`inherited` is the best policy that an earlier start of the server left."""
        self.news = asyncio.Event()
        """Set it after a new version or an evaluation."""
        self._run, self._files = run, files
        self._inherited = inherited
        # A resumed run's version 0 is the stored policy, rounded. The stored one is the better to keep.
        self._saved_version = 0 if files.latest.exists() else None
        self._best_replica: Replica | None = None
        self._closing = asyncio.Event()

    async def loop(self) -> None:
        """Ends after `close`, with everything written."""
        while not self._closing.is_set():
            started = time.monotonic()
            await self._save()
            await wait_at_most(self._closing, _REST_PER_WRITE * (time.monotonic() - started))
            await self.news.wait()
        await self._save()

    def close(self) -> None:
        self._closing.set()
        self.news.set()

    async def _save(self) -> None:
        run = self._run
        self.news.clear()
        try:
            if (version := run.history.version) != self._saved_version:
                await self._write(self._files.latest, run.history.replica, version, None)
                self._saved_version = version
            await self._save_best()
        except Error as error:
            if "saving" not in run.problems:
                _log.error("Policy %r: %s. It is tried again later.", run.name, error)
            run.problems["saving"] = str(error)
        else:
            run.problems.pop("saving", None)

    async def _save_best(self) -> None:
        run, kept = self._run, self._run.best and self._run.best.version
        leader = run.ranking.leader(run.history.oldest, kept)
        if leader is None or leader == run.best:
            return
        record = None if self._inherited is None else self._inherited.manifest.evaluation_return
        if self._inherited is not None and record is not None and leader.return_mean <= record:
            if run.best is not None:  # It led on a lucky episode, and has fallen back.
                await asyncio.to_thread(write_whole, self._files.best, self._inherited.data)
                run.best = None
            return
        replica = self._best_replica
        if replica is None or leader.version != kept:
            replica = await asyncio.to_thread(run.history.rebuilder(leader.version))
        await self._write(self._files.best, replica, leader.version, leader.return_mean)
        run.best, self._best_replica = leader, replica

    async def _write(self, path: Path, replica: Replica, version: int, score: float | None) -> None:
        run, model = self._run, self._run.policy.model
        spaces = model.observation_space, model.action_space
        names = tuple(spec.name for spec in replica.specs)
        manifest = Manifest(FORMAT, run.name, *spaces, model.memory, names, version, run.inbox.trained, score)
        await asyncio.to_thread(policy_file.write, path, model, replica, manifest)
