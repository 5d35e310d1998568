"""A policy's figures over its trained steps, in a file that never grows past a few hundred points."""

import json
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rl_server.storage.database import stored_format, transaction

MAX_POINTS, MAX_SERIES = 256, 96
_FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS points (steps INTEGER PRIMARY KEY, figures TEXT NOT NULL);
PRAGMA user_version = {_FORMAT};
COMMIT;
"""


class Point(NamedTuple):
    steps: int
    figures: dict[str, float]
    """By their keys in the status, such as `return_mean` and `metrics/won`."""


class Curves:
    """Any thread may use it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._connect = partial(transaction, path, "the curves")

    def add(self, point: Point) -> None:
        """The steps so far are cut into equal stretches, and each keeps its newest point."""
        stretch = 1 << (point.steps // MAX_POINTS).bit_length()
        short = {name: float(f"{value:.6g}") for name, value in point.figures.items()}
        with self._connect() as database:
            if not stored_format(database, self._path, _FORMAT):
                database.executescript(_SCHEMA)
            # Later ones are from learning that a crash has undone.
            database.execute("DELETE FROM points WHERE steps >= ?", (point.steps,))
            database.execute("INSERT INTO points VALUES (?, ?)", (point.steps, json.dumps(short)))
            newest = "SELECT max(steps) FROM points GROUP BY steps / ?"
            database.execute(f"DELETE FROM points WHERE steps NOT IN ({newest})", (stretch,))

    def read(self, first_steps: int = 0) -> tuple[list[int], dict[str, list[float | None]]]:
        """The steps of each point, and a column for each figure."""
        if not self._path.exists():
            return [], {}
        with self._connect() as database:
            if not stored_format(database, self._path, _FORMAT):
                return [], {}
            query = "SELECT steps, figures FROM points WHERE steps >= ? ORDER BY steps"
            rows = [(steps, json.loads(text)) for steps, text in database.execute(query, (first_steps,))]
        names = islice(dict.fromkeys(name for _, figures in rows[::-1] for name in figures), MAX_SERIES)
        return [steps for steps, _ in rows], {name: [each.get(name) for _, each in rows] for name in names}
