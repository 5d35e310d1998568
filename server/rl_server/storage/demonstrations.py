"""Demonstrations (recorded play), in an SQLite file. An upload is on disk before it is confirmed.

Nothing here deletes a recording. A damaged row is skipped, a damaged file is kept under another name, and a
full store takes no more.
"""

import itertools
import json
import logging
import math
import random
import sqlite3
import threading
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from rl_server.storage.data_folder import StorageError, spare_bytes
from rl_server.storage.database import DamagedError, readable_rows, stored_format, transaction
from rl_shared.errors import InputError, ProtocolError
from rl_shared.rollouts import fragment
from rl_shared.rollouts.fragment import Fragment
from rl_shared.rollouts.joining import join_consecutive
from rl_shared.spaces.layout import Spaces

_log = logging.getLogger(__name__)

_Result = TypeVar("_Result")

_FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS spaces (description TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS uploads (
    client BLOB NOT NULL,
    sequence INTEGER NOT NULL,
    steps INTEGER NOT NULL,
    trained_steps INTEGER NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (client, sequence)
);
CREATE TABLE IF NOT EXISTS checksums (
    client BLOB, sequence INTEGER, crc32 INTEGER, PRIMARY KEY (client, sequence)
);
PRAGMA user_version = {_FORMAT};
"""
"""`checksums` is optional. An upload that has none is checked only by decoding it."""
_STEPS = f"min(max(coalesce(CAST(steps AS INTEGER), 0), 1), {fragment.MAX_STEPS})"
"""A row's steps, which stay a possible number even if the row is damaged."""
_BLOCK_STEPS = 64
"""Consecutive uploads are sampled in blocks of this many steps or more, so a recurrent model has context."""
_WAIT_FOR_WRITE_S = 5.0
_UNCOPIED = ".uncopied"


class StoreFullError(StorageError):
    """The demonstrations have reached `imitation.max_size`."""


class Demonstrations:
    """One policy's stored demonstrations.

    One disk thread calls `add`, and the training thread calls `sample`. The event loop only reads attributes.
    """

    def __init__(
        self, path: Path, spaces: Spaces, trained_steps: int = 0, max_bytes: float = math.inf
    ) -> None:
        self._path, self._spaces, self._max_bytes = path, spaces, max_bytes
        self._description = json.dumps(spaces.full.descriptions)
        self._lock = threading.Lock()
        self.steps = 0
        """The steps in the file, including the damaged ones."""
        self.trained_steps_at_newest = trained_steps
        """How many steps the policy had been trained on when the newest upload arrived."""
        self.damaged_rows: dict[int, int] = {}
        """The steps of each damaged row that sampling has found, by rowid. It is replaced, never changed."""
        self.damaged_files: list[Path] = []
        self._read_error: str | None = None
        self._is_closed = False
        self._copy_readable_rows()
        if path.exists():
            self._use(self._count)
        else:
            self.trained_steps_at_newest = 0

    @property
    def problem(self) -> str | None:
        """What keeps some demonstrations from being used, if anything does."""
        rows, problems = self.damaged_rows, [self._read_error]
        if rows:
            where = f"{len(rows):,} damaged row(s) of {self._path}, from rowid {min(rows)} on"
            problems.append(f"{sum(rows.values()):,} steps are in {where}")
        for each in self.damaged_files:
            copied = "only what could be read was copied from it"
            if each.suffix == _UNCOPIED:
                copied = "nothing could be copied from it yet. Keep it, free some disk space and restart"
            problems.append(f"{each} is damaged, and {copied}")
        return "; ".join(filter(None, problems)) or None

    def add(
        self,
        client: bytes,
        sequence: int,
        steps: int,
        data: bytes,
        trained_steps: int,
        *,
        limited: bool = True,
    ) -> None:
        """Stores an upload, or raises `StorageError`. One that is sent again is stored only once.

        Unless it is `limited`, only the disk's room bounds it, and `imitation.max_size` does not.
        """
        key = client, sequence % 2**63

        def insert(database: sqlite3.Connection) -> bool:
            if not _has_checksums(database):
                self._create_tables(database)
                self._count(database)  # The file may have been moved away since it was opened.
            if database.execute("SELECT 1 FROM uploads WHERE client = ? AND sequence = ?", key).fetchone():
                return False
            if limited:
                self._require_room(database, len(data))
            self._require_free_disk(len(data))
            database.execute("INSERT INTO uploads VALUES (?, ?, ?, ?, ?)", (*key, steps, trained_steps, data))
            database.execute("INSERT OR REPLACE INTO checksums VALUES (?, ?, ?)", (*key, zlib.crc32(data)))
            return True

        with self._lock:
            if self._is_closed:
                raise StorageError("the policy has been reset or deleted")
            if self._use(insert):
                self.trained_steps_at_newest, self.steps = trained_steps, self.steps + steps

    def close(self) -> None:
        """Waits for a write that is under way, and refuses later ones."""
        with self._lock:
            self._is_closed = True

    def sample(self, steps: int, rng: random.Random) -> list[Fragment]:
        """Samples random blocks that total about `steps` steps, or all blocks if there are too few.

        What cannot be read is left out, and `problem` then says why. So the result may be empty.
        """
        if not self._lock.acquire(timeout=_WAIT_FOR_WRITE_S):
            self._read_error = f"a write to {self._path} is waiting for the disk"
            return []
        try:
            drawn, self._read_error = self._use(lambda database: list(self._draw(database, steps, rng))), None
        except StorageError as error:
            drawn, self._read_error = [], str(error)
        finally:
            self._lock.release()
        return join_consecutive(drawn)

    def _use(self, work: Callable[[sqlite3.Connection], _Result]) -> _Result:
        """Does the work in one transaction. If the file turns out damaged, does it again on a new one."""
        try:
            return self._transact(work)
        except DamagedError as error:
            self._replace_file(error)
            return self._transact(work)

    def _transact(self, work: Callable[[sqlite3.Connection], _Result]) -> _Result:
        with transaction(self._path, "the demonstrations") as database:
            return work(database)

    def _create_tables(self, database: sqlite3.Connection) -> None:
        database.executescript(_SCHEMA)
        database.execute("INSERT OR IGNORE INTO spaces VALUES (?)", (self._description,))

    def _count(self, database: sqlite3.Connection) -> None:
        """Checks that the file belongs to this policy, and reads its totals."""
        self.damaged_rows = {}
        if not stored_format(database, self._path, _FORMAT):
            if database.execute("SELECT 1 FROM sqlite_master").fetchone():
                raise DamagedError(f"{self._path} is damaged: it has no format number")
            self.steps = self.trained_steps_at_newest = 0
            return
        if database.execute("SELECT 1 FROM spaces WHERE NOT json_valid(description)").fetchone():
            raise DamagedError(f"{self._path} is damaged: its spaces cannot be read")
        if database.execute("SELECT 1 FROM spaces WHERE description != ?", (self._description,)).fetchone():
            advice = "move it away, or run `rl-server policies delete NAME --delete-demonstrations`"
            raise InputError(f"{self._path} was recorded with other spaces; {advice}")
        # If the policy's step count has gone back, as on a fresh start, later uploads count as new.
        newest = self.trained_steps_at_newest
        database.execute("UPDATE uploads SET trained_steps = ?1 WHERE trained_steps > ?1", (newest,))
        ((self.steps, self.trained_steps_at_newest),) = database.execute(
            f"SELECT coalesce(sum({_STEPS}), 0), coalesce(max(trained_steps), 0) FROM uploads"
        )

    def _require_room(self, database: sqlite3.Connection, size: int) -> None:
        ((used,),) = database.execute(
            "SELECT (page_count - freelist_count) * page_size "
            "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        if used + size > self._max_bytes:
            limit = f"imitation.max_size, which is {self._max_bytes:,} bytes"
            raise StoreFullError(f"{self._path} has reached {limit}. Raise that, or move the file away")

    def _require_free_disk(self, size: int) -> None:
        if size > spare_bytes(self._path.parent):
            raise StorageError(f"the disk of {self._path} is nearly full, and the rest is kept for training")

    def _draw(
        self, database: sqlite3.Connection, steps: int, rng: random.Random
    ) -> Iterator[tuple[bytes, Fragment]]:
        if not stored_format(database, self._path, _FORMAT):
            self._count(database)  # The file has been moved away since it was opened.
            return
        blocks: list[dict[int, int]] = [{}]
        query = f"SELECT rowid, {_STEPS} FROM uploads ORDER BY client, sequence"
        for rowid, count in database.execute(query).fetchall():
            if sum(blocks[-1].values()) >= _BLOCK_STEPS:
                blocks.append({})
            if rowid not in self.damaged_rows:
                blocks[-1][rowid] = count
        chosen = []
        for index in rng.sample(range(len(blocks)), len(blocks)):
            if steps > 0:
                chosen.append(index)
                steps -= sum(blocks[index].values())
        source = "uploads LEFT JOIN checksums USING (client, sequence)"
        source = source if _has_checksums(database) else "uploads, (SELECT NULL AS crc32)"
        query = (
            f"SELECT CAST(client AS BLOB), CAST(data AS BLOB), crc32 FROM {source} WHERE uploads.rowid = ?"
        )
        # Blocks are read in the order of play, so that neighbouring ones can be joined.
        for rowid, count in (row for index in sorted(chosen) for row in blocks[index].items()):
            client, data, crc32 = database.execute(query, (rowid,)).fetchone() or (b"", b"", None)
            if pieces := self._decode_row(data or b"", crc32):
                yield from ((client, each) for each in pieces)
            else:
                self.damaged_rows = self.damaged_rows | {rowid: count}

    def _decode_row(self, data: bytes, crc32: int | None) -> list[Fragment]:
        """Returns no fragments if the row is damaged."""
        try:
            return decode(data, self._spaces) if crc32 in (None, zlib.crc32(data)) else []
        except ProtocolError:
            return []

    def _replace_file(self, damage: DamagedError) -> None:
        """Renames the damaged file, and begins a new one with the rows that can still be read."""
        names = (self._path.with_suffix(f".{number}.damaged") for number in itertools.count(1))
        kept = next(each for each in names if not (each.exists() or each.with_suffix(_UNCOPIED).exists()))
        _log.error("%s. It is put aside, and what can be read is copied from it.", damage)
        _rename(self._path, kept.with_suffix(_UNCOPIED))
        self._copy_readable_rows()
        self._transact(self._count)

    def _copy_readable_rows(self) -> None:
        """Copies from each file that has been put aside. Only then does it get the suffix `.damaged`."""

        def copy(source: Path, database: sqlite3.Connection) -> None:
            self._require_free_disk(source.stat().st_size)
            self._create_tables(database)
            for table, values in (("uploads", "?, ?, ?, ?, ?"), ("checksums", "?, ?, ?")):
                database.executemany(
                    f"INSERT OR IGNORE INTO {table} VALUES ({values})", readable_rows(source, table)
                )

        folder, stem = self._path.parent, self._path.stem
        for each in folder.glob(f"{stem}*{_UNCOPIED}"):
            try:
                self._transact(partial(copy, each))
                _rename(each, each.with_suffix(".damaged"))
            except StorageError as error:
                _log.error("Nothing could be copied from %s: %s", each, error)
        self.damaged_files = sorted([*folder.glob(f"{stem}*.damaged"), *folder.glob(f"{stem}*{_UNCOPIED}")])


def _rename(path: Path, to: Path) -> None:
    try:
        path.rename(to)
    except OSError as error:
        raise StorageError(f"{path} is damaged, and cannot be renamed: {error.strerror}") from error


def decode(data: bytes, spaces: Spaces) -> list[Fragment]:
    """Decodes one upload's demonstrations. Raises `ProtocolError` unless all of them may be trained on."""
    pieces = fragment.decode(data, spaces, memory_size=0)
    for each in pieces:
        if reason := fragment.invalid_reason(each, spaces):
            raise ProtocolError(f"in a demonstration, {reason}")
    return pieces


def _has_checksums(database: sqlite3.Connection) -> bool:
    return bool(database.execute("SELECT 1 FROM sqlite_master WHERE name = 'checksums'").fetchone())
