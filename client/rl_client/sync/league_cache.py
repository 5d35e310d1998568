"""The league and the lesson on disk, so that a restarted game has its opponents without a download.

They have a file of their own beside the weight stream's. Like that one, it is only an optimisation.
"""

from functools import partial
from pathlib import Path

from rl_client.acting import lessons
from rl_client.sync.database import Database
from rl_client.sync.session import Session
from rl_client.sync.weight_receiver import VersionedReplica, WeightReceiver
from rl_shared.protocol import wire
from rl_shared.protocol.messages import League, Lesson, Message, Welcome

_SCHEMA = """
    CREATE TABLE IF NOT EXISTS latest (kind TEXT PRIMARY KEY, run BLOB, message BLOB);
    CREATE TABLE IF NOT EXISTS members (run BLOB, version INTEGER PRIMARY KEY, checksum BLOB, chain BLOB);
"""


class LeagueCache:
    """The file for one policy of one server. The network thread owns it, and other games may use it too."""

    def __init__(self, path: Path, session: Session) -> None:
        self._database, self._session = Database(path, _SCHEMA, "Doing without past versions"), session

    def load(self) -> None:
        """Gives the session what it had last time, for a start while the server is down."""
        session, receiver = self._session, self._session.receiver
        if receiver is None or not self._database.exists:
            return
        with self._database.ignoring_errors():
            with self._database.transaction() as db:
                rows = db.execute("SELECT message FROM latest WHERE run = ?", (receiver.run,)).fetchall()
            for message in (wire.decode(data) for (data,) in rows):
                if isinstance(message, Lesson):
                    session.lesson = lessons.checked(message)
                elif isinstance(message, League):
                    session.league.set_roster(message, receiver)
            session.league.load(partial(self._read_member, receiver), receiver)

    def note(self, message: Message) -> None:
        """Call it once the session has handled a message."""
        session, receiver = self._session, self._session.receiver
        if receiver is None:
            return
        members, session.league.unsaved = session.league.unsaved, []
        with self._database.ignoring_errors():
            if isinstance(message, Welcome | Lesson) and (session.lesson or self._database.exists):
                self._save_latest("lesson", receiver.run, session.lesson)
            if isinstance(message, League):
                self._save_latest("league", receiver.run, message)
                session.league.load(partial(self._read_member, receiver), receiver)
            for version, replica in members:
                row = receiver.run, version, replica.checksum, receiver.as_chain(replica)
                with self._database.transaction() as db:
                    db.execute("INSERT OR REPLACE INTO members VALUES (?, ?, ?, ?)", row)

    def clear(self) -> None:
        self._database.delete()

    def _save_latest(self, kind: str, run: bytes, message: Lesson | League | None) -> None:
        with self._database.transaction() as db:
            db.execute("DELETE FROM latest WHERE kind = ?", (kind,))
            db.execute("DELETE FROM members WHERE run != ?", (run,))
            if message is not None:
                db.execute("INSERT INTO latest VALUES (?, ?, ?)", (kind, run, wire.encode(message)))
            if isinstance(message, League):
                # A later version may be one that another game has heard of first.
                stored = [version for (version,) in db.execute("SELECT version FROM members")]
                gone = {x for x in stored if x < max(message.versions, default=0)} - {*message.versions}
                db.executemany("DELETE FROM members WHERE version = ?", [(each,) for each in gone])

    def _read_member(self, receiver: WeightReceiver, version: int) -> VersionedReplica | None:
        with self._database.transaction() as db:
            query = "SELECT checksum, chain FROM members WHERE run = ? AND version = ?"
            row = db.execute(query, (receiver.run, version)).fetchone()
        return None if row is None else receiver.rebuild(version, *row)
