"""The layout of the data folder, and atomic writes of files that only their owner may read."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import takewhile
from pathlib import Path
from typing import IO

import filelock

from rl_shared import schema
from rl_shared.errors import Error, InputError, ProtocolError
from rl_shared.protocol.link import Link

_TEMPORARY_PREFIX = ".draft-"
_RESERVED_BYTES, _RESERVED_SHARE = 1 << 30, 0.1
"""The smaller of these is the reserve of free disk space. Training stops if the journal cannot grow."""


class StorageError(Error):
    """Something in the data folder could not be written or read."""


class NewerFormatError(Error):
    """A file was written by a newer release, in a format that this release cannot read."""

    def __init__(self, path: Path, found: int, known: int) -> None:
        super().__init__(f"{path} has format {found}, and this release reads {known}: upgrade the server")


@dataclass(frozen=True)
class PolicyFiles:
    """The paths of one policy's files and folders. Any thread may read it."""

    latest: Path
    best: Path
    demonstrations: Path
    journal: Path
    checkpoints: Path
    curves: Path
    tensorboard: Path
    started_by: Path
    replay: Path
    snapshots: Path
    fork: Path
    """The snapshot that a fork starts from, until its first client comes."""
    lineage: Path

    @classmethod
    def inside(cls, folder: Path) -> "PolicyFiles":
        names = "latest.onnx", "best.onnx", "demonstrations.sqlite", "journal.sqlite", "checkpoints"
        more = "curves.sqlite", "tensorboard", "started-by", "replay", "snapshots", "fork.zip", "lineage.json"
        return cls(*(folder / name for name in (*names, *more)))

    @property
    def folder(self) -> Path:
        return self.latest.parent

    def origins(self) -> list[str]:
        """Returns the policy that this one was forked from, after any that that one was forked from."""
        return self._lineage()[:-1]

    def fork_name(self) -> str:
        """Returns the name of a fork, which has no checkpoint yet to give it."""
        if not (names := self._lineage()):
            raise StorageError(f"{self.lineage} is missing")
        return names[-1]

    def save_lineage(self, origins: Sequence[str], name: str) -> None:
        DataFolder(self.folder).write(self.lineage.name, json.dumps([*origins, name]))

    def _lineage(self) -> list[str]:
        try:
            names = json.loads(DataFolder(self.folder).read(self.lineage.name) or "[]")
            return list(schema.read(tuple[str, ...], names, "its contents"))
        except (ValueError, ProtocolError) as error:
            raise StorageError(f"{self.lineage} is damaged: {error}") from error

    def erase(self, keep: Collection[Path]) -> None:
        """Deletes the policy's files, apart from those to `keep`. Files that it did not write stay too.

        The checkpoints go at once and nearly last, so a crash leaves a policy that starts, or none.
        """
        last = self.latest, self.checkpoints, self.journal, self.lineage
        try:
            for path in (*(each for each in astuple(self) if each not in last), *last):
                if path not in keep:
                    for each in (path, path.with_suffix(".old"), path.with_name(f"{path.name}-journal")):
                        _delete(each)
            if not any(self.folder.iterdir()):
                self.folder.rmdir()
        except OSError as error:
            raise StorageError(f"cannot delete the files in {self.folder}: {error}") from error

    def starter(self) -> str | None:
        """Returns the name of the player who started the policy, if a player did."""
        return DataFolder(self.started_by.parent).read(self.started_by.name) or None

    def save_starter(self, player: str | None) -> None:
        DataFolder(self.started_by.parent).write(self.started_by.name, player or "")


