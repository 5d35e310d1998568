"""Decides what to upload and when, with no socket and no clock.

Every upload is kept until the server acknowledges it, and is sent again after a reconnect if it never
arrived. Late steps are sent one upload at a time, as the server asks, and only when no fresh ones are due.
"""

import dataclasses
import math
from collections import deque
from functools import partial
from typing import NamedTuple

from rl_client.buffer.outbox import Outbox
from rl_client.buffer.steps import Step, to_columns
from rl_client.sync.frame_quality import FrameQuality, Frames
from rl_client.sync.unstored import UnstoredDemonstrations
from rl_client.sync.upload_cap import UploadCap
from rl_client.sync.upload_window import UploadWindow, worthwhile_bytes
from rl_shared.protocol.messages import Acknowledged, Confirmation, Grant, Upload, Welcome
from rl_shared.rollouts import fragment
from rl_shared.spaces.layout import Spaces

_MAX_UNACKNOWLEDGED = 64
_MAX_OUTCOMES_PER_UPLOAD = 256
_MAX_UPLOAD_BYTES = 8 << 20
_UPLOAD_S = 0.25
"""An upload is sized to take about this long on the link. Steps would go stale during a longer one."""
_MIN_UPLOAD_BYTES = 256
_MAX_WAITING_S = 3.0
"""A game that can wait plays only as far ahead of its link as this, so that its steps are not late."""
_MAX_LATE_STEPS, _MAX_LATE_BYTES = 1024, 32 << 10
"""The size of an upload of late steps. It may be saved first, and then sent on a link of unknown speed."""


class EncodedSteps(NamedTuple):
    """The data of one upload. Any thread may read it."""

    steps: int
    data: bytes


@dataclasses.dataclass(eq=False)
class _PendingUpload:
    """An upload that the server has not acknowledged yet."""

    upload: Upload
    steps: int
    demonstrations: int
    transmitted: bool = False
    arrived: bool = False
    """Whether the server is known to have read it."""


