"""The receiving side of a session: counts each upload exactly once, and grants the client more steps.

This is credit-based flow control. A grant says how many steps the client may send and how fresh they must be,
and it also acknowledges the uploads so far. Late steps are asked for one upload at a time.
"""

import enum
import logging
from collections import Counter, deque
from itertools import islice
from typing import NamedTuple

from rl_server.gateway.ws.upload_job import CheckedFragment, CheckedUpload, UploadJob
from rl_server.replay.store import Record
from rl_server.runs.health import Health
from rl_server.runs.run import Run
from rl_server.storage.demonstrations import StoreFullError
from rl_shared.errors import ProtocolError, RefusedError
from rl_shared.protocol.messages import Acknowledged, Confirmation, Grant, Upload
from rl_shared.rollouts.observation_codec import EXACT

_log = logging.getLogger(__name__)

_ACK_EVERY = 32
"""After this many unacknowledged uploads, a grant is sent just to acknowledge them."""
_MAX_REASONS, _MAX_REASON_LENGTH = 16, 64
_MAX_UNSENT_CONFIRMATIONS = 256
"""A client that misses a confirmation sends its upload again."""
_MAX_PLAY_GAP_S = 30.0
"""After a longer time between uploads, the game is taken to have been stopped for the rest of it."""


class State(enum.Enum):
    """What the server owes the client. Sending a grant leads back to `GRANTED`."""

    GRANTED = enum.auto()
    """Nothing. The client's last grant holds."""
    ACK_DUE = enum.auto()
    """A grant with the remaining credit, because the client is waiting for its acknowledgement."""
    CREDIT_DUE = enum.auto()
    """A grant with new credit: it has none yet, has used it up, or the inbox has begun another batch."""


class _GrantTerms(NamedTuple):
    batches_taken: int
    min_version: int
    finished: bool


