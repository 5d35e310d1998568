"""Builds uploads and accounts for every step in them, with no socket and no clock.

Every upload is kept until the server acknowledges it, and is sent again after a reconnect if it never
arrived. Late steps are sent one upload at a time, as the server asks, and only when no fresh ones are due.
"""

import dataclasses
from collections import deque
from functools import partial
from typing import NamedTuple

from rl_client.buffer.outbox import Outbox
from rl_client.buffer.steps import Step, to_columns
from rl_client.sync.frame_quality import FrameQuality, Frames
from rl_client.sync.unstored import UnstoredDemonstrations
from rl_client.sync.upload_schedule import MAX_OUTCOMES_PER_UPLOAD, Due, UploadSchedule
from rl_shared.protocol.messages import Acknowledged, Confirmation, Grant, Upload, Welcome
from rl_shared.spaces.layout import Spaces

_MAX_UNACKNOWLEDGED = 64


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
        self.schedule = UploadSchedule(outbox, self.frames, max_bps)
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
        self._spaces: Spaces | None = None
        self._sequence = 0
        self._unacknowledged: deque[_PendingUpload] = deque()
        self.unstored = UnstoredDemonstrations()
        self.disconnect()

    def disconnect(self) -> None:
        """Forgets the grant, so that nothing is uploaded until the next connection brings one."""
        self.grant: Grant | None = None
        self._resend: deque[Upload] = deque()
        self._may_send_late = False
        self.schedule.disconnect()
        self.unstored.disconnect()

    @property
    def wants_saved_steps(self) -> bool:
        return self._may_send_late and self.saved_upload is None and not self._outbox.late

    @property
    def steps_queued(self) -> int:
        """The steps in memory that are not yet completely written to a socket."""
        saved = self.saved_upload
        return len(self._outbox) + self._outbox.late + self.steps_unsent + (saved.steps if saved else 0)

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
        self.schedule.set_step_size(step_bytes)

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
        self.schedule.credit, self._memory_grid = max(0, grant.steps - on_the_way), welcome.memory_grid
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
        """Returns the next upload, or None if none is due. With `flush`, all that waits is due."""
        if not (self.schedule.window.has_room or flush):
            return None
        if self._resend:
            return self._resend.popleft()
        if self.grant is None or len(self._unacknowledged) >= _MAX_UNACKNOWLEDGED:
            return None
        if welcome.confirmations and (retry := self.unstored.next(now)):
            return retry
        is_store_full = welcome.confirmations and self.unstored.uploads
        due = self.schedule.next(welcome, self.grant, now, flush=flush, may_record=not is_store_full)
        return self._next_late(version, flush=flush) if due is None else self._upload(welcome, version, due)

    def _next_late(self, version: int, *, flush: bool) -> Upload | None:
        if flush:  # What the grant has no room for would otherwise stay behind.
            self._outbox.keep_fresh(0)
        if not (self._may_send_late and (self.saved_upload or self._outbox.late)):
            return None
        (steps, data), self.saved_upload = self.saved_upload or self._take_late(), None
        self._sequence, self._may_send_late = self._sequence + 1, False
        self.steps_unsent += steps
        upload = Upload(self._sequence, version, data, capped=self.schedule.is_capped, late=True)
        self._unacknowledged.append(_PendingUpload(upload, steps, 0))
        return upload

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

    def _upload(self, welcome: Welcome, version: int, due: Due) -> Upload:
        schedule, (count, demonstrations) = self.schedule, due
        taken = self._outbox.take(count, demonstrations=demonstrations, newest_first=schedule.is_backlogged)
        steps, demonstration_steps = (0, len(taken)) if demonstrations else (len(taken), 0)
        self.steps_unsent += steps
        self.demonstrations_unacknowledged += demonstration_steps
        self._sequence += 1
        behind = self._outbox.demonstrations if demonstrations else min(len(self._outbox), schedule.credit)
        data = self._encode(taken, behind, recorded=demonstrations)
        if demonstrations:
            upload = Upload(self._sequence, version, demonstrations=data)
        else:
            outcomes = tuple(self._outbox.take_outcomes(MAX_OUTCOMES_PER_UPLOAD))
            skipped, agents = self._outbox.dropped(), self._outbox.agents
            many = agents.count if welcome.agents and agents.steps_to_group else 0
            upload = Upload(
                self._sequence, version, data, b"", outcomes, skipped, schedule.is_capped, agents=many
            )
        self._unacknowledged.append(_PendingUpload(upload, steps, demonstration_steps))
        return upload

    def _take_late(self) -> EncodedSteps:
        taken = self._outbox.take_late(self.schedule.late_steps)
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
            data = self.frames.fit(
                encode, len(steps), steps_behind, self.schedule.link_rate, recorded=recorded
            )
        self.schedule.bytes_per_step = len(data) / len(steps)
        return data
