"""A policy's training curves, in an SQLite file that is downsampled to at most a few hundred points."""

import json
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rl_server.storage.database import stored_format, transaction

MAX_POINTS, MAX_SERIES = 256, 104
_FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS points (steps INTEGER PRIMARY KEY, figures TEXT NOT NULL);
PRAGMA user_version = {_FORMAT};
COMMIT;
"""


class Point(NamedTuple):
    """A policy's figures after some number of trained steps. Any thread may read it."""

    steps: int
    figures: dict[str, float]
    """The values by their keys in the status, such as `return_mean` and `metrics/won`."""


class Curves:
    """One policy's stored curves. Disk threads call it, and each call opens its own connection."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._connect = partial(transaction, path, "the curves")

    def add(self, point: Point) -> None:
        """Adds a point, then divides the steps so far into equal buckets and keeps each one's newest."""
        bucket_steps = 1 << (point.steps // MAX_POINTS).bit_length()
        rounded = {name: float(f"{value:.6g}") for name, value in point.figures.items()}
        with self._connect() as database:
            if not stored_format(database, self._path, _FORMAT):
                database.executescript(_SCHEMA)
            # Points at later steps come from training that was lost in a crash.
            database.execute("DELETE FROM points WHERE steps >= ?", (point.steps,))
            database.execute("INSERT INTO points VALUES (?, ?)", (point.steps, json.dumps(rounded)))
            newest = "SELECT max(steps) FROM points GROUP BY steps / ?"
            database.execute(f"DELETE FROM points WHERE steps NOT IN ({newest})", (bucket_steps,))

    def read(self, first_steps: int = 0) -> tuple[list[int], dict[str, list[float | None]]]:
        """Returns each point's steps, and one column per figure, with None where a point lacks it."""
        if not self._path.exists():
            return [], {}
        with self._connect() as database:
            if not stored_format(database, self._path, _FORMAT):
                return [], {}
            query = "SELECT steps, figures FROM points WHERE steps >= ? ORDER BY steps"
            rows = [(steps, json.loads(text)) for steps, text in database.execute(query, (first_steps,))]
        names = islice(dict.fromkeys(name for _, figures in rows[::-1] for name in figures), MAX_SERIES)
        return [steps for steps, _ in rows], {name: [each.get(name) for _, each in rows] for name in names}
