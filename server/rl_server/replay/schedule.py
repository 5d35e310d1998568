"""Decides when a policy learns from stored play, and for how long. It has no clock of its own.

Replay teaches far more for each step played, and a PPO or APPO update on a fresh batch teaches more for each
second of the learner's time. So the rate of play decides. If games fill a batch before the learner could
replay each of its steps `_MIN_REUSE` times, the batch gets a fresh update. Slower play is replayed.

Each new step earns `replay.max_reuse` replayed ones, and the learner rests when none are left. So it does not
overfit the store while games are stopped.
"""

import enum
import math

from rl_server.config.settings import Settings

ROUND_STEPS = 1024
"""How many stored steps one round of replay draws."""
_MIN_REUSE = 16
_MIN_STORED_STEPS = 1024
"""An actor that learns from less stops trying things that it has not seen enough of."""
_MAX_SAVED_UP_STEPS = 8192
"""Replay that there was no time for is made up later, but only as much as this many new steps earn."""
_ASSUMED_STEPS_PER_S, _SMOOTHING = 12_000.0, 0.2
"""The speed of replay until it has been measured, and the weight of each measurement."""
_RECOVERY = 1.02
"""Fresh updates measure nothing, so each raises a low speed by this factor, until replay is tried again."""
_VERSION_STEPS, _VERSION_S, _MIN_VERSION_S = 128, 2.0, 0.25
"""A version is due after this many new steps or seconds, but not sooner than the last figure."""
_MAX_DELAY_FACTOR = 12
"""Steps that are too few for a round wait at most this many times as long for their version."""
_VERSION_BYTES = 1500
"""After a larger delta the first two figures grow in proportion. That is 6 kbit/s for a game at 60 Hz."""
_VERSION_ENCODE_S = 0.16
"""They grow likewise if encoding took longer than this, which keeps that to 8% of the time."""


class Update(enum.Enum):
    """The two ways to make a new version."""

    FRESH = enum.auto()
    REPLAY = enum.auto()


class ReplaySchedule:
    """The event loop owns it. During a replay update, the training thread calls `next_round_steps`."""

    def __init__(self, settings: Settings, stored_steps: int) -> None:
        self.is_replaying = False
        """Whether the latest update was one of replay."""
        self.allowance = 0
        """How many more steps may be replayed before new ones come."""
        self.batch_steps = settings.train.batch_size
        """The training loop keeps it equal to the inbox's."""
        self._max_reuse = settings.replay.max_reuse
        self._stored_steps = stored_steps
        self._steps_per_s, self._spacing = _ASSUMED_STEPS_PER_S, 1.0
        self._has_begun = False
        self._waiting_steps = self._new_steps = 0
        """The fresh steps that have come since the latest update began, and all steps that it took."""
        self._next_weight = 0.0 if stored_steps else 1.0
        """The weight of the next measurement. The first update after a restart also loads the store."""
        self._collecting_since = math.inf
        """The time of the first step, of the latest fresh update's end, or of the latest replay's start."""
        self._filled_quickly: bool | None = None
        """None until the waiting steps make a batch."""

    def note_waiting(self, fresh_steps: int, now: float) -> None:
        """Call it after each upload."""
        self._waiting_steps = fresh_steps
        if not self._has_begun:
            self._collecting_since, self._has_begun = now, True
        if fresh_steps < self.batch_steps:  # A warm start may have made some of them late.
            self._filled_quickly = None
        elif self._filled_quickly is None:
            self._filled_quickly = now - self._collecting_since < self._min_replay_s

    def next_update(self, fresh_steps: int, late_steps: int, now: float) -> tuple[Update, float]:
        """Returns the kind of update that the waiting steps call for, and when. That may be infinity."""
        if (waiting := fresh_steps + late_steps) > 0:
            self.note_waiting(fresh_steps, now)
        has_enough = not self.steps_lacking(waiting)
        if self._filled_quickly or (self._filled_quickly is not None and not has_enough):
            return Update.FRESH, now
        if not has_enough or (self.allowance < ROUND_STEPS and not waiting):
            return Update.REPLAY, math.inf
        if not self.is_replaying:
            return Update.REPLAY, self._collecting_since + self._min_replay_s
        if waiting >= min(_VERSION_STEPS * self._spacing, self.batch_steps):
            return Update.REPLAY, self._collecting_since + _MIN_VERSION_S
        # The first steps of a very slow game may have to wait for a few more, to be worth a whole round.
        rounds = max((self.allowance + waiting * self._max_reuse) / ROUND_STEPS, 1 / _MAX_DELAY_FACTOR)
        return Update.REPLAY, self._collecting_since + _VERSION_S * self._spacing / min(rounds, 1)

    def steps_lacking(self, waiting_steps: int) -> int:
        """Returns how many more steps must come before there are enough to replay."""
        return max(0, _MIN_STORED_STEPS - self._stored_steps - waiting_steps)

    def begin(self, kind: Update, new_steps: int, now: float) -> None:
        self.is_replaying, self._filled_quickly = kind is Update.REPLAY, None
        self._collecting_since = now if self.is_replaying else math.inf
        self._waiting_steps, self._new_steps = 0, new_steps
        self._stored_steps += new_steps
        saved_up = min(self.allowance, _MAX_SAVED_UP_STEPS * self._max_reuse)
        self.allowance = saved_up + new_steps * self._max_reuse

    def next_round_steps(self, replayed: int, elapsed_s: float) -> int:
        """Returns how many steps to draw after `replayed`, or 0 to end the update. The first is never 0."""
        if not replayed:
            return min(ROUND_STEPS, max(self.allowance, 1))
        # A new version would take the waiting steps, so it is put off while they may fill a batch quickly.
        is_filling = elapsed_s / self._min_replay_s < self._waiting_steps / self.batch_steps
        has_time = (elapsed_s < _VERSION_S * self._spacing or is_filling) and self._filled_quickly is None
        return ROUND_STEPS if has_time and replayed + ROUND_STEPS <= self.allowance else 0

    def end(self, replayed: int, train_s: float, delta_bytes: int, now: float, encode_s: float = 0.0) -> None:
        """Call it after each update. For one that failed, the figures are 0."""
        # After a failure, replay is not tried until new steps come.
        self.allowance = max(self.allowance - replayed, 0) if train_s else 0
        if not self.is_replaying:
            self._collecting_since = now
            if self._steps_per_s < _ASSUMED_STEPS_PER_S:
                self._steps_per_s, self._next_weight = _RECOVERY * self._steps_per_s, 1.0
            return
        wanted = max(delta_bytes / _VERSION_BYTES, encode_s / _VERSION_ENCODE_S, 1)
        self._spacing = min(wanted, max(self.batch_steps / _VERSION_STEPS, 1))
        if replayed >= ROUND_STEPS:
            steps_per_s = (replayed + self._new_steps) / train_s
            self._steps_per_s += self._next_weight * (steps_per_s - self._steps_per_s)
            self._next_weight = _SMOOTHING if self._next_weight else 1.0

    def forget_stored_play(self) -> None:
        self._stored_steps, self.allowance, self._filled_quickly = 0, 0, None

    @property
    def is_behind(self) -> bool:
        """Whether more than a batch of steps has not been replayed as often as it may be."""
        return self.allowance > self.batch_steps * self._max_reuse

    @property
    def _min_replay_s(self) -> float:
        """How long it takes to replay a batch's worth of steps `_MIN_REUSE` times."""
        return _MIN_REUSE * self.batch_steps / self._steps_per_s
