"""A game of self-play between two sides, each of one or more episodes. It works out who has won."""

import threading
from collections.abc import Callable
from typing import Literal, NamedTuple

from rl_client.acting.policy import Policy
from rl_shared.errors import InputError

Result = Literal["win", "loss", "draw"]
SCORES = {"win": 1.0, "loss": 0.0, "draw": 0.5}


class Side(NamedTuple):
    """How the episodes of one side are played. It is immutable, so any thread may read it."""

    training: bool
    explore: bool
    policy: Policy | None = None
    """The version that a side keeps if it does not train. None is the newest."""
    is_scored: bool = True
    """Whether its returns are reported."""


class Match:
    """The side that began the match is 0, and its opponent 1. Any of the game's threads may use it."""

    def __init__(self, first: Side) -> None:
        """The first side already has one episode."""
        self.sides = [first]
        self.report: Callable[[float], None] | None = None
        """Gets the first side's score when the last episode has ended."""
        # The lock is reentrant because the garbage collector may abandon an episode at any moment.
        self.lock = threading.RLock()
        self._open, self._totals, self._has_ended = 1, [0.0, 0.0], [False, False]
        self._stated: float | None = None
        self._is_void = False

    def join(self) -> None:
        with self.lock:
            self._open += 1

    def state(self, side: int, result: Result) -> None:
        """Raises `InputError` if another episode has stated a result that rules this one out."""
        score = abs(side - SCORES[result])
        with self.lock:
            if self._stated not in (None, score):
                known = next(name for name, each in SCORES.items() if each == abs(side - self._stated))
                raise InputError(
                    f"result is {result!r}, but another episode has made it a {known!r} for this side"
                )
            self._stated = score

    def leave(self, side: int, total: float | None, *, spoils: bool) -> None:
        """`total` is None for an abandoned episode. One that `spoils` the match leaves it unrated."""
        with self.lock:
            self._open, self._is_void = self._open - 1, self._is_void or spoils
            if total is not None:
                self._totals[side] += total
                self._has_ended[side] = True
            if self._open or self._is_void or not all(self._has_ended) or self.report is None:
                return
            own, other = self._totals
            score = 0.5 if own == other else float(own > other)
            self.report(score if self._stated is None else self._stated)
