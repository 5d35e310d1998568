"""Snapshots: versions from the whole of a run, to roll back to, fork or export.

A snapshot is a checkpoint without the optimisers, the encoder and the waiting steps. It adds the weights that
games played at that version, which differ a little from the learner's.
"""

import logging
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from rl_server.storage import checkpoints
from rl_server.storage.checkpoints import Checkpoint, CheckpointHeader
from rl_server.storage.data_folder import make_folder, spare_bytes
from rl_server.stream.thinning import least_needed
from rl_shared.packing import Array

_log = logging.getLogger(__name__)

NETWORKS, PUBLISHED = "learner.module.", "published."
"""The prefixes of a snapshot's arrays."""


def published(snapshot: Checkpoint) -> dict[str, Array]:
    arrays = snapshot.arrays.items()
    return {name.removeprefix(PUBLISHED): each for name, each in arrays if name.startswith(PUBLISHED)}


def arrays_of(state: Mapping[str, Array], weights: Mapping[str, Array]) -> dict[str, Array]:
    """Returns a snapshot's arrays, given those of a checkpoint and the published weights."""
    networks = {name: each for name, each in state.items() if name.startswith(NETWORKS)}
    return networks | {PUBLISHED + name: each for name, each in weights.items()}


class Snapshots:
    """One run's folder of snapshots. It holds only a path, so any thread may use it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def versions(self) -> list[int]:
        """Returns them in ascending order."""
        return [int(path.stem) for path in checkpoints.newest_first(self._folder)][::-1]

    def read(self, version: int) -> Checkpoint:
        return checkpoints.read_file(self._path(version))

    def add(self, header: CheckpointHeader, arrays: Mapping[str, Array], keep: int) -> None:
        """Adds a version unless it is there, and thins the others. The disk's reserve stays free."""
        if header.version in self.versions():
            return
        make_folder(self._folder)
        if sum(each.nbytes for each in arrays.values()) > spare_bytes(self._folder):
            _log.warning("The disk is nearly full, so version %d gets no snapshot.", header.version)
            return
        checkpoints.write_file(self._path(header.version), replace(header, league=None), arrays)
        while len(versions := [x for x in self.versions() if x != header.tally.left_version]) > keep:
            self._path(least_needed(versions)).unlink()

    def set_aside(self) -> None:
        """A new run counts its versions from 0, so an earlier run's folder gets the suffix `.old`."""
        if self._folder.exists():
            shutil.rmtree(old := self._folder.with_suffix(".old"), ignore_errors=True)
            self._folder.replace(old)

    def _path(self, version: int) -> Path:
        return self._folder / f"{version:08}.zip"
