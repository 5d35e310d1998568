"""Chooses the best quality at which a game's pictures fit its upload, with no socket and no clock.

Pictures stay exact until the waiting steps would take seconds to send, since only that shows that the link is
too slow. From then on each upload gets a budget: the link's rate, divided among the steps that the game plays
and those that have piled up. Pictures are exact again as soon as that fits the budget.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import Literal, get_args

from rl_shared.errors import InputError
from rl_shared.rollouts.observation_codec import EXACT

Frames = Literal["auto", "exact"]

_QUALITIES = 95, 90, 85, 80, 75, 60, 45, 30, 15, 5, 0
_LOWEST_WITHOUT_HURRY = 75
"""A slow link costs only time to recorded steps, and to a game that waits for the learner."""
_MAX_EXACT_BACKLOG_S, _DRAIN_S, _PLAY_WINDOW_S = 2.0, 4.0, 10.0
_LINK_SHARE, _LINK_SHARE_BESIDE_LATE_STEPS = 0.88, 0.6
_MIN_HEADROOM = 1.15
"""The next higher quality is tried only if the budget is this many times the present size."""


class FrameQuality:
    """The rate control of one client's pictures. The network thread owns it."""

    def __init__(self, frames: Frames = "auto") -> None:
        if frames not in get_args(Frames):
            raise InputError(f'frames is {frames!r}, but must be "auto" or "exact"')
        self.quality = EXACT
        """That of the latest upload. Any thread may read it."""
        self.game_can_wait = False
        """Any thread may set it."""
        self._wants_exact, self._may_lose_detail = frames == "exact", False
        self._index, self._link_rate, self._has_late_steps = 0, math.inf, False
        self._played: deque[tuple[float, int]] = deque()

    def welcome(self, *, takes_lossy: bool) -> None:
        self._may_lose_detail = takes_lossy and not self._wants_exact
        self.quality = self.quality if self._may_lose_detail else EXACT

    def note_play(self, now: float, steps_so_far: int, *, has_late_steps: bool) -> None:
        """Call it a few times a second."""
        self._played.append((now, steps_so_far))
        while self._played[0][0] < now - _PLAY_WINDOW_S:
            self._played.popleft()
        self._has_late_steps = has_late_steps

    def fit(
        self,
        encode: Callable[[int], bytes],
        steps: int,
        steps_behind: int,
        link_rate: float,
        *,
        recorded: bool = False,
    ) -> bytes:
        """Returns an upload of `steps` steps at the best quality that fits. `encode` takes a quality.

        `link_rate` is in bytes per second. While it is infinite, the last one that was known stands in.
        """
        rate = self._link_rate = link_rate if link_rate < math.inf else self._link_rate
        exact = encode(EXACT)
        backlog_s = len(exact) * (1 + steps_behind / steps) / rate
        share = _LINK_SHARE_BESIDE_LATE_STEPS if self._has_late_steps else _LINK_SHARE
        budget = share * rate * steps / max(self._steps_per_s() + steps_behind / _DRAIN_S, steps / _DRAIN_S)
        is_link_too_slow = self.quality < EXACT or backlog_s > _MAX_EXACT_BACKLOG_S
        if self._may_lose_detail and is_link_too_slow and len(exact) > budget:
            lossy = self._search(encode, budget, len(exact), can_wait=recorded or self.game_can_wait)
            if len(lossy) < len(exact):
                self.quality = _QUALITIES[self._index]
                return lossy
        self.quality = EXACT
        return exact

    def _search(
        self, encode: Callable[[int], bytes], budget: float, exact_size: int, *, can_wait: bool
    ) -> bytes:
        """Starts at the last upload's quality, since that usually fits again."""
        lowest = _QUALITIES.index(_LOWEST_WITHOUT_HURRY) if can_wait else len(_QUALITIES) - 1
        self._index = min(self._index, lowest)
        data = encode(_QUALITIES[self._index])
        if len(data) == exact_size:  # The codec has left these pictures as they are.
            return data
        while self._index > 0 and _MIN_HEADROOM * len(data) < budget:
            if len(better := encode(_QUALITIES[self._index - 1])) > budget:
                break
            self._index, data = self._index - 1, better
        while self._index < lowest and len(data) > budget:
            self._index += 1
            data = encode(_QUALITIES[self._index])
        return data

    def _steps_per_s(self) -> float:
        if len(self._played) < 2:
            return 0.0
        (began, before), (ended, after) = self._played[0], self._played[-1]
        return (after - before) / max(ended - began, 1e-3)
