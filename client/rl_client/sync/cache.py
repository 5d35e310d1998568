"""The weight stream on disk, so that a restarted game, or another on this PC, downloads only what it lacks.

The cache is an SQLite file of protocol messages, written as they arrive: a `welcome`, a keyframe, the deltas
since, and the chunks of a keyframe that is still downloading. It is only an optimisation: a missing, damaged
or unwritable cache costs a download and nothing else.
"""

import hashlib
import sqlite3
from collections.abc import Sequence
from pathlib import Path

from rl_client.sync.database import Database
from rl_client.sync.weight_receiver import WeightReceiver, Weights
from rl_shared.protocol import wire
from rl_shared.protocol.messages import PROTOCOL, Delta, Keyframe, Message, Welcome

_MAX_DELTAS = 256
"""One keyframe replaces the stored stream past this many deltas, or past twice the size of the weights."""
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS model (run BLOB, message BLOB);
    CREATE TABLE IF NOT EXISTS stream (version INTEGER, message BLOB);
    CREATE TABLE IF NOT EXISTS begun (version INTEGER, reach INTEGER, message BLOB);
"""


class Cache:
    """The cache file for one policy of one server. The network thread owns it.

    Other processes may use the same file at the same time. A storage error is logged and not raised.
    """

    def __init__(self, folder: Path, url: str, policy: str) -> None:
        key = hashlib.sha256(f"{url} {policy}".encode()).hexdigest()[:24]
        self.path = folder / f"{key}.v1.sqlite"
        self._database = Database(self.path, _SCHEMA, "Doing without the cache")
        self._seen_run: bytes | None = None

    def load(self, current: WeightReceiver | None = None) -> WeightReceiver | None:
        """Returns a receiver with the stored weights if they are ahead of `current`, and otherwise `current`.

        Weights of another run count as ahead if that run was stored since this object last used the file.
        """
        with self._database.ignoring_errors():
            with self._database.transaction() as db:
                run = _stored_run(db)
                is_new_run, self._seen_run = run != self._seen_run, run
                if current and not (
                    _stored_progress(db) > _receiver_progress(current) if run == current.run else is_new_run
                ):
                    return current
                tables = [_messages(db, table) for table in ("model", "stream", "begun")]
            # Rebuilding may take seconds, so it happens outside the transaction, which would block other
            # games.
            return _rebuild_receiver(*tables) or current
        return current

    def store(self, receiver: WeightReceiver, messages: Sequence[Weights]) -> None:
        """Stores messages that `receiver` has just applied, unless another game has stored them already."""
        with self._database.ignoring_errors(), self._database.transaction() as db:
            if _stored_run(db) != receiver.run:
                _clear(db, "model", "stream", "begun")
                welcome = Welcome(PROTOCOL, receiver.run, 0, 0, 0, receiver.model)
                db.execute("INSERT INTO model VALUES (?, ?)", (receiver.run, wire.encode(welcome)))
            self._seen_run = receiver.run
            if isinstance(messages[-1], Keyframe):
                _store_chunk(db, messages[-1])
            if receiver.shared is not None and receiver.shared.version > _stored_progress(db)[0]:
                _store_version(db, receiver, [each for each in messages if isinstance(each, Delta)])

    def clear(self) -> None:
        with self._database.ignoring_errors(), self._database.transaction() as db:
            _clear(db, "model", "stream", "begun")


def _stored_run(db: sqlite3.Connection) -> bytes | None:
    run: bytes | None = db.execute("SELECT max(run) FROM model").fetchone()[0]
    return run


def _stored_progress(db: sqlite3.Connection) -> tuple[int, int]:
    """Returns the newest stored version (-1 if none), and the stored bytes of a partial keyframe."""
    (version,) = db.execute("SELECT coalesce(max(version), -1) FROM stream").fetchone()
    return version, _partial_keyframe(db)[1]


def _receiver_progress(receiver: WeightReceiver) -> tuple[int, int]:
    version, begun = receiver.holding.version, receiver.holding.begun
    return -1 if version is None else version, 0 if begun is None else begun.received


def _partial_keyframe(db: sqlite3.Connection) -> tuple[int | None, int]:
    """Returns the version of the partly downloaded keyframe, and how many of its bytes are stored."""
    return db.execute("SELECT version, reach FROM begun ORDER BY rowid DESC LIMIT 1").fetchone() or (None, 0)


def _clear(db: sqlite3.Connection, *tables: str) -> None:
    for table in tables:
        db.execute(f"DELETE FROM {table}")


def _store_chunk(db: sqlite3.Connection, chunk: Keyframe) -> None:
    """Stores a chunk if it starts or continues the partial keyframe. A complete one replaces the stream."""
    if chunk.version <= _stored_progress(db)[0]:
        return
    if not chunk.offset and _partial_keyframe(db)[0] != chunk.version:
        _clear(db, "begun")
    elif _partial_keyframe(db) != (chunk.version, chunk.offset):
        return
    end = chunk.offset + len(chunk.data)
    db.execute("INSERT INTO begun VALUES (?, ?, ?)", (chunk.version, end, wire.encode(chunk)))
    if end == chunk.size:
        _clear(db, "stream")
        db.execute("INSERT INTO stream SELECT version, message FROM begun ORDER BY rowid")
        _clear(db, "begun")


def _store_version(db: sqlite3.Connection, receiver: WeightReceiver, deltas: list[Delta]) -> None:
    """Appends deltas to the stream. A stream with a gap, or a long one, is replaced by a keyframe."""
    assert receiver.shared is not None
    version, replica = receiver.shared
    totals = "SELECT min(version), max(version), total(length(message)) FROM stream"
    first, last, size = db.execute(totals).fetchone()
    new: list[Weights] = [each for each in deltas if last is not None and each.version > last]
    follows = bool(new) and last + len(new) == version
    if not follows or version - first > _MAX_DELTAS or size > max(8 * replica.size, 1 << 20):
        _clear(db, "stream")
        new = [receiver.keyframe()]
    db.executemany("INSERT INTO stream VALUES (?, ?)", [(each.version, wire.encode(each)) for each in new])
    db.execute("DELETE FROM begun WHERE version <= ?", (version,))


def _messages(db: sqlite3.Connection, table: str) -> list[Message]:
    return [wire.decode(message) for (message,) in db.execute(f"SELECT message FROM {table} ORDER BY rowid")]


def _rebuild_receiver(
    model: list[Message], stream: list[Message], begun: list[Message]
) -> WeightReceiver | None:
    if not (model and isinstance(welcome := model[0], Welcome) and welcome.model):
        return None
    receiver = WeightReceiver(welcome.run, welcome.model)
    for chunk in stream + begun:
        if isinstance(chunk, Keyframe):
            receiver.apply(chunk)
    receiver.postponed = [each for each in stream if isinstance(each, Delta)]
    return receiver
