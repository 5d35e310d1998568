"""A policy's play on disk: uploads as they came, appended to small segment files, oldest out first.

A segment is named for the number of steps stored before it, so a listing of the folder is the whole index.
Each record has a checksum. A crash can tear only the last record, and damage costs at most one segment.
docs/storage.md gives the format.
"""

import contextlib
import logging
import os
import struct
import threading
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rl_server.storage.data_folder import StorageError, make_folder, spare_bytes

_log = logging.getLogger(__name__)

_SUFFIX = ".v1"
_HEADER = struct.Struct("<III16s")
"""The CRC-32 of the rest of the record, the size of the data, its steps, and the client's id."""
_SEGMENT_STEPS, _SEGMENT_DECODED_BYTES, _MIN_SEGMENTS = 4096, 8 << 20, 16
_DISK_RESERVES = 1.25
"""Stored play leaves more of the disk free than demonstrations do, so it gives way to them."""


class Record(NamedTuple):
    """One upload's fragments, still encoded. Any thread may read it."""

    client: bytes
    steps: int
    data: bytes


class Segment(NamedTuple):
    """One file of the store. Any thread may read it."""

    first: int
    """How many steps had been stored before it, counting those that have gone."""
    steps: int
    size: int


class ReplayStore:
    """One policy's segments. A disk thread writes them, and the training thread reads them."""

    def __init__(self, folder: Path, max_bytes: int, step_bytes: int) -> None:
        """`step_bytes` is the size of a decoded step. Nothing that is wrong with the folder raises here."""
        self._folder, self._max_bytes = folder, max_bytes
        self._segment_steps = min(_SEGMENT_STEPS, max(_SEGMENT_DECODED_BYTES // step_bytes, 1))
        self._lock = threading.Lock()
        self._is_open = False
        """Whether the last segment takes more records. One from an earlier start may end in a torn record."""
        self.segments = self._list()
        """Oldest first. Only the writer changes the list, by one assignment or append at a time."""
        self.steps = sum(each.steps for each in self.segments)
        self.size = sum(each.size for each in self.segments)

    def append(self, records: Sequence[Record]) -> None:
        """Stores the records, in place of the oldest if need be. Raises `StorageError` if it cannot."""
        with self._writing():
            make_folder(self._folder)
            self._make_room(0)  # The limit may have been lowered to less than any record.
            for record in records:
                body = _HEADER.pack(0, len(record.data), record.steps, record.client)[4:] + record.data
                encoded = struct.pack("<I", zlib.crc32(body)) + body
                if len(encoded) <= self._max_bytes:
                    if not self._make_room(len(encoded)):
                        raise StorageError(f"the disk that holds {self._folder} is nearly full")
                    self._write(encoded, record.steps)

    def make_room(self) -> None:
        """Deletes the oldest play while the store is over its limit, or its disk is nearly full."""
        with contextlib.suppress(StorageError), self._writing():
            self._make_room(0)

    def clear(self) -> None:
        with self._writing():
            while self.segments:
                self._delete_oldest()

    def read(self, segment: Segment) -> list[Record]:
        """Returns the segment's undamaged records, or none if it has been deleted or cannot be read."""
        try:
            return list(_records(self._path(segment.first).read_bytes()))
        except OSError:
            return []

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except OSError as error:
                self._is_open = False
                raise StorageError(f"cannot write in {self._folder}: {error.strerror}") from error

    def _write(self, encoded: bytes, steps: int) -> None:
        last = self.segments[-1] if self.segments else Segment(0, 0, 0)
        if not (self._is_open and self.segments):
            last = Segment(last.first + max(last.steps, bool(self.segments)), 0, 0)
            self.segments.append(last)
        grown = Segment(last.first, last.steps + steps, last.size + len(encoded))
        self._is_open = grown.steps < self._segment_steps and grown.size < self._max_bytes / _MIN_SEGMENTS
        with open(self._path(last.first), "ab", opener=partial(os.open, mode=0o600)) as file:
            file.write(encoded)
        self.segments[-1] = grown
        self.steps, self.size = self.steps + steps, self.size + len(encoded)

    def _make_room(self, size: int) -> bool:
        """Returns whether there is room for this many more bytes."""
        while True:
            if size <= min(self._max_bytes - self.size, spare_bytes(self._folder, _DISK_RESERVES)):
                return True
            if not self.segments:
                return False
            self._delete_oldest()

    def _delete_oldest(self) -> None:
        oldest = self.segments[0]
        self._path(oldest.first).unlink(missing_ok=True)
        self.segments = self.segments[1:]
        self.steps, self.size = self.steps - oldest.steps, self.size - oldest.size

    def _path(self, first: int) -> Path:
        return self._folder / f"{first:015}{_SUFFIX}"

    def _list(self) -> list[Segment]:
        try:
            paths = sorted(self._folder.glob(f"{'[0-9]' * 15}{_SUFFIX}"))
            firsts, sizes = [int(path.stem) for path in paths], [path.stat().st_size for path in paths]
        except OSError as error:
            _log.warning("Doing without the play that is stored in %s: %s", self._folder, error.strerror)
            return []
        if not paths:
            return []
        end = firsts[-1] + sum(each.steps for each in self.read(Segment(firsts[-1], 0, 0)))
        spans = zip(firsts, [*firsts[1:], end], sizes, strict=True)
        return [Segment(first, following - first, size) for first, following, size in spans]


def _records(contents: bytes) -> Iterator[Record]:
    start = 0
    while start + _HEADER.size <= len(contents):
        checksum, size, steps, client = _HEADER.unpack_from(contents, start)
        end = start + _HEADER.size + size
        if zlib.crc32(contents[start + 4 : end]) == checksum:
            yield Record(client, steps, contents[end - size : end])
        start = end
