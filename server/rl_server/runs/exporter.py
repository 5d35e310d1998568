"""Keeps a run's newest version in latest.onnx, and its best evaluated version in best.onnx."""

import asyncio
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rl_server.runs.health import Health
from rl_server.runs.run import Run
from rl_server.runs.scores import VersionScore
from rl_server.runs.waiting import wait_at_most
from rl_server.storage import policy_file
from rl_server.storage.data_folder import PolicyFiles, write_atomically
from rl_server.storage.policy_file import SavedPolicy
from rl_shared.weights.manifest import FORMAT, Manifest
from rl_shared.weights.replica import Replica

_PAUSE_IN_WRITES = 20
"""After a write the exporter pauses this many times as long, so that a large model costs little CPU."""


class _Best(NamedTuple):
    """The best version that this start of the server has written."""

    score: VersionScore
    steps: int
    replica: Replica


class _EarlierBest(NamedTuple):
    """The best.onnx that an earlier start of the server left."""

    score: VersionScore
    data: bytes


class PolicyExporter:
    """The task that writes one run's ONNX files. The event loop owns it, and disk threads do the writing."""

    def __init__(self, run: Run, files: PolicyFiles, earlier_best: SavedPolicy | None) -> None:
        self._run, self._files = run, files
        self._earlier_best: _EarlierBest | None = None
        if earlier_best and (saved := earlier_best.manifest).evaluation_return is not None:
            run.stats.best = VersionScore(
                saved.evaluation_return, saved.version, saved.evaluation_episodes or 0
            )
            self._earlier_best = _EarlierBest(run.stats.best, earlier_best.data)
        # If a run begins from latest.onnx, its version 0 is that file rounded, and must not replace it.
        self._exported_version = 0 if files.latest.exists() else None
        self._best: _Best | None = None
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
                await self._write(
                    self._files.latest, history.replica, version, self._run.intake.inbox.trained
                )
                self._exported_version = version
            await self._export_best()

    async def _export_best(self) -> None:
        run, history, exported = self._run, self._run.stream.history, self._best
        oldest = max(history.oldest, run.version_steps.oldest)
        leader = run.stats.ranking.leader(oldest, None if exported is None else exported.score.version)
        if leader is None or (exported is not None and leader == exported.score):
            return
        if (earlier := self._earlier_best) and leader.return_mean <= earlier.score.return_mean:
            if exported is not None:  # More evaluations have put this start's best behind the earlier one.
                await asyncio.to_thread(write_atomically, self._files.best, earlier.data)
                run.stats.best, self._best = earlier.score, None
            return
        if exported is not None and leader.version == exported.score.version:
            best = exported._replace(score=leader)
        else:
            steps = run.version_steps[leader.version]
            best = _Best(leader, steps, await asyncio.to_thread(history.rebuilder(leader.version)))
        await self._write(self._files.best, best.replica, leader.version, best.steps, leader)
        run.stats.best, self._best = leader, best

    async def _write(
        self, path: Path, replica: Replica, version: int, steps: int, score: VersionScore | None = None
    ) -> None:
        run, model = self._run, self._run.policy.model
        spaces, names = (
            (model.observation_space, model.action_space),
            tuple(spec.name for spec in replica.specs),
        )
        manifest = Manifest(FORMAT, run.name, *spaces, model.memory, names, version, steps)
        manifest = replace(
            manifest,
            real_time=model.real_time,
            critic_only=run.settings.model.critic_only,
            image_size=run.policy.spaces.image_size,
        )
        if score is not None:
            manifest = replace(
                manifest, evaluation_return=score.return_mean, evaluation_episodes=score.episodes
            )
        await asyncio.to_thread(policy_file.write, path, model, replica, manifest)
