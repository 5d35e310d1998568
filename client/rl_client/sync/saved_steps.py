"""Late steps on disk, so that neither an outage nor a restart of the game loses them.

The file is beside the weight cache, and all of this PC's games on one policy share it. Each row is the data
of one upload. Whichever game is next asked for late steps takes the oldest row and sends it.
"""

import sqlite3
import zlib
from collections.abc import Sequence
from pathlib import Path

from rl_client.buffer.outbox import Outbox
from rl_client.sync.database import Database
from rl_client.sync.uploader import EncodedSteps

MAX_BYTES = 256 << 20
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS uploads (run BLOB, client BLOB, steps INTEGER, crc32 INTEGER, data BLOB);
"""


class SavedSteps:
    """The file of unsent steps for one policy of one server. The network thread owns it.

    A storage error is logged and not raised. The steps that it costs are counted as dropped.
    """

    def __init__(self, path: Path, client: bytes, outbox: Outbox) -> None:
        self._database = Database(path, _SCHEMA, "Steps that cannot be sent now are not being kept")
        self._client, self._outbox = client, outbox
        self.own_steps = 0
        """The steps that this client has saved, and that it has not seen leave. Any thread may read it."""
        self._may_have_rows = True

    @property
    def exists(self) -> bool:
        """Whether the server took late steps when a game on this PC last joined it."""
        return self._database.exists

    def open_for(self, run: bytes) -> None:
        """Call it on joining a server that takes late steps. Those of another run mean nothing to it."""
        with self._database.ignoring_errors(), self._database.transaction() as db:
            self._drop(db, "run != ?", (run,), "stale")
        self._may_have_rows = True

    def discard(self) -> None:
        """Call it on joining a server that takes no late steps."""
        self._database.delete()
        self._count_all_dropped("stale")

    def recheck(self) -> None:
        """Lets `take` try again after an error, and notices if the file has been deleted."""
        if self.own_steps:
            self._may_have_rows = True
            if not self.exists:
                self._count_all_dropped("cache_full")

    def save(self, run: bytes, uploads: Sequence[EncodedSteps]) -> None:
        """Appends the uploads. Past `MAX_BYTES`, the oldest ones are deleted."""
        rows = [(run, self._client, each.steps, zlib.crc32(each.data), each.data) for each in uploads]
        steps = sum(each.steps for each in uploads)
        with self._database.ignoring_errors():
            with self._database.transaction() as db:
                db.executemany("INSERT INTO uploads VALUES (?, ?, ?, ?, ?)", rows)
            self.own_steps, self._may_have_rows, steps = self.own_steps + steps, True, 0
            with self._database.transaction() as db:
                while _used_bytes(db) > MAX_BYTES:
                    self._drop(db, "rowid = (SELECT min(rowid) FROM uploads)", (), "cache_full")
        self._outbox.count_dropped("cache_full", steps)

    def take(self, run: bytes) -> EncodedSteps | None:
        """Removes and returns the oldest upload. Once there is none, it looks no more until one is saved."""
        if not self._may_have_rows:
            return None
        self._may_have_rows = False
        with self._database.ignoring_errors():
            with self._database.transaction() as db:
                oldest = "SELECT rowid, client, steps, crc32, data FROM uploads WHERE run = ? ORDER BY rowid"
                if (row := db.execute(oldest, (run,)).fetchone()) is None:
                    self.own_steps = 0  # Another game has sent the rest.
                    return None
                rowid, client, steps, crc32, data = row
                self._may_have_rows = True
                if zlib.crc32(data) != crc32:
                    self._drop(db, "rowid = ?", (rowid,), "cache_full")
                    return None
                db.execute("DELETE FROM uploads WHERE rowid = ?", (rowid,))
            self.own_steps -= steps if client == self._client else 0
            return EncodedSteps(steps, data)
        return None

    def _count_all_dropped(self, reason: str) -> None:
        self._outbox.count_dropped(reason, self.own_steps)
        self.own_steps = 0

    def _drop(self, db: sqlite3.Connection, where: str, values: tuple[object, ...], reason: str) -> None:
        own = f"SELECT coalesce(sum(steps), 0) FROM uploads WHERE {where} AND client = ?"
        (steps,) = db.execute(own, (*values, self._client)).fetchone()
        db.execute(f"DELETE FROM uploads WHERE {where}", values)
        self._outbox.count_dropped(reason, steps)
        self.own_steps -= steps


def _used_bytes(db: sqlite3.Connection) -> int:
    pages, free, size = (
        db.execute(f"PRAGMA {x}").fetchone()[0] for x in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)
