"""Notices when most of a game's steps never reach the learner, and works out why. It has no clock."""

import enum
from collections import Counter

from rl_client.buffer.outbox import Outbox
from rl_client.sync.session import Session

SAMPLE_EVERY_S = 0.25
_MIN_SAMPLES, _MIN_LOST_STEPS = 120, 100
"""A stretch of play is judged once it has this many samples, so that a short outage does not count."""
_MIN_LOST_STEPS_AT_CLOSE = 2000
_LOSSES = "stale", "outbox_full", "cache_full", "no_policy"
_CAUSE_SHARE = 0.25
"""A cause other than the learner's speed is named if it held in this share of the samples."""


class Cause(enum.Enum):
    """Each value is the cause and the next step."""

    OFFLINE = "the server could not be reached. Check the link with `rl-client doctor LINK`"
    FINISHED = "the server has finished training. Stop the game, or raise the server's stop settings"
    LATE_WEIGHTS = (
        "new weights reach this game too late. Raise max_download or the server's caps, or raise the "
        "server's train.max_lag or train.batch_size"
    )
    UPLOAD_CAP = "max_upload holds them back. Raise it, or make the observations smaller"
    SLOW_UPLOAD = "this PC's upload is too slow for them. Make the observations smaller, or act less often"
    LEARNER = (
        "the games play faster than the learner trains, or training is paused. If this game can wait, call "
        "wait_for_learner() before each step. Otherwise give the server a GPU, or lower its train.epochs"
    )


class LostPlay:
    """Samples one client, and gives at most one warning in its life. The network thread owns it."""

    def __init__(self, session: Session, outbox: Outbox) -> None:
        self._session, self._outbox = session, outbox
        self._causes: Counter[Cause] = Counter()
        self._sent_before = self._lost_before = 0
        self._has_warned = False

    def sample(self, *, closing: bool = False) -> str | None:
        """Returns the warning, if it is due now."""
        if self._session.policy is None and not self._outbox.steps_played:
            return None  # The game still waits for its first policy, and so loses nothing.
        self._causes[self._cause_now()] += 1
        dropped = Counter(self._outbox.dropped())
        lost = sum(dropped[reason] for reason in _LOSSES) - self._lost_before
        sent = self._session.uploader.steps_sent - self._sent_before
        samples = self._causes.total()
        if samples < _MIN_SAMPLES and not (closing and lost >= _MIN_LOST_STEPS_AT_CLOSE):
            return None
        # Steps that wait through an outage turn out stale only after it, so its stretch stays open.
        is_open = lost <= sent and not self._session.connected and len(self._outbox)
        if self._has_warned or is_open or sent < lost < _MIN_LOST_STEPS:
            return None
        causes, self._causes = self._causes, Counter()
        self._sent_before, self._lost_before = self._sent_before + sent, self._lost_before + lost
        if lost <= sent:
            return None
        self._has_warned = True
        cause = next((each for each in Cause if causes[each] >= _CAUSE_SHARE * samples), Cause.LEARNER)
        share = f"{lost / (lost + sent):.0%} of this game's last {lost + sent:,} steps"
        return f"{share} did not reach the learner: {cause.value}."

    def _cause_now(self) -> Cause:
        session, uploader = self._session, self._session.uploader
        if not session.connected:
            return Cause.OFFLINE
        if session.finished:
            return Cause.FINISHED
        if session.policy is None or (uploader.grant and session.policy.version < uploader.grant.min_version):
            return Cause.LATE_WEIGHTS
        if uploader.schedule.is_backlogged:
            return Cause.UPLOAD_CAP if uploader.schedule.is_capped else Cause.SLOW_UPLOAD
        return Cause.LEARNER
