import shutil
from types import SimpleNamespace

import pytest

from rl_server.replay.store import Record, ReplayStore
from rl_server.storage.data_folder import StorageError, spare_bytes

RECORDS = [Record(bytes([n] * 16), 1024, bytes([n] * 972)) for n in range(40)]
"""Each takes 1,000 bytes, and four fill a segment."""


def opened(folder, max_bytes=10**6):
    return ReplayStore(folder / "replay", max_bytes, step_bytes=16)


def contents(store):
    return [record for segment in store.segments for record in store.read(segment)]


def files(folder):
    return sorted((folder / "replay").iterdir())


def test_a_limit_of_zero_frees_what_an_earlier_start_stored(tmp_path):
    opened(tmp_path).append(RECORDS)
    opened(tmp_path, max_bytes=0).append(RECORDS[:1])
    assert files(tmp_path) == []


def test_uploads_come_back_as_they_came_after_a_restart(tmp_path):
    opened(tmp_path).append(RECORDS[:10])
    (store := opened(tmp_path)).append(RECORDS[10:])
    assert contents(store) == contents(opened(tmp_path)) == RECORDS
    assert (store.steps, store.size) == (opened(tmp_path).steps, opened(tmp_path).size) == (40 * 1024, 40_000)
    assert {path.stat().st_mode & 0o777 for path in files(tmp_path)} == {0o600}


def test_the_oldest_goes_first_and_the_files_stay_within_the_limit(tmp_path):
    store = opened(tmp_path, max_bytes=10_500)
    for record in RECORDS:
        store.append([record])
        assert sum(path.stat().st_size for path in files(tmp_path)) <= 10_500
    assert contents(store) == RECORDS[-10:]


def test_a_limit_of_zero_stores_nothing(tmp_path):
    opened(tmp_path, max_bytes=0).append(RECORDS)
    assert files(tmp_path) == []


@pytest.mark.parametrize("kept_bytes", [0, 10, 500, 1010, 1999])
def test_a_crash_costs_only_the_torn_record(tmp_path, kept_bytes):
    opened(tmp_path).append(RECORDS[:6])
    last = files(tmp_path)[-1]
    last.write_bytes(last.read_bytes()[:kept_bytes])
    (store := opened(tmp_path)).append(RECORDS[6:8])
    assert contents(store) == RECORDS[: 4 + kept_bytes // 1000] + RECORDS[6:8]


@pytest.mark.parametrize(("offset", "lost"), [(1500, [1]), (1006, [1, 2, 3])], ids=["data", "length"])
def test_damage_stays_within_its_segment(tmp_path, offset, lost):
    opened(tmp_path).append(RECORDS[:8])
    damaged = bytearray(files(tmp_path)[0].read_bytes())
    damaged[offset] ^= 0xFF
    files(tmp_path)[0].write_bytes(damaged)
    assert contents(opened(tmp_path)) == [each for n, each in enumerate(RECORDS[:8]) if n not in lost]


def test_it_leaves_an_eighth_of_a_small_disk_free_which_has_room_for_demonstrations(tmp_path, monkeypatch):
    store, others = opened(tmp_path), 77_500

    def usage(_):
        return SimpleNamespace(total=100_000, free=100_000 - others - store.size)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    store.append(RECORDS)
    assert contents(store) == RECORDS[-8:]
    assert spare_bytes(tmp_path) >= 2500
    others = 99_000
    store.make_room()
    assert files(tmp_path) == []
    with pytest.raises(StorageError, match="nearly full"):
        store.append(RECORDS)
