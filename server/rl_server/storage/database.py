"""Transactions and format checks for the data folder's SQLite files."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from rl_server.storage.data_folder import NewerFormatError, StorageError


@contextlib.contextmanager
def transaction(path: Path, label: str) -> Iterator[sqlite3.Connection]:
    """Opens a new connection for one transaction, so any thread may call it.

    The writes are on disk when the context ends. `label` names the file's contents in error messages.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            yield database
    except (OSError, sqlite3.Error) as error:
        raise StorageError(f"cannot use {label} in {path}: {error}") from error


def stored_format(database: sqlite3.Connection, path: Path, newest: int) -> int:
    """Returns the file's format number, or 0 if the file is empty. Raises if it is above `newest`."""
    found: int = database.execute("PRAGMA user_version").fetchone()[0]
    if found > newest:
        raise NewerFormatError(path, found, newest)
    return found
