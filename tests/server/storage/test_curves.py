import sqlite3
from itertools import pairwise

import pytest

from rl_server.storage.curves import MAX_POINTS, MAX_SERIES, Curves, Point
from rl_server.storage.data_folder import NewerFormatError


@pytest.fixture
def curves(tmp_path):
    return Curves(tmp_path / "curves.sqlite")


def test_a_long_run_keeps_few_points_spread_over_all_of_it(curves):
    for version in range(1, 601):
        curves.add(Point(1536 * version, {"version": version}))
    steps, series = curves.read()
    assert MAX_POINTS / 2 <= len(steps) <= MAX_POINTS
    assert steps == [1536 * version for version in series["version"]]
    assert steps[-1] == 1536 * 600
    assert max(later - earlier for earlier, later in pairwise([0, *steps])) < steps[-1] / 100


def test_points_that_a_crash_has_undone_are_replaced(curves):
    for steps, figures in [(10, {"a": 1}), (20, {"a": 2}), (30, {"a": 3}), (20, {"b": 1 / 3})]:
        curves.add(Point(steps, figures))
    assert curves.read() == ([10, 20], {"a": [1, None], "b": [None, 0.333333]})
    assert curves.read(20) == ([20], {"b": [0.333333]})


def test_a_game_that_keeps_inventing_names_cannot_grow_the_answer(curves):
    for steps in range(3):
        curves.add(Point(steps, {"return_mean": 1} | {f"metrics/{steps} {n}": n for n in range(200)}))
    series = curves.read()[1]
    assert (len(series), series["return_mean"]) == (MAX_SERIES, [1, 1, 1])


def test_a_later_releases_file_is_left_alone(curves, tmp_path):
    sqlite3.connect(tmp_path / "curves.sqlite").execute("PRAGMA user_version = 2").connection.close()
    with pytest.raises(NewerFormatError):
        curves.add(Point(0, {}))
