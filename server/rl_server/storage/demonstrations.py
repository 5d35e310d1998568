"""Demonstrations (recorded play), in an SQLite file. An upload is on disk before it is acknowledged."""

import json
import random
from functools import partial
from pathlib import Path

from rl_server.storage.database import stored_format, transaction
from rl_shared.errors import InputError
from rl_shared.rollouts import fragment
from rl_shared.rollouts.fragment import Fragment
from rl_shared.rollouts.joining import join_consecutive
from rl_shared.spaces.layout import Spaces

_FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS spaces (description TEXT PRIMARY KEY);
CREATE TABLE IF NOT EXISTS uploads (
    client BLOB NOT NULL,
    sequence INTEGER NOT NULL,
    steps INTEGER NOT NULL,
    trained_steps INTEGER NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (client, sequence)
);
PRAGMA user_version = {_FORMAT};
COMMIT;
"""
_BLOCK_STEPS = 64
"""Consecutive uploads are sampled in blocks of this many steps or more, so a recurrent model has context."""


class Demonstrations:
    """One policy's stored demonstrations.

    One disk thread calls `add`, and the training thread calls `sample`. The event loop only reads the counts.
    """

    def __init__(self, path: Path, spaces: Spaces, trained_steps: int = 0) -> None:
        self._path, self._spaces = path, spaces
        self._connect = partial(transaction, path, "the demonstrations")
        self._description = json.dumps(spaces.descriptions)
        self.steps = 0
        self.trained_steps_at_newest = 0
        """How many steps the policy had been trained on when the newest upload arrived."""
        if path.exists():
            self._open(trained_steps)

    def add(self, client: bytes, sequence: int, steps: int, data: bytes, trained_steps: int) -> None:
        """Stores an upload. One that is sent again, even to a later run, is stored only once."""
        with self._connect() as database:
            if not self.steps:
                database.executescript(_SCHEMA)
                database.execute("INSERT OR IGNORE INTO spaces VALUES (?)", (self._description,))
            row = client, sequence % 2**63, steps, trained_steps, data
            added = database.execute("INSERT OR IGNORE INTO uploads VALUES (?, ?, ?, ?, ?)", row).rowcount
        if added:
            self.trained_steps_at_newest, self.steps = trained_steps, self.steps + steps

    def sample(self, steps: int, rng: random.Random) -> list[Fragment]:
        """Samples random blocks that total about `steps` steps, or all blocks if there are too few."""
        with self._connect() as database:
            blocks: list[list[tuple[int, int]]] = [[]]
            for row in database.execute(
                "SELECT rowid, steps FROM uploads ORDER BY client, sequence"
            ).fetchall():
                if sum(count for _, count in blocks[-1]) >= _BLOCK_STEPS:
                    blocks.append([])
                blocks[-1].append(row)
            chosen = []
            for index in rng.sample(range(len(blocks)), len(blocks)):
                if steps > 0:
                    chosen.append(index)
                    steps -= sum(count for _, count in blocks[index])
            drawn: list[tuple[bytes, Fragment]] = []
            # Blocks are read in the order of play, so that neighbouring ones can be joined.
            for rowid, _ in (row for index in sorted(chosen) for row in blocks[index]):
                ((client, data),) = database.execute(
                    "SELECT client, data FROM uploads WHERE rowid = ?", (rowid,)
                )
                drawn += [(client, each) for each in fragment.decode(data, self._spaces, memory_size=0)]
        return join_consecutive(drawn)

    def _open(self, trained_steps: int) -> None:
        with self._connect() as database:
            if not stored_format(database, self._path, _FORMAT):
                return
            if database.execute(
                "SELECT 1 FROM spaces WHERE description != ?", (self._description,)
            ).fetchone():
                raise InputError(f"{self._path} was recorded with other spaces; move it away")
            # If the policy's step count has gone back, as on a fresh start, later uploads count as new.
            database.execute(
                "UPDATE uploads SET trained_steps = ?1 WHERE trained_steps > ?1", (trained_steps,)
            )
            ((self.steps, self.trained_steps_at_newest),) = database.execute(
                "SELECT coalesce(sum(steps), 0), coalesce(max(trained_steps), 0) FROM uploads"
            )
