"""A made-up game that uses replay, lossy frames and the league at once, for the reliability benchmarks.

Two players see a noisy picture with a target in one of five places, and each fires at a place. A hit scores
1, and whoever has more after ten rounds wins. Chance scores 2.
"""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Discrete

from rl_client import Client, Pace
from tests.support.screens import screen
from tests.support.waiting import eventually

POLICY, FPS, ROUNDS, PLACES = "duel", 10, 10, 5
_HEIGHT, _WIDTH, _BACKGROUNDS = 63, 84, 64
SPACES = {"observation_space": Box(0, 255, (_HEIGHT, _WIDTH, 3), np.uint8), "action_space": Discrete(PLACES)}
_background = functools.cache(lambda number: screen(number, _HEIGHT, _WIDTH))


def _picture(place: int, rng: np.random.Generator) -> np.ndarray:
    picture, top = _background(int(rng.integers(_BACKGROUNDS))).copy(), rng.integers(_HEIGHT - 10)
    picture[top : top + 10, 5 + 16 * place : 15 + 16 * place] = 255
    return picture


def rounds(client: Client, seed: int) -> Iterator[tuple[int, bool]]:
    """Plays for ever. Yields each round's number of steps for the learner, and whether it ended a game."""
    rng = np.random.default_rng(seed)
    while True:
        me = client.episode()
        sides = me, me.opponent()
        # A past version's steps are not for the learner, and no public member tells such a side apart.
        steps = sum(side._training for side in sides)
        for left in reversed(range(ROUNDS)):
            for side, place in zip(sides, rng.integers(PLACES, size=2), strict=True):
                side.reward(side.act(_picture(place, rng)) == place)
                if not left:
                    side.end()
            yield steps, not left


class Players(contextlib.ExitStack):
    """Clients that play in real time, each on a thread of its own, and count their steps."""

    def __init__(self, link: str, caches: Path, count: int, seed: int) -> None:
        super().__init__()
        self.clients = [
            self.enter_context(Client(link, policy=POLICY, cache_dir=caches / str(n), **SPACES))
            for n in range(count)
        ]
        self.qualities = Counter()
        """How many rounds were played while uploads had each quality."""
        self._played, self._stop = [0] * count, threading.Event()
        self._games = [threading.Thread(target=self._play, args=(n, seed + n)) for n in range(count)]
        self.callback(self._stop.set)
        for game in self._games:
            game.start()

    def finish(self, timeout_s: float) -> None:
        """Ends the games, waits until every step has left, and closes the clients."""
        self._stop.set()
        for game in self._games:
            game.join()
        eventually(lambda: not any(client.status().steps_queued for client in self.clients), timeout_s)
        for client in self.clients:
            client.close(10)

    def account(self, policy: dict) -> dict[str, str]:
        """Where every step went, by the games' count, the clients' and the server's `policy` status."""
        statuses = [client.status() for client in self.clients]
        skipped = sum((Counter(each.drop_reasons) for each in statuses), Counter())
        lossy = 1 - self.qualities[100] / self.qualities.total()
        return {
            "Steps that the games played": f"{sum(self._played):,}",
            "Steps that the clients sent; dropped": (
                f"{sum(each.steps_sent for each in statuses):,}; {_by_reason(skipped)}"
            ),
            "Steps that the server received": f"{policy['steps_received']:,}",
            "Of those: trained; queued; dropped": (
                f"{policy['steps_trained']:,}; {policy['steps_queued']:,}; "
                + _by_reason(policy["steps_dropped"])
            ),
            "Steps stored for replay; replayed": f"{policy['steps_stored']:,}; {policy['steps_replayed']:,}",
            "Share of the time with lossy frames": f"{lossy:.0%}",
        }

    def _play(self, number: int, seed: int) -> None:
        client, pace = self.clients[number], Pace(FPS)
        for steps, is_over in rounds(client, seed):
            self._played[number] += steps
            self.qualities[client.status().frame_quality] += 1
            if is_over and self._stop.is_set():
                return
            pace.wait()


def _by_reason(counts: dict[str, int]) -> str:
    return ", ".join(f"{steps:,} `{reason}`" for reason, steps in counts.items() if steps) or "0"
