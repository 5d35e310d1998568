import contextlib
import random
import shutil
import sqlite3

import numpy as np
import pytest

from rl_server.storage import demonstrations
from rl_server.storage.data_folder import StorageError
from rl_server.storage.demonstrations import Demonstrations, StoreFullError
from rl_shared.rollouts.fragment import encode
from tests.support.games import DISCRETE, fragment

STEPS, UPLOADS, PAGE = 100, 20, 4096
DATA = [encode([fragment(STEPS, seed=episode)], DISCRETE) for episode in range(UPLOADS + 1)]


def add(store, episode):
    store.add(b"client", episode, STEPS, DATA[episode], trained_steps=0)


def episodes(store):
    return [each.episode for each in store.sample(10**6, random.Random(0))]


def edit(path, statement, *values):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute(statement, values)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    store = Demonstrations(path := tmp_path_factory.mktemp("recorded") / "demonstrations.sqlite", DISCRETE)
    for episode in range(UPLOADS):
        add(store, episode)
    return path.read_bytes()


@pytest.fixture
def path(recorded, tmp_path):
    (path := tmp_path / "demonstrations.sqlite").write_bytes(recorded)
    return path


@pytest.mark.parametrize(
    ("data", "has_checksums"),
    [
        (bytes(len(DATA[1])), False),
        (DATA[1][:-9], False),
        ("text", False),
        (b"", False),
        (encode([fragment(STEPS, rewards=np.full(STEPS, np.nan, np.float32))], DISCRETE), False),
        (DATA[5], True),
    ],
    ids=["zeros", "cut short", "text", "empty", "not finite", "other values"],
)
def test_a_damaged_row_is_skipped_counted_and_left_in_the_file(data, has_checksums, path):
    edit(path, "UPDATE uploads SET data = ? WHERE rowid = 2", data)
    if not has_checksums:
        edit(path, "DROP TABLE checksums")
    store, before = Demonstrations(path, DISCRETE), path.read_bytes()
    for _ in range(2):
        assert episodes(store) == [0, *range(2, UPLOADS)]
        assert store.damaged_rows == {2: STEPS}
    assert "100 steps are in 1 damaged row" in store.problem
    assert path.read_bytes() == before


@pytest.mark.parametrize("steps", ["text", -1, 2**63 - 1])
def test_a_damaged_count_hides_no_demonstration(steps, path):
    edit(path, "UPDATE uploads SET steps = ? WHERE rowid = 2", steps)
    assert episodes(Demonstrations(path, DISCRETE)) == list(range(UPLOADS))


DAMAGE = {
    "header": (lambda whole: bytes(100) + whole[100:], 0),
    "table name": (lambda whole: whole.replace(b"uploads", b"uplaods"), 0),
    "spaces": (lambda whole: whole.replace(b'[{"', b"[{?"), UPLOADS),
    "one page": (lambda whole: whole[: -3 * PAGE] + b"\xff" * PAGE + whole[-2 * PAGE :], UPLOADS - 3),
    "cut short": (lambda whole: whole[: -2 * PAGE], UPLOADS - 5),
}


@pytest.mark.parametrize(
    ("damage", "found_by"), [*((each, "opening") for each in DAMAGE), ("one page", "use"), ("header", "use")]
)
def test_a_damaged_file_is_kept_and_shown_and_its_readable_rows_go_on(damage, found_by, path):
    (spoil, at_least), store = DAMAGE[damage], Demonstrations(path, DISCRETE)
    path.write_bytes(damaged := spoil(path.read_bytes()))
    if found_by == "opening":
        store = Demonstrations(path, DISCRETE)
    saved = episodes(store)
    assert at_least <= len(saved) == store.steps / STEPS
    add(store, UPLOADS)
    for each in (store, Demonstrations(path, DISCRETE)):
        assert episodes(each) == [*saved, UPLOADS]
        assert [file.read_bytes() for file in each.damaged_files] == [damaged]
        assert "demonstrations.1.damaged is damaged" in each.problem


def test_a_second_damaged_file_does_not_replace_the_first(path):
    store = Demonstrations(path, DISCRETE)
    for garbage in (b"first" * 99, b"second" * 99):
        path.write_bytes(garbage)
        add(store, 0)
    assert [file.read_bytes()[:5] for file in store.damaged_files] == [b"first", b"secon"]


@pytest.mark.parametrize("sampled_first", [False, True])
def test_a_file_that_is_moved_away_is_begun_again(sampled_first, path):
    store = Demonstrations(path, DISCRETE)
    path.unlink()
    assert not (sampled_first and episodes(store))
    add(store, UPLOADS)
    assert (episodes(store), store.steps, store.problem) == ([UPLOADS], STEPS, None)


def test_a_file_that_cannot_be_read_just_now_is_left_as_it_is(path, monkeypatch):
    store, connect = Demonstrations(path, DISCRETE), sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda path: connect(path, timeout=0))
    with contextlib.closing(connect(path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert (episodes(store), "locked" in store.problem) == ([], True)
    with store._lock:
        monkeypatch.setattr(demonstrations, "_WAIT_FOR_WRITE_S", 0)
        assert (episodes(store), "waiting for the disk" in store.problem) == ([], True)
    assert (len(episodes(store)), store.problem) == (UPLOADS, None)


def test_the_file_stops_growing_at_its_bound(tmp_path):
    store = Demonstrations(path := tmp_path / "demonstrations.sqlite", DISCRETE, max_bytes=12 * PAGE)
    with pytest.raises(StoreFullError, match=r"imitation\.max_size"):  # noqa: PT012
        for episode in range(UPLOADS):
            add(store, episode)
    assert 11 * PAGE <= path.stat().st_size <= 12 * PAGE
    assert episodes(store) == list(range(episode))


def test_a_store_past_its_bound_opens_whole_and_still_confirms_what_it_has(path):
    store = Demonstrations(path, DISCRETE, max_bytes=1)
    add(store, 3)
    with pytest.raises(StoreFullError):
        add(store, UPLOADS)
    assert (episodes(store), store.steps) == (list(range(UPLOADS)), UPLOADS * STEPS)


def test_demonstrations_leave_the_last_of_the_disk_to_the_journal(path, monkeypatch):
    store, disk = Demonstrations(path, DISCRETE), shutil.disk_usage(path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk._replace(total=10**12, free=10**9))
    with pytest.raises(StorageError, match="nearly full"):
        add(store, UPLOADS)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk._replace(total=10**9, free=2 * 10**8))
    add(store, UPLOADS)
    assert store.steps == (UPLOADS + 1) * STEPS


def test_rows_that_a_full_disk_kept_from_being_copied_are_copied_at_the_next_start(path, monkeypatch):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 0")
    full = shutil.disk_usage(path.parent)._replace(free=0)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: full)
        store = Demonstrations(path, DISCRETE)
    assert (store.steps, "nothing could be copied from it yet. Keep it" in store.problem) == (0, True)
    store = Demonstrations(path, DISCRETE)
    assert (len(episodes(store)), [each.suffix for each in store.damaged_files]) == (UPLOADS, [".damaged"])