class UploadReceiver:
    """Takes one connection's uploads into a run's intake and statistics. The event loop owns it.

    An upload goes through `begin`, a worker thread and `finish`, and the next one begins only after that. It
    counts at `finish`. If the connection ends sooner, it is never acknowledged and the client sends it again.
    """

    def __init__(
        self,
        run: Run,
        client: bytes,
        name: str,
        acknowledged: Acknowledged | None,
        *,
        confirms: bool = False,
        takes_late: bool = False,
    ) -> None:
        """`acknowledged` is the last acknowledgement that the client has had, on an earlier connection."""
        self.state = State.CREDIT_DUE
        self.last_upload: Upload | None = None
        """The last upload that was counted, without its data."""
        self.steps_received = 0
        self.steps_dropped: Counter[str] = Counter()
        self.steps_skipped: dict[str, int] = {}
        """The steps that the client says it has never uploaded, by reason."""
        self.frame_quality = EXACT
        self.invalid_reason: str | None = None
        """What was wrong with the last invalid fragment."""
        self.confirmations: deque[Confirmation] = deque(maxlen=_MAX_UNSENT_CONFIRMATIONS)
        """They must be sent before the next grant."""
        self._confirms, self._takes_late = confirms, takes_late
        self._has_asked_for_late = False
        self._last_steps_at: float | None = None
        self._run, self._inbox, self._cursors = run, run.intake.inbox, run.intake.cursors
        self._client, self._name = client, name
        self._terms: _GrantTerms | None = None
        self._credit = self._unacknowledged = 0
        self._inbox.add_supplier(client)
        if acknowledged and acknowledged.run == run.id:
            self._count_lost_in_crash(acknowledged)

    def begin(self, upload: Upload) -> UploadJob | None:
        """Returns the work for another thread, or None for an upload that has been counted before."""
        # Demonstrations that could not be stored come again under their old number.
        if self._note_if_duplicate(upload) and not (self._confirms and upload.demonstrations):
            return None
        run = self._run
        return UploadJob(
            upload, self._client, run.policy, run.intake.demonstrations, self._inbox.trained, self._confirms
        )

    def finish(self, job: UploadJob, result: CheckedUpload | ProtocolError, now: float = 0.0) -> None:
        """Counts the upload, and queues its steps for the learner. Raises if it was malformed."""
        upload = job.upload
        self._has_asked_for_late &= not upload.late
        if upload.demonstrations:
            self._answer_demonstrations(upload.sequence, result)
        if self._note_if_duplicate(upload):  # The client's other connection may have delivered it meanwhile.
            return
        if isinstance(result, ProtocolError):
            # It is acknowledged all the same, so that the client does not send it again and again.
            self._cursors.advance(self._client, upload.sequence, 0)
            raise result
        self._cursors.advance(
            self._client, upload.sequence, sum(each.fragment.steps for each in result.played)
        )
        if result.played and not upload.late:
            self._inbox.note_agents(self._client, upload.agents)
        queued = sum(self._queue(each, late=upload.late) for each in result.played)
        if queued and (writer := self._run.intake.replay_writer):
            writer.put(Record(self._client, queued, upload.data))
        self._count_play_time(queued, now, late=upload.late)
        if result.played and not upload.late:
            self.frame_quality = result.played[0].fragment.quality
        for outcome in upload.outcomes:
            self._run.add_outcome(outcome)

        self.last_upload = Upload(upload.sequence, upload.version, capped=upload.capped)
        if upload.skipped:
            reasons = islice(upload.skipped.items(), _MAX_REASONS)
            self.steps_skipped = {reason[:_MAX_REASON_LENGTH]: steps for reason, steps in reasons}
        self._unacknowledged += 1
        # A game that is closing waits to hear that its demonstrations are stored.
        if self.state is State.GRANTED and (job.writes_to_disk or self._unacknowledged >= _ACK_EVERY):
            self.state = State.ACK_DUE

    def next_grant(self, *, has_newest_version: bool) -> Grant | None:
        """Returns a grant if one is due."""
        inbox = self._inbox
        # The end of training is announced only after the last version, so a game that then leaves has it.
        terms = _GrantTerms(inbox.batches_taken, inbox.min_version, inbox.closed and has_newest_version)
        if terms != self._terms or (self._credit <= 0 and inbox.room):
            self.state = State.CREDIT_DUE
        asks_for_late = self._takes_late and inbox.has_late_room and not self._has_asked_for_late
        if self.state is State.GRANTED and not asks_for_late:
            return None
        self._has_asked_for_late |= asks_for_late
        if self.state is State.CREDIT_DUE:
            self._terms, self._credit = terms, inbox.share()
        self.state, self._unacknowledged = State.GRANTED, 0
        ack = self._cursors[self._client].sequence
        return Grant(ack, max(0, self._credit), terms.min_version, terms.finished, asks_for_late)

    def close(self) -> None:
        """Gives this client's share of each batch to the others."""
        self._inbox.remove_supplier(self._client)

    def _answer_demonstrations(self, sequence: int, result: CheckedUpload | ProtocolError) -> None:
        """Tells the client whether they are stored. Raises `RefusedError` if that is the only way."""
        health = self._run.health
        if isinstance(result, ProtocolError):
            answer = Confirmation(sequence, str(result), final=True)
        elif result.store_error is None:
            answer = Confirmation(sequence)
            health.clear(Health.DEMONSTRATIONS_NOT_STORED)
        else:
            problem = "the server cannot write to its disk; see its log"
            if isinstance(result.store_error, StoreFullError):
                problem = "the server's demonstrations have reached its setting imitation.max_size"
            answer = Confirmation(sequence, problem)
            health.report(Health.DEMONSTRATIONS_NOT_STORED, result.store_error)
            if not self._confirms:
                raise RefusedError("storage", problem)
        if self._confirms:
            self.confirmations.append(answer)

    def _note_if_duplicate(self, upload: Upload) -> bool:
        if is_duplicate := upload.sequence <= self._cursors[self._client].sequence:
            self.state = State.CREDIT_DUE  # The client has spent credit on it, and needs that back.
        return is_duplicate

    def _count_play_time(self, steps: int, now: float, *, late: bool) -> None:
        """Goes by the game's `fps` if it has one, and otherwise by the time between its uploads."""
        real_time, stats = self._run.policy.spaces.real_time, self._run.stats
        if real_time and real_time.fps:
            stats.play_s += steps / real_time.fps
        elif steps and not late:
            if self._last_steps_at is not None:
                stats.play_s += min(now - self._last_steps_at, _MAX_PLAY_GAP_S)
            self._last_steps_at = now

    def _queue(self, checked: CheckedFragment, *, late: bool) -> int:
        """Returns how many steps the inbox has taken."""
        fragment, invalid_reason = checked
        self.steps_received += fragment.steps
        self._credit -= 0 if late else fragment.steps
        if fragment.version > self._run.stream.version:
            invalid_reason = f"version {fragment.version} does not exist yet"
        if invalid_reason is None:
            if drop_reason := self._inbox.put(self._client, fragment, late=late):
                self.steps_dropped[drop_reason] += fragment.steps
            return 0 if drop_reason else fragment.steps
        if not self.steps_dropped["invalid"]:
            _log.warning(
                "Dropping steps from %r: %s. The status counts any more.", self._name, invalid_reason
            )
        self.invalid_reason = invalid_reason
        self.steps_dropped["invalid"] += fragment.steps
        self._inbox.reject(fragment.steps, "invalid")
        return 0

    def _count_lost_in_crash(self, acknowledged: Acknowledged) -> None:
        """Uploads that were acknowledged, and that the run no longer knows of, were lost in a crash."""
        known = self._cursors[self._client]
        if acknowledged.sequence > known.sequence:
            lost = max(0, acknowledged.steps - known.steps)
            self._cursors.advance(self._client, acknowledged.sequence, lost)
            self._inbox.reject(lost, "crash")
