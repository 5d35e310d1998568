"""What the data folder's SQLite files have in common."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from rl_server.storage.data_folder import NewerFormatError, StorageError


@contextlib.contextmanager
def transaction(path: Path, what: str) -> Iterator[sqlite3.Connection]:
    """On a connection of its own, so any thread may ask. What it writes is on the disk when it ends."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            yield database
    except (OSError, sqlite3.Error) as error:
        raise StorageError(f"cannot use {what} in {path}: {error}") from error


def stored_format(database: sqlite3.Connection, path: Path, newest: int) -> int:
    """0 for a file that holds nothing yet."""
    found: int = database.execute("PRAGMA user_version").fetchone()[0]
    if found > newest:
        raise NewerFormatError(path, found, newest)
    return found