class Uploader:
    """Builds uploads from the outbox, within the server's grant. The network thread owns it.

    The game's threads read its counters, and may call `close` once the network thread has ended.
    """

    def __init__(self, outbox: Outbox, max_bps: int | None, frames: Frames = "auto") -> None:
        self.frames = FrameQuality(frames)
        self.steps_sent = 0
        self.steps_unsent = 0
        """Steps that were taken from the outbox, and are not yet completely written to a socket."""
        self.demonstrations_stored = 0
        self.demonstrations_unacknowledged = 0
        """Demonstration steps that were taken from the outbox, and are not yet known to be stored."""
        self.acknowledged: Acknowledged | None = None
        self.run: bytes | None = None
        self.saved_upload: EncodedSteps | None = None
        """Late steps that have been read from the disk, to be sent next."""
        self._memory_grid = 0.0
        self._outbox = outbox
        self.cap = UploadCap(max_bps)
        """Any thread may replace it."""
        self._spaces: Spaces | None = None
        self._max_upload_steps = 1
        self._bytes_per_step = 1.0
        self._sequence = 0
        self._unacknowledged: deque[_PendingUpload] = deque()
        self.unstored = UnstoredDemonstrations()
        self._waiting_since: float | None = None
        self._due_steps = 0
        """How many steps have become due together, and have not fitted in an upload yet."""
        self.disconnect()

    def disconnect(self) -> None:
        """Forgets the grant, so that nothing is uploaded until the next connection brings one."""
        self.grant: Grant | None = None
        self._resend: deque[Upload] = deque()
        self._credit, self._may_send_late = 0, False
        self.window = UploadWindow()
        self.is_backlogged = False
        """Whether the cap or the link, and not the grant, is what keeps steps waiting."""
        self.unstored.disconnect()

    @property
    def has_room(self) -> bool:
        """Whether one more step fits in the outbox, the grant's credit, and what the link can send soon."""
        return len(self._outbox) < self._room

    @property
    def _room(self) -> float:
        sendable = max(_MAX_WAITING_S * self._link_rate / self._bytes_per_step, 1)
        return min(self._credit, self._outbox.capacity, sendable)

    @property
    def _link_rate(self) -> float:
        """Bytes per second. It is infinite if there is no cap, and nothing has been measured yet."""
        return min(self.window.rate, self.cap.bytes_per_s)

    @property
    def wants_saved_steps(self) -> bool:
        return self._may_send_late and self.saved_upload is None and not self._outbox.late

    @property
    def steps_queued(self) -> int:
        """The steps in memory that are not yet completely written to a socket."""
        saved = self.saved_upload
        return len(self._outbox) + self._outbox.late + self.steps_unsent + (saved.steps if saved else 0)

    @property
    def is_capped(self) -> bool:
        """Whether steps are waiting for the cap. Through a cap, the link is measured as about that fast."""
        return self.is_backlogged and self.cap.bytes_per_s < 1.5 * self.window.rate

    @property
    def drained(self) -> bool:
        """Whether all steps and outcomes have been sent, and all demonstrations stored."""
        return not (self.steps_queued or self._outbox.outcomes or self.has_pending_demonstrations)

    @property
    def has_pending_demonstrations(self) -> bool:
        return bool(self.demonstrations_unacknowledged or self._outbox.demonstrations)

    def begin(self, run: bytes, spaces: Spaces, memory_size: int) -> None:
        """Switches to a new run. Its versions are unrelated, so only demonstration uploads are kept."""
        self._outbox.count_dropped("stale", sum(each.steps for each in self.take_back_unsent()))
        self.run, self.acknowledged = run, None
        self._unacknowledged = deque(pending for pending in self._unacknowledged if pending.demonstrations)
        self._outbox.set_filter(run, 0)
        self.set_spaces(spaces, memory_size)

    def set_spaces(self, spaces: Spaces, memory_size: int) -> None:
        """Within a run they change only if a cached model that did not shrink images has been replaced."""
        if spaces is self._spaces:
            return
        self._spaces = spaces
        # At worst each step is a fragment of its own, and holds two observations and a memory.
        step_bytes = 2 * spaces.observations.dtype.itemsize + 4 * (spaces.actions.outputs + memory_size) + 64
        self._outbox.set_step_size(step_bytes)
        self._max_upload_steps = max(1, min(fragment.MAX_STEPS, _MAX_UPLOAD_BYTES // step_bytes))
        self._bytes_per_step = step_bytes

    def confirm_transmitted(self) -> None:
        """Call it when the server has answered this connection's close, which follows all of its uploads."""
        if self.grant is None:  # Uploads that an earlier connection lost have not been sent again yet.
            return
        to_resend = {upload.sequence for upload in self._resend}
        for pending in self._unacknowledged:
            pending.arrived = pending.transmitted and pending.upload.sequence not in to_resend

    def take_back_unsent(self) -> list[EncodedSteps]:
        """Removes and returns the encoded steps that no socket has taken."""
        unsent = [each for each in self._unacknowledged if each.steps and not each.transmitted]
        for each in unsent:
            self._unacknowledged.remove(each)
        saved, self.saved_upload, self.steps_unsent = self.saved_upload, None, 0
        return [EncodedSteps(each.steps, each.upload.data) for each in unsent] + ([saved] if saved else [])

    def encode_late(self) -> list[EncodedSteps]:
        """Removes the late steps from the outbox, and returns them as uploads."""
        uploads, left = [], self._outbox.late
        while left > 0:
            uploads.append(self._take_late())
            left -= uploads[-1].steps
        return uploads

    def close(self) -> None:
        """Counts as dropped all steps and demonstrations that are not known to have reached the server."""
        unconfirmed = sum(
            each.steps for each in self._unacknowledged if each.transmitted and not each.arrived
        )
        self._outbox.count_dropped("closed", sum(each.steps for each in self.take_back_unsent()))
        self._unacknowledged.clear()
        self.unstored.uploads.clear()
        self.steps_sent -= unconfirmed
        self._outbox.count_dropped("unconfirmed", unconfirmed)
        self._outbox.close(self.demonstrations_unacknowledged)
        self.demonstrations_unacknowledged = 0

    def accept(self, grant: Grant, welcome: Welcome) -> None:
        """Applies a grant: releases the acknowledged uploads, drops stale steps and updates the credit.

        The first grant of a connection also queues every unacknowledged upload to be sent again.
        """
        while self._unacknowledged and self._unacknowledged[0].upload.sequence <= grant.ack:
            pending = self._unacknowledged.popleft()
            self._count_sent(pending)
            before = self.acknowledged.steps if self.acknowledged else 0
            self.acknowledged = Acknowledged(welcome.run, pending.upload.sequence, before + pending.steps)
            if not welcome.confirmations:
                self._count_stored(pending.demonstrations)
            elif pending.demonstrations:
                self.unstored.uploads[pending.upload.sequence] = pending.upload, pending.demonstrations
        if self.grant is None:
            self._resend.extend(pending.upload for pending in self._unacknowledged)
        if grant.finished:  # The server will never ask for late steps.
            self._outbox.keeps_late = False
            self._outbox.drop_late()
        elif self.grant and self.grant.finished:  # A rollback or another lesson has made it train again.
            self._outbox.keeps_late = welcome.late_steps
        self._outbox.set_filter(welcome.run, grant.min_version)
        on_the_way = sum(pending.steps for pending in self._unacknowledged if not pending.upload.late)
        self._credit, self._memory_grid = max(0, grant.steps - on_the_way), welcome.memory_grid
        self._may_send_late |= grant.late
        self.grant = grant

    def confirm(self, answer: Confirmation, now: float) -> None:
        """Applies the server's answer to an upload of demonstrations."""
        self.unstored.note_answer(answer, now)
        if answer.problem and not answer.final:
            return
        _, steps = self.unstored.uploads.pop(answer.sequence, (None, 0))
        for pending in self._unacknowledged:
            if pending.upload.sequence == answer.sequence:
                steps, pending.demonstrations = pending.demonstrations, 0
        if answer.problem:
            self.demonstrations_unacknowledged -= steps
            self._outbox.demonstrations_dropped += steps
        else:
            self._count_stored(steps)

    def next(self, welcome: Welcome, version: int, now: float, *, flush: bool) -> Upload | None:
        """Returns the next upload, or None if none is due.

        An upload is due when it is full or uses all the credit, when something has waited
        `welcome.fragment_s`, or when `flush` is set.
        """
        if not (self.window.has_room or flush):
            return None
        if self._resend:
            return self._resend.popleft()
        if self.grant is None or len(self._unacknowledged) >= _MAX_UNACKNOWLEDGED:
            return None
        if welcome.confirmations and (retry := self.unstored.next(now)):
            return retry
        return self._next_fresh(welcome, version, now, flush=flush) or self._next_late(version, flush=flush)

    def _next_late(self, version: int, *, flush: bool) -> Upload | None:
        if flush:  # What the grant has no room for would otherwise stay behind.
            self._outbox.keep_fresh(0)
        if not (self._may_send_late and (self.saved_upload or self._outbox.late)):
            return None
        (steps, data), self.saved_upload = self.saved_upload or self._take_late(), None
        self._sequence, self._may_send_late = self._sequence + 1, False
        self.steps_unsent += steps
        upload = Upload(self._sequence, version, data, capped=self.is_capped, late=True)
        self._unacknowledged.append(_PendingUpload(upload, steps, 0))
        return upload

    def _next_fresh(self, welcome: Welcome, version: int, now: float, *, flush: bool) -> Upload | None:
        is_store_full = welcome.confirmations and self.unstored.uploads
        outbox, budget_steps = self._outbox, max(1, self._upload_bytes() / self._bytes_per_step)
        usual_steps = max(welcome.fragment_steps, outbox.agents.steps_to_group)
        full_steps = int(min(usual_steps, self._max_upload_steps, budget_steps))
        steps, demonstration_steps = (
            self._allowed_steps(full_steps),
            0 if is_store_full else min(full_steps, outbox.demonstrations),
        )
        if not (steps or demonstration_steps or outbox.outcomes):
            self._waiting_since, self.is_backlogged = None, False
            return None
        if self._waiting_since is None:
            self._waiting_since = now
        has_waited, grouped_steps = (
            flush or now - self._waiting_since >= welcome.fragment_s,
            self._grouped_steps(),
        )
        self.is_backlogged = budget_steps < min(
            usual_steps, self._credit, len(outbox) - max(full_steps, grouped_steps)
        )
        if demonstration_steps == full_steps or (demonstration_steps and has_waited):
            return self._upload(welcome, version, demonstration_steps, demonstrations=True)
        self._due_steps = min(self._due_steps, len(outbox))
        if has_waited or (steps and len(outbox) >= max(min(full_steps, self._credit), grouped_steps)):
            self._due_steps = max(min(len(outbox), grouped_steps), steps)
        if has_waited or (steps and self._due_steps):
            self._waiting_since = None
            return self._upload(welcome, version, min(steps, self._due_steps), demonstrations=False)
        if outbox.outcomes >= _MAX_OUTCOMES_PER_UPLOAD and grouped_steps:
            return self._upload(welcome, version, 0, demonstrations=False)
        return None

    def _allowed_steps(self, full_steps: int) -> int:
        """Returns how many steps the next upload may take.

        A game that waits for credit still moves all its agents at once. The rest of that last tick goes
        along, in the upload that uses up the credit. If it does not fit in this one, some credit is kept.
        """
        credit, queued = self._credit, len(self._outbox)
        if not (self.grant and credit and self.frames.game_can_wait):
            return min(full_steps, credit, queued)
        allowed = min(credit + min(self._outbox.agents.count - 1, self.grant.steps), queued)
        return allowed if allowed <= full_steps else min(full_steps, max(credit - 1, 1))

    def _grouped_steps(self) -> int:
        """Returns how many steps of many agents to wait for, so that their fragments are long."""
        steps = min(self._outbox.agents.steps_to_group, self._outbox.capacity // 2)
        # Past the credit, a game that waits would play no further, and steps might go stale and be dropped.
        is_limited = self.frames.game_can_wait or not self._outbox.keeps_late
        return int(min(steps, self._room)) if is_limited else steps

    def _upload_bytes(self) -> float:
        """Returns the size of an upload that neither the cap nor the link holds up for long."""
        cap, step_bytes = self.cap.bytes_per_s, self._bytes_per_step
        least = worthwhile_bytes(step_bytes, cap) if step_bytes > _MIN_UPLOAD_BYTES else 0
        capped = max(_UPLOAD_S * cap, least, _MIN_UPLOAD_BYTES)
        return min(capped, self.window.upload_bytes(_UPLOAD_S, step_bytes))

    def transmitted(self, upload: Upload) -> None:
        """Counts an upload's steps as sent, after it has been completely written to the socket."""
        for pending in self._unacknowledged:
            if pending.upload is upload:
                self._count_sent(pending)

    def _count_stored(self, steps: int) -> None:
        self.demonstrations_unacknowledged -= steps
        self.demonstrations_stored += steps

    def _count_sent(self, pending: _PendingUpload) -> None:
        if not pending.transmitted:
            pending.transmitted = True
            self.steps_unsent -= pending.steps
            self.steps_sent += pending.steps

    def _upload(self, welcome: Welcome, version: int, count: int, *, demonstrations: bool) -> Upload:
        if not demonstrations:  # The credit falls first, or a waiting game might see room that is not there.
            self._credit, self._due_steps = max(self._credit - count, 0), max(self._due_steps - count, 0)
        taken = self._outbox.take(count, demonstrations=demonstrations, newest_first=self.is_backlogged)
        steps, demonstration_steps = (0, len(taken)) if demonstrations else (len(taken), 0)
        self.steps_unsent += steps
        self.demonstrations_unacknowledged += demonstration_steps
        self._sequence += 1
        behind = self._outbox.demonstrations if demonstrations else min(len(self._outbox), self._credit)
        data = self._encode(taken, behind, recorded=demonstrations)
        if demonstrations:
            upload = Upload(self._sequence, version, demonstrations=data)
        else:
            outcomes = tuple(self._outbox.take_outcomes(_MAX_OUTCOMES_PER_UPLOAD))
            skipped, agents = self._outbox.dropped(), self._outbox.agents
            many = agents.count if welcome.agents and agents.steps_to_group else 0
            upload = Upload(
                self._sequence, version, data, b"", outcomes, skipped, self.is_capped, agents=many
            )
        self._unacknowledged.append(_PendingUpload(upload, steps, demonstration_steps))
        return upload

    def _take_late(self) -> EncodedSteps:
        count = min(
            _MAX_LATE_STEPS, self._max_upload_steps, math.ceil(_MAX_LATE_BYTES / self._bytes_per_step)
        )
        taken = self._outbox.take_late(count)
        return EncodedSteps(len(taken), self._encode(taken))

    def _encode(self, steps: list[Step], steps_behind: int | None = None, *, recorded: bool = False) -> bytes:
        """`steps_behind` more wait for the link. Late steps give None, and take the quality of fresh ones."""
        if not steps:
            return b""
        assert self._spaces is not None
        encode = partial(to_columns(steps, self._spaces, self._memory_grid).encode, self._spaces)
        if steps_behind is None:
            data = encode(self.frames.quality)
        else:
            data = self.frames.fit(encode, len(steps), steps_behind, self._link_rate, recorded=recorded)
        self._bytes_per_step = len(data) / len(steps)
        return data
