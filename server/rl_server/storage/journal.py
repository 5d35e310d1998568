"""A write-ahead log of what clients are sent: a run's model, weight stream and counters, in SQLite.

A delta is stored here before any client receives it. So no crash can leave a client ahead of the server, and
a version's number is never reused for other weights.
"""

import contextlib
import json
import sqlite3
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from rl_server.storage.counters import MAX_CURSORS, Counters, UploadCursor
from rl_server.storage.database import DamagedError, stored_format, transaction
from rl_server.stream.history import History
from rl_shared import schema
from rl_shared.errors import ProtocolError
from rl_shared.protocol import wire
from rl_shared.protocol.messages import PROTOCOL, Delta, Keyframe, Model, Welcome

_FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE messages (version INTEGER, message BLOB NOT NULL, crc32 INTEGER NOT NULL);
CREATE INDEX by_version ON messages (version);
CREATE TABLE senders (client BLOB PRIMARY KEY, sequence TEXT NOT NULL, steps TEXT NOT NULL);
CREATE TABLE tally (one INTEGER PRIMARY KEY, json TEXT NOT NULL);
PRAGMA user_version = {_FORMAT};
"""
"""The `Welcome` message is stored without a version, so it is never deleted with old versions.

Upload cursors are stored as text, because numbers from a client can exceed SQLite's signed 64-bit integers.
"""


class JournalState(NamedTuple):
    """A journal's contents. The thread that builds the run reads them, then the event loop owns them."""

    run: bytes
    model: Model
    history: History
    counters: Counters
    cursors: list[UploadCursor]


class Journal:
    """One run's journal file.

    The thread that builds the run calls `read` or `create`. Then disk threads call `append`, in turn.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def create(self, run: bytes, model: Model, keyframe: Keyframe, counters: Counters) -> None:
        """Starts the journal of a new run. Any earlier journal is renamed with the suffix `.old`."""
        with contextlib.suppress(FileNotFoundError):
            self._path.replace(self._path.with_suffix(".old"))
        with transaction(self._path, "the journal") as database:
            database.executescript(_SCHEMA)
            _insert(database, None, Welcome(PROTOCOL, run, 0, 0, 0, model))
            _insert(database, keyframe.version, keyframe)
            _set_counters(database, counters)

    def append(
        self,
        weights: Sequence[Delta | Keyframe],
        oldest: int,
        counters: Counters,
        cursors: Sequence[UploadCursor],
    ) -> None:
        """Stores weights, counters and cursors in one transaction, and deletes versions before `oldest`."""
        with transaction(self._path, "the journal") as database:
            for message in weights:
                _insert(database, message.version, message)
            database.execute("DELETE FROM messages WHERE version < ?", (oldest,))
            rows = [(client, str(sequence), str(steps)) for client, sequence, steps in cursors]
            database.executemany("INSERT OR REPLACE INTO senders VALUES (?, ?, ?)", rows)
            newest_evicted = "SELECT rowid FROM senders ORDER BY rowid DESC LIMIT 1 OFFSET ?"
            database.execute(f"DELETE FROM senders WHERE rowid <= ({newest_evicted})", (MAX_CURSORS,))
            _set_counters(database, counters)

    def read(self) -> JournalState:
        """Reads the whole journal.

        Raises `DamagedError` if it is corrupt, and `StorageError` if it is locked or out of reach.
        """
        with transaction(self._path, "the journal") as database:
            try:
                if not stored_format(database, self._path, _FORMAT):
                    raise ValueError("it is empty")
                return _read_state(database)
            except (ProtocolError, ValueError, TypeError, LookupError) as error:
                raise DamagedError(f"{self._path} is damaged: {error}") from error


def _insert(database: sqlite3.Connection, version: int | None, message: Welcome | Delta | Keyframe) -> None:
    data = wire.encode(message)
    database.execute("INSERT INTO messages VALUES (?, ?, ?)", (version, data, zlib.crc32(data)))


def _set_counters(database: sqlite3.Connection, counters: Counters) -> None:
    database.execute("INSERT OR REPLACE INTO tally VALUES (1, ?)", (json.dumps(asdict(counters)),))


def _read_state(database: sqlite3.Connection) -> JournalState:
    rows = database.execute("SELECT message, crc32 FROM messages ORDER BY version").fetchall()
    if any(zlib.crc32(data) != crc32 for data, crc32 in rows):
        raise ValueError("a message does not match its checksum")
    welcome, *weights = (wire.decode(data) for data, _ in rows)
    if not isinstance(welcome, Welcome) or welcome.model is None:
        raise ValueError("it has no model")
    keyframes = [each for each in weights if isinstance(each, Keyframe)]
    history = History.replayed(
        welcome.model, keyframes, [each for each in weights if isinstance(each, Delta)]
    )
    ((counters,),) = database.execute("SELECT json FROM tally")
    cursors = [
        UploadCursor(client, int(sequence), int(steps))
        for client, sequence, steps in database.execute("SELECT * FROM senders ORDER BY rowid")
    ]
    return JournalState(
        welcome.run, welcome.model, history, schema.read(Counters, json.loads(counters), "tally"), cursors
    )
