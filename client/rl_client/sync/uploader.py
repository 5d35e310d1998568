"""Decides what to upload and when. It has no socket and no clock, and only the link thread changes it.

Every upload is kept until the server acknowledges it, and sent again after a reconnect if it never arrived.
"""

import dataclasses
import math
from collections import deque

from rl_client.buffer.outbox import Outbox
from rl_client.buffer.steps import to_fragments
from rl_shared.protocol.messages import Acknowledged, Grant, Upload, Welcome
from rl_shared.rollouts import fragment
from rl_shared.spaces.layout import Spaces

_MAX_UNACKNOWLEDGED = 64
_MAX_OUTCOMES_PER_UPLOAD = 256
_UPLOAD_BYTES = 8 << 20
_UPLOAD_S = 0.25
"""Under a cap an upload holds about this much of the link. In a longer one, steps would go stale."""
_MIN_UPLOAD_BYTES = 256


@dataclasses.dataclass
class _Pending:
    upload: Upload
    steps: int
    demonstrations: int
    transmitted: bool = False


class Uploader:
    def __init__(self, outbox: Outbox, max_bps: int | None) -> None:
        self.steps_sent = 0
        self.steps_leaving = 0
        """Taken from the outbox, and not yet written whole to a socket."""
        self.demonstrations_stored = 0
        self.demonstrations_leaving = 0
        """Taken from the outbox, and not yet acknowledged."""
        self.acknowledged: Acknowledged | None = None
        self._outbox = outbox
        self.max_bps = max_bps
        """Any thread may change it."""
        self._spaces: Spaces | None = None
        self._most_steps = 1
        self._bytes_per_step = 1.0
        self._sequence = 0
        self._unacknowledged: deque[_Pending] = deque()
        self._waiting_since: float | None = None
        self.disconnect()

    def disconnect(self) -> None:
        self.grant: Grant | None = None
        self._resend: deque[Upload] = deque()
        self._credit = 0
        self._capped = False

    @property
    def has_room(self) -> bool:
        return len(self._outbox) < min(self._credit, self._outbox.capacity)

    @property
    def drained(self) -> bool:
        outbox = self._outbox
        return not (self.steps_leaving or len(outbox) or outbox.has_outcomes or self.owes_demonstrations)

    @property
    def owes_demonstrations(self) -> bool:
        return bool(self.demonstrations_leaving or self._outbox.demonstrations)

    def begin(self, run: bytes, spaces: Spaces, memory_size: int) -> None:
        """A new run counts versions afresh, so of the old one's uploads it gets only demonstrations."""
        self._outbox.count_dropped("stale", self.steps_leaving)
        self.steps_leaving, self.acknowledged = 0, None
        self._unacknowledged = deque(pending for pending in self._unacknowledged if pending.demonstrations)
        self._outbox.want(run, 0)
        self._spaces = spaces
        # At worst each step is a fragment of its own, and holds two observations and a memory.
        step_bytes = 2 * spaces.observations.dtype.itemsize + 4 * (spaces.actions.outputs + memory_size) + 64
        self._outbox.fit(step_bytes)
        self._most_steps = max(1, min(fragment.MAX_STEPS, _UPLOAD_BYTES // step_bytes))
        self._bytes_per_step = step_bytes

    def close(self) -> None:
        self._outbox.count_dropped("closed", self.steps_leaving)
        self._outbox.close(self.demonstrations_leaving)
        self.steps_leaving = self.demonstrations_leaving = 0

    def accept(self, grant: Grant, run: bytes) -> None:
        while self._unacknowledged and self._unacknowledged[0].upload.sequence <= grant.ack:
            pending = self._unacknowledged.popleft()
            self._count_sent(pending)
            before = self.acknowledged.steps if self.acknowledged else 0
            self.acknowledged = Acknowledged(run, pending.upload.sequence, before + pending.steps)
            self.demonstrations_leaving -= pending.demonstrations
            self.demonstrations_stored += pending.demonstrations
        if self.grant is None:
            self._resend.extend(pending.upload for pending in self._unacknowledged)
        self._outbox.want(run, grant.min_version)
        self._credit = max(0, grant.steps - sum(pending.steps for pending in self._unacknowledged))
        self.grant = grant

    def next(self, welcome: Welcome, version: int, now: float, *, flush: bool) -> Upload | None:
        if self._resend:
            return self._resend.popleft()
        if self.grant is None or len(self._unacknowledged) >= _MAX_UNACKNOWLEDGED:
            return None
        budget_bytes = max(_UPLOAD_S * (self.max_bps or math.inf) / 8, _MIN_UPLOAD_BYTES)
        outbox, affordable = self._outbox, max(1, budget_bytes / self._bytes_per_step)
        full = int(min(welcome.fragment_steps, self._most_steps, affordable))
        steps, shown = min(full, self._credit, len(outbox)), min(full, outbox.demonstrations)
        if not (steps or shown or outbox.has_outcomes):
            self._waiting_since = None
            return None
        if self._waiting_since is None:
            self._waiting_since = now
        due = flush or now - self._waiting_since >= welcome.fragment_s
        self._capped = affordable < min(welcome.fragment_steps, self._credit, len(outbox) - full)
        if shown == full or (shown and due):
            return self._upload(welcome, version, shown, demonstrations=True)
        if due or 0 < steps == min(full, self._credit):
            return self._upload(welcome, version, steps, demonstrations=False)
        return None

    def transmitted(self, upload: Upload) -> None:
        for pending in self._unacknowledged:
            if pending.upload is upload:
                self._count_sent(pending)

    def _count_sent(self, pending: _Pending) -> None:
        if not pending.transmitted:
            pending.transmitted = True
            self.steps_leaving -= pending.steps
            self.steps_sent += pending.steps

    def _upload(self, welcome: Welcome, version: int, count: int, *, demonstrations: bool) -> Upload:
        assert self._spaces is not None
        taken = self._outbox.take(count, demonstrations=demonstrations)
        steps, shown = (0, len(taken)) if demonstrations else (len(taken), 0)
        self.steps_leaving += steps
        self.demonstrations_leaving += shown
        self._credit -= steps
        self._sequence += 1
        data = fragment.encode(to_fragments(taken, self._spaces, welcome.memory_grid), self._spaces)
        if taken:
            self._bytes_per_step = len(data) / len(taken)
        if demonstrations:
            upload = Upload(self._sequence, version, demonstrations=data)
        else:
            outcomes = tuple(self._outbox.take_outcomes(_MAX_OUTCOMES_PER_UPLOAD))
            upload = Upload(
                self._sequence, version, data, b"", outcomes, self._outbox.dropped(), self._capped
            )
            self._waiting_since = None
        self._unacknowledged.append(_Pending(upload, steps, shown))
        return upload
