"""Decides when an upload is due and how many steps it takes, with no socket and no clock."""

import math
from typing import NamedTuple

from rl_client.buffer.outbox import Outbox
from rl_client.sync.frame_quality import FrameQuality
from rl_client.sync.upload_cap import UploadCap
from rl_client.sync.upload_window import UploadWindow, worthwhile_bytes
from rl_shared.protocol.messages import Grant, Welcome
from rl_shared.rollouts import fragment

MAX_OUTCOMES_PER_UPLOAD = 256
_MAX_UPLOAD_BYTES = 8 << 20
_UPLOAD_S = 0.25
"""An upload is sized to take about this long on the link. Steps would go stale during a longer one."""
_MIN_UPLOAD_BYTES = 256
_MAX_WAITING_S = 3.0
"""A game that can wait plays only as far ahead of its link as this, so that its steps are not late."""
_MAX_LATE_STEPS, _MAX_LATE_BYTES = 1024, 32 << 10
"""The size of an upload of late steps. It may be saved first, and then sent on a link of unknown speed."""


class Due(NamedTuple):
    """What the next upload should take from the outbox. With no steps, it carries only outcomes."""

    steps: int
    demonstrations: bool = False


class UploadSchedule:
    """Weighs the outbox against the grant's credit, the cap and the link. The network thread owns it.

    The game's threads read `has_room`.
    """

    def __init__(self, outbox: Outbox, frames: FrameQuality, max_bps: int | None) -> None:
        self.cap = UploadCap(max_bps)
        """Any thread may replace it."""
        self.bytes_per_step = 1.0
        """As in the latest upload."""
        self._outbox, self._frames = outbox, frames
        self._max_steps = 1
        self._waiting_since: float | None = None
        self._due_steps = 0
        """How many steps have become due together, and have not fitted in an upload yet."""
        self.disconnect()

    def disconnect(self) -> None:
        self.credit = 0
        """How many more fresh steps the server wants."""
        self.window = UploadWindow()
        self.is_backlogged = False
        """Whether the cap or the link, and not the grant, is what keeps steps waiting."""

    def set_step_size(self, largest_bytes: int) -> None:
        self._max_steps = max(1, min(fragment.MAX_STEPS, _MAX_UPLOAD_BYTES // largest_bytes))
        self.bytes_per_step = largest_bytes

    @property
    def has_room(self) -> bool:
        """Whether one more step fits in the outbox, the grant's credit, and what the link can send soon."""
        return len(self._outbox) < self._room

    @property
    def link_rate(self) -> float:
        """Bytes per second. It is infinite if there is no cap, and nothing has been measured yet."""
        return min(self.window.rate, self.cap.bytes_per_s)

    @property
    def is_capped(self) -> bool:
        """Whether steps are waiting for the cap. Through a cap, the link is measured as about that fast."""
        return self.is_backlogged and self.cap.bytes_per_s < 1.5 * self.window.rate

    @property
    def late_steps(self) -> int:
        """How many steps an upload of late ones takes."""
        return min(_MAX_LATE_STEPS, self._max_steps, math.ceil(_MAX_LATE_BYTES / self.bytes_per_step))

    def next(
        self, welcome: Welcome, grant: Grant, now: float, *, flush: bool, may_record: bool
    ) -> Due | None:
        """Returns the fresh steps or demonstrations that are due, and takes the fresh ones off the credit.

        An upload is due when it is full or uses all the credit, when something has waited
        `welcome.fragment_s`, or when `flush` is set.
        """
        outbox, budget_steps = self._outbox, max(1, self._upload_bytes() / self.bytes_per_step)
        usual_steps = max(welcome.fragment_steps, outbox.agents.steps_to_group)
        full_steps = int(min(usual_steps, self._max_steps, budget_steps))
        steps = self._allowed_steps(grant, full_steps)
        demonstration_steps = min(full_steps, outbox.demonstrations) if may_record else 0
        if not (steps or demonstration_steps or outbox.outcomes):
            self._waiting_since, self.is_backlogged = None, False
            return None
        if self._waiting_since is None:
            self._waiting_since = now
        has_waited = flush or now - self._waiting_since >= welcome.fragment_s
        grouped_steps = self._grouped_steps()
        self.is_backlogged = budget_steps < min(
            usual_steps, self.credit, len(outbox) - max(full_steps, grouped_steps)
        )
        if demonstration_steps == full_steps or (demonstration_steps and has_waited):
            return Due(demonstration_steps, demonstrations=True)
        self._due_steps = min(self._due_steps, len(outbox))
        if has_waited or (steps and len(outbox) >= max(min(full_steps, self.credit), grouped_steps)):
            self._due_steps = max(min(len(outbox), grouped_steps), steps)
        if has_waited or (steps and self._due_steps):
            steps, self._waiting_since = min(steps, self._due_steps), None
            # The credit falls before the steps leave the outbox, or a waiting game might see too much room.
            self.credit, self._due_steps = max(self.credit - steps, 0), self._due_steps - steps
            return Due(steps)
        return Due(0) if outbox.outcomes >= MAX_OUTCOMES_PER_UPLOAD and grouped_steps else None

    @property
    def _room(self) -> float:
        sendable = max(_MAX_WAITING_S * self.link_rate / self.bytes_per_step, 1)
        return min(self.credit, self._outbox.capacity, sendable)

    def _allowed_steps(self, grant: Grant, full_steps: int) -> int:
        """Returns how many steps the next upload may take.

        A game that waits for credit still moves all its agents at once. The rest of that last tick goes
        along, in the upload that uses up the credit. If it does not fit in this one, some credit is kept.
        """
        credit, queued = self.credit, len(self._outbox)
        if not (credit and self._frames.game_can_wait):
            return min(full_steps, credit, queued)
        allowed = min(credit + min(self._outbox.agents.count - 1, grant.steps), queued)
        return allowed if allowed <= full_steps else min(full_steps, max(credit - 1, 1))

    def _grouped_steps(self) -> int:
        """Returns how many steps of many agents to wait for, so that their fragments are long."""
        steps = min(self._outbox.agents.steps_to_group, self._outbox.capacity // 2)
        # Past the credit, a game that waits would play no further, and steps might go stale and be dropped.
        is_limited = self._frames.game_can_wait or not self._outbox.keeps_late
        return int(min(steps, self._room)) if is_limited else steps

    def _upload_bytes(self) -> float:
        """Returns the size of an upload that neither the cap nor the link holds up for long."""
        cap, step_bytes = self.cap.bytes_per_s, self.bytes_per_step
        least = worthwhile_bytes(step_bytes, cap) if step_bytes > _MIN_UPLOAD_BYTES else 0
        capped = max(_UPLOAD_S * cap, least, _MIN_UPLOAD_BYTES)
        return min(capped, self.window.upload_bytes(_UPLOAD_S, step_bytes))
