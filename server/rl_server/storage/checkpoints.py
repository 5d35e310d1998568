"""Checkpoints: all that a learner needs to resume, as a ZIP of JSON and NumPy arrays.

docs/storage.md describes the format.
"""

import contextlib
import io
import json
import logging
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from rl_server.storage.counters import Counters
from rl_server.storage.data_folder import NewerFormatError, StorageError, atomic_writer
from rl_server.storage.league_record import LeagueRecord
from rl_shared import schema
from rl_shared.packing import Array
from rl_shared.spaces.description import Description
from rl_shared.spaces.real_time import RealTime

_log = logging.getLogger(__name__)

FORMAT = 2
_HEADER_FILE = "checkpoint.json"


@dataclass(frozen=True)
class CheckpointHeader:
    """The JSON part of a checkpoint. The field names are the stored format. Any thread may read it."""

    format: int
    policy: str
    run: str
    """The run's id, in hexadecimal."""
    version: int
    observation_space: Description
    action_space: Description
    settings: dict[str, str]
    tally: Counters
    real_time: RealTime | None = None
    image_size: int = 0
    """The longer side that the model shrinks large images to, or 0 if it shrinks none."""
    league: LeagueRecord | None = None


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been read into memory. Any thread may read it."""

    path: Path
    header: CheckpointHeader
    arrays: dict[str, Array]


def write(folder: Path, header: CheckpointHeader, arrays: Mapping[str, Array], keep: int) -> None:
    """Writes the next checkpoint. Only once it is complete are all but the newest `keep` deleted."""
    older = newest_first(folder)
    serial = int(older[0].stem) + 1 if older else 1
    write_file(folder / f"{serial:08}.zip", header, arrays)
    for path in older[keep - 1 :]:
        path.unlink(missing_ok=True)


def write_file(path: Path, header: CheckpointHeader, arrays: Mapping[str, Array]) -> None:
    with atomic_writer(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_HEADER_FILE, json.dumps(asdict(header) | {"arrays": list(arrays)}, indent=1))
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read_file(path: Path) -> Checkpoint:
    """Raises `StorageError` if the file is missing or damaged."""
    try:
        return _read(path)
    except NewerFormatError:
        raise
    except Exception as error:
        raise StorageError(f"cannot read {path}: {error}") from error


def newest(folder: Path) -> Checkpoint | None:
    """Reads the newest undamaged checkpoint, or returns None if the folder has no checkpoints.

    Raises `StorageError` if all of them are damaged.
    """
    paths = newest_first(folder)
    for skipped, path in enumerate(paths):
        try:
            checkpoint = _read(path)
        except NewerFormatError:
            raise
        except Exception as error:  # For damaged bytes, zipfile raises at least seven kinds.
            _log.error("The checkpoint %s is DAMAGED (%s). Trying the one before it.", path, error)
        else:
            # Damaged files are renamed, so that `write` does not keep them and delete the good one.
            for damaged in paths[:skipped]:
                with contextlib.suppress(OSError):
                    damaged.replace(damaged.with_suffix(".damaged"))
            return checkpoint
    if paths:
        raise StorageError(
            f"no checkpoint in {folder} can be read. Restore a backup, or move that folder away to go on "
            "from the actor in latest.onnx alone"
        )
    return None


def _read(path: Path) -> Checkpoint:
    # Each member is read whole, so that its CRC has been checked before anything parses it.
    with zipfile.ZipFile(path) as archive:
        raw = json.loads(archive.read(_HEADER_FILE))
        if raw["format"] > FORMAT:
            raise NewerFormatError(path, raw["format"], FORMAT)
        members = ((name, io.BytesIO(archive.read(f"{name}.npy"))) for name in raw["arrays"])
        arrays = {name: np.load(member, allow_pickle=False) for name, member in members}
    return Checkpoint(path, schema.read(CheckpointHeader, raw, _HEADER_FILE), arrays)


def newest_first(folder: Path) -> list[Path]:
    numbered = (path for path in folder.glob("*.zip") if path.stem.isdecimal())
    return sorted(numbered, key=lambda path: int(path.stem), reverse=True)
