"""Keeps a run's newest version in latest.onnx, and its best evaluated version in best.onnx."""

import asyncio
import time
from pathlib import Path

from rl_server.runs.health import Health
from rl_server.runs.run import Run
from rl_server.runs.waiting import wait_at_most
from rl_server.storage import policy_file
from rl_server.storage.data_folder import PolicyFiles, write_atomically
from rl_server.storage.policy_file import SavedPolicy
from rl_shared.weights.manifest import FORMAT, Manifest
from rl_shared.weights.replica import Replica

_PAUSE_IN_WRITES = 20
"""After a write the exporter pauses this many times as long, so that a large model costs little CPU."""


class PolicyExporter:
    """The task that writes one run's ONNX files. The event loop owns it, and disk threads do the writing."""

    def __init__(self, run: Run, files: PolicyFiles, earlier_best: SavedPolicy | None) -> None:
        """`earlier_best` is the best.onnx that an earlier start of the server left."""
        self._run, self._files, self._earlier_best = run, files, earlier_best
        # If a run begins from latest.onnx, its version 0 is that file rounded, and must not replace it.
        self._exported_version = 0 if files.latest.exists() else None
        self._best_replica: Replica | None = None
        self._wakeup, self._closing = asyncio.Event(), asyncio.Event()

    async def loop(self) -> None:
        """Exports until `close` is called, and then once more."""
        while not self._closing.is_set():
            started = time.monotonic()
            await self._export()
            await wait_at_most(self._closing, _PAUSE_IN_WRITES * (time.monotonic() - started))
            await self._wakeup.wait()
        await self._export()

    def wake(self) -> None:
        """Call it after a new version or an evaluation."""
        self._wakeup.set()

    def close(self) -> None:
        self._closing.set()
        self.wake()

    async def _export(self) -> None:
        history = self._run.stream.history
        self._wakeup.clear()
        with self._run.health.attempt(Health.EXPORT_FAILED):
            if (version := history.version) != self._exported_version:
                await self._write(self._files.latest, history.replica, version, None)
                self._exported_version = version
            await self._export_best()

    async def _export_best(self) -> None:
        stats, history, earlier = self._run.stats, self._run.stream.history, self._earlier_best
        exported = None if stats.best is None else stats.best.version
        leader = stats.ranking.leader(history.oldest, exported)
        if leader is None or leader == stats.best:
            return
        earlier_return = None if earlier is None else earlier.manifest.evaluation_return
        if earlier is not None and earlier_return is not None and leader.return_mean <= earlier_return:
            if stats.best is not None:  # More evaluations have put this run's best behind the earlier one.
                await asyncio.to_thread(write_atomically, self._files.best, earlier.data)
                stats.best = None
            return
        replica = self._best_replica
        if replica is None or leader.version != exported:
            replica = await asyncio.to_thread(history.rebuilder(leader.version))
        await self._write(self._files.best, replica, leader.version, leader.return_mean)
        stats.best, self._best_replica = leader, replica

    async def _write(self, path: Path, replica: Replica, version: int, score: float | None) -> None:
        run, model = self._run, self._run.policy.model
        spaces, steps = (model.observation_space, model.action_space), run.intake.inbox.trained
        names = tuple(spec.name for spec in replica.specs)
        manifest = Manifest(FORMAT, run.name, *spaces, model.memory, names, version, steps, score)
        await asyncio.to_thread(policy_file.write, path, model, replica, manifest)
