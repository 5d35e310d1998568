"""Transactions and format checks for the data folder's SQLite files."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from rl_server.storage.data_folder import NewerFormatError, StorageError, make_folder

_DAMAGE_MESSAGES = "no such table", "no such column", "unsupported file format", "Could not decode"
"""SQLite reports these as `OperationalError`, as it does a full disk or a lock."""
_MAX_LOST_ROWS = 10_000
"""After this many unreadable rowids in a row, a damaged table is taken to have ended."""


class DamagedError(StorageError):
    """A file's contents are not what was written, so retrying will not help."""


@contextlib.contextmanager
def transaction(path: Path, label: str) -> Iterator[sqlite3.Connection]:
    """Opens a new connection for one transaction, so any thread may call it.

    The writes are on disk when the context ends. `label` names the file's contents in error messages.
    Raises `DamagedError` if the file is corrupt, and `StorageError` if it is locked, full or out of reach.
    """
    try:
        make_folder(path.parent)
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            # Deleting the rollback journal is what commits. Only EXTRA syncs that deletion, and without it a
            # power cut could undo a transaction that had ended.
            database.execute("PRAGMA synchronous = EXTRA")
            yield database
    except (OSError, sqlite3.Error) as error:
        if is_damage(error):
            raise DamagedError(f"{path} is damaged: {error}") from error
        raise StorageError(f"cannot use {label} in {path}: {error}") from error


def is_damage(error: Exception) -> bool:
    """Whether SQLite has found a file corrupt, or without the tables that its format has."""
    if isinstance(error, sqlite3.OperationalError):
        return str(error).startswith(_DAMAGE_MESSAGES)
    return type(error) is sqlite3.DatabaseError  # Only a corrupt file raises the base class itself.


def readable_rows(path: Path, table: str) -> Iterator[tuple[object, ...]]:
    """Yields what can still be read of a damaged file's table. It does not change the file."""
    with contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as database:
        database.execute("PRAGMA writable_schema = ON")  # SQLite then reads a file that has been cut short.
        rowid = last_found = 0
        # A scan would end at the first bad page, so each row is looked up by itself.
        while (rowid := rowid + 1) <= last_found + _MAX_LOST_ROWS:
            with contextlib.suppress(sqlite3.DatabaseError):
                if row := database.execute(f"SELECT * FROM {table} WHERE rowid = ?", (rowid,)).fetchone():
                    last_found = rowid
                    yield row


def stored_format(database: sqlite3.Connection, path: Path, newest: int) -> int:
    """Returns the file's format number, or 0 if the file is empty. Raises if it is above `newest`."""
    found: int = database.execute("PRAGMA user_version").fetchone()[0]
    if found > newest:
        raise NewerFormatError(path, found, newest)
    return found
