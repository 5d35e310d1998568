"""Late steps on disk, so that neither an outage nor a restart of the game loses them.

The file is beside the weight cache, and all of this PC's games on one policy share it. Each row is the data
of one upload. Whichever game is next asked for late steps takes the oldest row and sends it.

A file is named after the server's address, which may change. Rows name their run, which does not. So a game
also sends the rows of its run that it finds in the folder's other files.
"""

import sqlite3
import zlib
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from rl_client.buffer.outbox import Outbox
from rl_client.sync.database import Database
from rl_client.sync.uploader import EncodedSteps

MAX_BYTES = 256 << 20
MAX_UNWRITTEN_BYTES = 16 << 20
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS uploads (run BLOB, client BLOB, steps INTEGER, crc32 INTEGER, data BLOB);
"""


class SavedSteps:
    """The file of unsent steps for one policy of one server. The network thread owns it.

    A storage error is logged and not raised. Uploads that cannot be written wait in memory, and steps that
    are lost are counted as dropped.
    """

    def __init__(self, path: Path, client: bytes, outbox: Outbox) -> None:
        self._database = Database(path, _SCHEMA, "Steps that cannot be sent now are not being kept")
        self._client, self._outbox = client, outbox
        self._written_steps = self._unwritten_steps = 0
        self._unwritten: deque[tuple[bytes, EncodedSteps]] = deque()
        """Uploads with their runs."""
        self._may_have_rows = True
        self._other_files: list[SavedSteps] | None = None
        """Those that may have rows of this run. They are listed once, at the first join."""

    @property
    def own_steps(self) -> int:
        """The steps that this client has saved, and that it has not seen leave. Any thread may read it."""
        return self._written_steps + self._unwritten_steps

    @property
    def exists(self) -> bool:
        """Whether the server took late steps when a game on this PC last joined it."""
        return self._database.exists

    def open_for(self, run: bytes) -> None:
        """Call it on joining a server that takes late steps. Those of another run mean nothing to it."""
        with self._database.ignoring_errors(), self._database.transaction() as db:
            self._drop(db, "run != ?", (run,), "stale")
            if self._other_files is None:
                own = self._database.path
                others = (path for path in own.parent.glob(f"*{own.suffix}") if path != own)
                self._other_files = [SavedSteps(path, self._client, self._outbox) for path in others]
        while self._unwritten and self._unwritten[0][0] != run:
            self._outbox.count_dropped("stale", self._pop_unwritten().steps)
        self._may_have_rows = True

    def discard(self) -> None:
        """Call it on joining a server that takes no late steps."""
        self._database.delete()
        self._count_written_dropped("stale")
        self._drop_unwritten("stale")

    def close(self) -> None:
        self._write()
        self._drop_unwritten("cache_full")

    def recheck(self) -> None:
        """Lets `take` try again after an error, and notices if the file has been deleted."""
        if self._written_steps:
            self._may_have_rows = True
            if not self.exists:
                self._count_written_dropped("cache_full")

    def save(self, run: bytes, uploads: Sequence[EncodedSteps]) -> None:
        """Appends the uploads. Past `MAX_BYTES`, the oldest ones are deleted."""
        self.recheck()  # Writing would make a deleted file anew.
        self._unwritten.extend((run, each) for each in uploads)
        self._unwritten_steps += sum(each.steps for each in uploads)
        self._write()
        excess = sum(len(each.data) for _, each in self._unwritten) - MAX_UNWRITTEN_BYTES
        while excess > 0:
            oldest = self._pop_unwritten()
            self._outbox.count_dropped("cache_full", oldest.steps)
            excess -= len(oldest.data)

    def take(self, run: bytes) -> EncodedSteps | None:
        """Removes and returns an upload. Once there is none, it looks no more until one is saved."""
        if self._unwritten:
            return self._pop_unwritten()
        return self._take_written(run) or self._take_from_other_files(run)

    def _take_from_other_files(self, run: bytes) -> EncodedSteps | None:
        while self._other_files:
            other = self._other_files[-1]
            if not (other._may_have_rows and other.exists):
                self._other_files.pop()
            elif upload := other._take_written(run):
                return upload
        return None

    def _take_written(self, run: bytes) -> EncodedSteps | None:
        if not self._may_have_rows:
            return None
        self._may_have_rows = False
        with self._database.ignoring_errors():
            with self._database.transaction() as db:
                oldest = "SELECT rowid, client, steps, crc32, data FROM uploads WHERE run = ? ORDER BY rowid"
                if (row := db.execute(oldest, (run,)).fetchone()) is None:
                    self._written_steps = 0  # Another game has sent the rest.
                    return None
                rowid, client, steps, crc32, data = row
                self._may_have_rows = True
                if zlib.crc32(data) != crc32:
                    self._drop(db, "rowid = ?", (rowid,), "cache_full")
                    return None
                db.execute("DELETE FROM uploads WHERE rowid = ?", (rowid,))
            self._written_steps -= steps if client == self._client else 0
            return EncodedSteps(steps, data)
        return None

    def _write(self) -> None:
        if not self._unwritten:
            return
        rows = ((run, self._client, x.steps, zlib.crc32(x.data), x.data) for run, x in self._unwritten)
        with self._database.ignoring_errors():
            with self._database.transaction() as db:
                db.executemany("INSERT INTO uploads VALUES (?, ?, ?, ?, ?)", rows)
            self._written_steps, self._unwritten_steps = self.own_steps, 0
            self._unwritten, self._may_have_rows = deque(), True
            with self._database.transaction() as db:
                while _used_bytes(db) > MAX_BYTES:
                    self._drop(db, "rowid = (SELECT min(rowid) FROM uploads)", (), "cache_full")

    def _pop_unwritten(self) -> EncodedSteps:
        _, oldest = self._unwritten.popleft()
        self._unwritten_steps -= oldest.steps
        return oldest

    def _drop_unwritten(self, reason: str) -> None:
        while self._unwritten:
            self._outbox.count_dropped(reason, self._pop_unwritten().steps)

    def _count_written_dropped(self, reason: str) -> None:
        self._outbox.count_dropped(reason, self._written_steps)
        self._written_steps = 0

    def _drop(self, db: sqlite3.Connection, where: str, values: tuple[object, ...], reason: str) -> None:
        own = f"SELECT coalesce(sum(steps), 0) FROM uploads WHERE {where} AND client = ?"
        (steps,) = db.execute(own, (*values, self._client)).fetchone()
        db.execute(f"DELETE FROM uploads WHERE {where}", values)
        self._outbox.count_dropped(reason, steps)
        self._written_steps -= steps


def _used_bytes(db: sqlite3.Connection) -> int:
    pages, free, size = (
        db.execute(f"PRAGMA {x}").fetchone()[0] for x in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)
