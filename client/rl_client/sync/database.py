"""An SQLite file in the cache folder. Other games may use it at the same time, and none depends on it."""

import contextlib
import logging
import os
import sqlite3
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

_log = logging.getLogger(__name__)

_PRAGMAS = "PRAGMA auto_vacuum = FULL; PRAGMA synchronous = OFF;"

_transaction_lock = threading.RLock()
"""A fork waits for this, because a child forked during a transaction would find the file locked for ever."""
if sys.platform != "win32":
    os.register_at_fork(
        before=_transaction_lock.acquire,
        after_in_parent=_transaction_lock.release,
        after_in_child=_transaction_lock.release,
    )


class Database:
    """Opens the file anew for each transaction. The network thread owns it."""

    def __init__(self, path: Path, schema: str, consequence: str) -> None:
        """`consequence` begins the warning that is logged when the file cannot be used."""
        self.path, self._schema, self._consequence = path, schema, consequence
        self._last_error: str | None = None

    @property
    def exists(self) -> bool:
        with contextlib.suppress(OSError):
            return self.path.exists()
        return False

    def delete(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with (
            _transaction_lock,
            contextlib.closing(sqlite3.connect(self.path, isolation_level=None)) as db,
            db,
        ):
            db.executescript(f"{_PRAGMAS} {self._schema} BEGIN IMMEDIATE;")
            yield db

    @contextlib.contextmanager
    def ignoring_errors(self) -> Iterator[None]:
        """Logs and suppresses storage errors, and deletes the file if it is damaged."""
        try:
            yield
        except Exception as error:
            if self._last_error != str(error):
                _log.warning("%s in %s: %s", self._consequence, self.path, str(error) or repr(error))
            self._last_error = str(error)
            only_busy_or_full = isinstance(error, OSError | MemoryError | sqlite3.OperationalError)
            if not only_busy_or_full:
                self.delete()
