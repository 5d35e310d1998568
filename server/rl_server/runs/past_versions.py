"""Finds a run's earlier versions: in the stream, the league, a snapshot or best.onnx."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

from rl_server.runs.run import Run
from rl_server.storage import checkpoints, policy_file, snapshots
from rl_server.storage.checkpoints import Checkpoint
from rl_server.storage.data_folder import PolicyFiles, StorageError
from rl_server.storage.snapshots import Snapshots
from rl_shared.errors import InputError
from rl_shared.weights import chain
from rl_shared.weights.manifest import FORMAT, Manifest
from rl_shared.weights.replica import Floats, Replica

Wanted = int | Literal["best"]


class NoSuchVersionError(InputError):
    """A version does not exist, or is no longer kept."""


class PastVersion(NamedTuple):
    """The weights that games played at one version. Any thread may read it."""

    version: int
    steps: int
    weights: dict[str, Floats]


def manifest_of(run: Run, version: int, steps: int) -> Manifest:
    model = run.policy.model
    return Manifest(
        FORMAT,
        run.name,
        model.observation_space,
        model.action_space,
        model.memory,
        tuple(spec.name for spec in model.tensors),
        version,
        steps,
        real_time=model.real_time,
        critic_only=run.settings.model.critic_only,
        image_size=run.policy.spaces.image_size,
    )


def member_rebuilder(run: Run, version: int) -> Callable[[], Replica]:
    """Returns a function that computes the replica of a league's member. Any thread may call it."""
    history, data = run.stream.history, run.league.chains[version]
    return lambda: chain.apply(history.seeded(), data)


class PastVersions:
    """The event loop owns it, and disk threads do the reading."""

    def __init__(self, run: Run, files: PolicyFiles) -> None:
        self._run, self._files, self._snapshots = run, files, Snapshots(files.snapshots)

    @property
    def oldest_recent(self) -> int:
        """Every version from this one to the newest is kept."""
        return self._run.stream.history.oldest

    async def older(self) -> list[int]:
        """Returns the versions before that one that are kept too."""
        kept = {*await asyncio.to_thread(self._snapshots.versions), *self._run.league.members}
        return sorted(version for version in kept if version < self.oldest_recent)

    async def find(self, wanted: Wanted) -> PastVersion:
        """Raises `NoSuchVersionError`, which says what there is."""
        run, older = self._run, await self.older()
        if wanted == "best":
            return await asyncio.to_thread(self._read_best)
        if self.oldest_recent <= wanted <= run.stream.version:
            steps, rebuild = run.version_steps.estimate(wanted), run.stream.history.rebuilder(wanted)
        elif member := run.league.members.get(wanted):
            steps, rebuild = member.steps, member_rebuilder(run, wanted)
        elif wanted in older:
            snapshot = await asyncio.to_thread(self._snapshots.read, wanted)
            return PastVersion(wanted, snapshot.header.tally.trained, snapshots.published(snapshot))
        elif (best := run.stats.best) and best.version == wanted <= run.stream.version:
            return await asyncio.to_thread(self._read_best)
        else:
            kept = ", ".join([*map(str, older), f"{self.oldest_recent} to {run.stream.version}"])
            raise NoSuchVersionError(f"policy {run.name!r} does not have version {wanted}; it has {kept}")
        return PastVersion(wanted, steps, await asyncio.to_thread(lambda: rebuild().floats()))

    async def export(self, version: int) -> bytes:
        """Returns a version as the contents of an ONNX file."""
        found, model = await self.find(version), self._run.policy.model
        manifest = manifest_of(self._run, found.version, found.steps)
        return await asyncio.to_thread(policy_file.serialised, model, found.weights, manifest)

    def as_snapshot(self, found: PastVersion) -> Checkpoint:
        """Gives a version the critics of the last snapshot up to it. A disk thread calls it.

        A later critic might already have gone bad. One is used only if the run has no snapshot so old.
        """
        versions = self._snapshots.versions()
        if versions:
            base = self._snapshots.read(max((x for x in versions if x <= found.version), default=versions[0]))
        elif (newest := checkpoints.newest(self._files.checkpoints)) is not None:
            base = newest
        else:
            raise StorageError(f"{self._files.checkpoints} holds no checkpoint")
        header = replace(base.header, version=found.version, league=None)
        header = replace(header, tally=replace(header.tally, trained=found.steps))
        arrays = snapshots.arrays_of(base.arrays, found.weights)
        return Checkpoint(base.path, header, arrays)

    def _read_best(self) -> PastVersion:
        if not self._files.best.exists():
            advice = "play episodes with training=False, or with opponents"
            raise NoSuchVersionError(f"policy {self._run.name!r} has no best version yet; {advice}")
        saved = policy_file.read(self._files.best)
        weights = {
            name: each.copy() for name, each in saved.weights.items() if name in saved.manifest.tensors
        }
        shapes = {name: each.shape for name, each in weights.items()}
        if shapes != {spec.name: spec.shape for spec in self._run.policy.model.tensors}:
            raise NoSuchVersionError(f"{self._files.best} is from an earlier run, with another model")
        return PastVersion(saved.manifest.version, saved.manifest.steps, weights)