class DataFolder:
    """The folder in which a server stores everything. It holds only a path, so any thread may use it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the folder for this server, and deletes the policies' files from interrupted writes.

        The operating system releases the lock when the process ends, even in a crash.
        """
        lock = filelock.FileLock(self.path / "lock")
        try:
            make_folder(self.path)
            lock.acquire(blocking=False)
            for unfinished in list(self.path.glob(f"policies/**/{_TEMPORARY_PREFIX}*")):
                _delete(unfinished)
        except filelock.Timeout:
            advice = "stop it, or give this one another --data-dir"
            raise InputError(f"another server is using the data folder {self.path}; {advice}") from None
        except OSError as error:
            raise StorageError(f"cannot use the data folder {self.path}: {error.strerror}") from error
        try:
            yield
        finally:
            lock.release()

    def is_locked(self) -> bool:
        """Whether a running server holds the folder's lock."""
        try:
            with (self.path / "lock").open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def save_address(self, address: Link, listener: Link) -> None:
        """Stores the join link, and the direct link to the server's own port."""
        self.write("address", f"{address.with_secret()}\n{listener.with_secret()}")

    def address(self, other: str | None = None) -> Link:
        """Returns the join link of the server's last start, without a token.

        If `other` is given, returns the direct link at that address, which bypasses any router or proxy.
        """
        return self._addresses()[0] if other is None else self.direct_address().at(other)

    def direct_address(self) -> Link:
        """Returns the link to the port of the server's last start, without a token."""
        return self._addresses()[-1]

    def _addresses(self) -> list[Link]:
        if not (lines := self.read("address").split()):
            raise InputError(f"no server has run with the data folder {self.path}; pass its --data-dir")
        return [Link.parse(each) for each in lines]

    def policy(self, name: str) -> PolicyFiles:
        """Returns the paths of a policy's files, which need not exist yet."""
        # The name comes from a client, so it is sanitised. The hash keeps the folder's name unique.
        readable, unique = re.sub(r"[^a-z0-9]+", "-", name.lower()), hashlib.sha256(name.encode()).hexdigest()
        return PolicyFiles.inside(self.path / "policies" / f"{readable}-{unique[:12]}".lstrip("-"))

    def policies(self) -> list[PolicyFiles]:
        return [PolicyFiles.inside(folder) for folder in sorted(self.path.glob("policies/*"))]

    def stored_policies(self) -> list[Path]:
        """Returns the path of each policy's latest.onnx, where there is one."""
        return [files.latest for files in self.policies() if files.latest.exists()]

    def read(self, name: str) -> str:
        """Returns a text file's stripped contents, or an empty string if there is no such file."""
        try:
            return (self.path / name).read_text(encoding="utf-8-sig").strip()
        except FileNotFoundError:
            return ""
        except (OSError, UnicodeDecodeError) as error:
            raise StorageError(f"cannot read {name} in the data folder {self.path}: {error}") from error

    def write(self, name: str, text: str) -> None:
        """Writes a text file only if its contents differ, so that a server can start on a full disk."""
        if self.read(name) != text.strip():
            write_atomically(self.path / name, f"{text.strip()}\n".encode())


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces a file atomically."""
    with atomic_writer(path) as file:
        file.write(data)


@contextlib.contextmanager
def atomic_writer(path: Path) -> Iterator[IO[bytes]]:
    """Yields a temporary file of mode 0600, which atomically replaces `path` once it is synced to disk."""
    try:
        make_folder(path.parent)
        descriptor, temporary = tempfile.mkstemp(prefix=_TEMPORARY_PREFIX, dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                yield file
                file.flush()
                os.fsync(descriptor)
            Path(temporary).replace(path)
        finally:
            Path(temporary).unlink(missing_ok=True)
        _sync_folder(path.parent)
    except OSError as error:
        raise StorageError(f"cannot write {path} in the data folder: {error.strerror}") from error


def spare_bytes(folder: Path, reserves: float = 1.0) -> float:
    """Returns how much may be written in the folder, if its disk is to keep this many reserves free."""
    disk = shutil.disk_usage(folder)
    return disk.free - reserves * min(_RESERVED_BYTES, _RESERVED_SHARE * disk.total)


def make_folder(folder: Path) -> None:
    """Creates a folder and its missing parents, and syncs them so that they outlive a power cut."""
    missing = list(takewhile(lambda each: not each.exists(), (folder, *folder.parents)))
    folder.mkdir(parents=True, exist_ok=True)
    for each in missing:
        _sync_folder(each.parent)


def _delete(path: Path) -> None:
    """A folder first gets a temporary name, so that nobody finds half of it."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.replace(path.with_name(_TEMPORARY_PREFIX + path.name)))
    else:
        path.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
