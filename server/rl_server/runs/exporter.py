"""Keeps a run's newest version in latest.onnx, and its best rated or evaluated version in best.onnx."""

import asyncio
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rl_server import status
from rl_server.runs.health import Health
from rl_server.runs.past_versions import manifest_of, member_rebuilder
from rl_server.runs.run import Run
from rl_server.runs.scores import VersionScore
from rl_server.runs.waiting import wait_at_most
from rl_server.storage import policy_file
from rl_server.storage.data_folder import PolicyFiles, write_atomically
from rl_server.storage.league_record import Member
from rl_server.storage.policy_file import SavedPolicy
from rl_shared.weights.manifest import Manifest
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
        self._lesson, self._rated_version = run.curriculum.lesson, -1
        if earlier_best and (run_best := _best_of(saved := earlier_best.manifest)):
            run.stats.best = run_best
            if saved.lesson == self._lesson:
                score = VersionScore(run_best.return_mean, saved.version, run_best.episodes)
                self._earlier_best = _EarlierBest(score, earlier_best.data)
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
                manifest = manifest_of(self._run, version, self._run.intake.inbox.trained)
                await self._write(self._files.latest, history.replica, manifest)
                self._exported_version = version
            rated = self._run.league.best()
            await (self._export_best_rated(rated) if rated else self._export_best_evaluated())

    async def _export_best_rated(self, member: Member) -> None:
        """In a zero-sum game the return says nothing, so the league's ratings decide."""
        if member.version != self._rated_version:
            manifest = replace(manifest_of(self._run, member.version, member.steps), rating=member.rating.mu)
            replica = await asyncio.to_thread(member_rebuilder(self._run, member.version))
            await self._write(self._files.best, replica, manifest)
        self._run.stats.best = status.Best(
            version=member.version,
            return_mean=1 - member.score,
            episodes=member.games,
            rating=member.rating.mu,
        )
        self._rated_version = member.version

    async def _export_best_evaluated(self) -> None:
        if self._lesson != self._run.curriculum.lesson:  # Any version of this lesson beats those before.
            self._lesson, self._best, self._earlier_best = self._run.curriculum.lesson, None, None
        run, history, exported = self._run, self._run.stream.history, self._best
        oldest = max(history.oldest, run.version_steps.oldest)
        leader = run.stats.ranking.leader(oldest, None if exported is None else exported.score.version)
        if leader is None or (exported is not None and leader == exported.score):
            return
        if (earlier := self._earlier_best) and leader.return_mean <= earlier.score.return_mean:
            if exported is not None:  # More evaluations have put this start's best behind the earlier one.
                await asyncio.to_thread(write_atomically, self._files.best, earlier.data)
                run.stats.best, self._best = status.Best(**earlier.score._asdict()), None
            return
        if exported is not None and leader.version == exported.score.version:
            best = exported._replace(score=leader)
        else:
            steps = run.version_steps[leader.version]
            best = _Best(leader, steps, await asyncio.to_thread(history.rebuilder(leader.version)))
        manifest = replace(
            manifest_of(run, leader.version, best.steps),
            evaluation_return=leader.return_mean,
            evaluation_episodes=leader.episodes,
            lesson=self._lesson,
        )
        await self._write(self._files.best, best.replica, manifest)
        run.stats.best, self._best = _best_of(manifest), best

    async def _write(self, path: Path, replica: Replica, manifest: Manifest) -> None:
        await asyncio.to_thread(policy_file.write, path, self._run.policy.model, replica, manifest)


def _best_of(manifest: Manifest) -> status.Best | None:
    if manifest.evaluation_return is None:
        return None
    return status.Best(
        version=manifest.version,
        return_mean=manifest.evaluation_return,
        episodes=manifest.evaluation_episodes or 0,
    )
