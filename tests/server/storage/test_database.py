import os
import sqlite3
from pathlib import Path

import pytest

from rl_server.storage.data_folder import StorageError
from rl_server.storage.database import DamagedError, transaction

EXTRA = 3


def test_a_commit_and_the_new_folders_above_it_are_synced(tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda file: synced.add(Path(f"/proc/self/fd/{file}").resolve()))
    with transaction(tmp_path / "policies" / "new" / "file", "it") as database:
        assert database.execute("PRAGMA synchronous").fetchone() == (EXTRA,)
    assert synced == {tmp_path, tmp_path / "policies"}


@pytest.mark.parametrize(
    ("statement", "kind"),
    [
        ("SELECT * FROM gone", DamagedError),
        ("SELECT gone FROM rows", DamagedError),
        ("SELECT CAST(x'ff' AS TEXT)", DamagedError),
        ("INSERT INTO rows VALUES (zeroblob(100000))", StorageError),
        ("INSERT INTO rows VALUES (NULL)", StorageError),
    ],
)
def test_damage_is_told_apart_from_failures_that_leave_the_file_sound(statement, kind, tmp_path):
    sqlite3.connect(tmp_path / "file").execute("CREATE TABLE rows (data NOT NULL)").connection.close()
    with pytest.raises(StorageError) as raised, transaction(tmp_path / "file", "it") as database:
        database.execute("PRAGMA max_page_count = 4").execute(statement).fetchall()
    assert raised.type is kind
