"""The sending side of a session: chooses the weights that one client gets next."""

import dataclasses
import enum
from collections.abc import Callable
from typing import NamedTuple

from rl_server.gateway.ws.previews import Previews
from rl_server.runs.progress import Progress
from rl_server.stream.history import EncodedVersion
from rl_server.stream.weight_stream import WeightStream
from rl_shared.protocol.link_meter import LinkMeter
from rl_shared.protocol.messages import Delta, Detour, Holding, Keyframe
from rl_shared.weights.replica import Replica

CHUNK_BYTES = 4096
_CATCH_UP_MARGIN = 1.5
"""How much faster than the stream a link must be in order to catch up with it."""
_MAX_DETOUR_WEIGHTS = 1 << 28
"""The limit for all of a policy's detours together. Each holds a replica of its own."""


class State(enum.Enum):
    """Which weights a client is being sent.

    SHARED     -> DETOUR      it is two versions behind, and its link is slower than the stream
    DETOUR     -> REJOINING   its link is fast enough to catch up, or training has finished
    REJOINING  -> DETOUR      its link has slowed again
    REJOINING  -> SHARED      the shared stream has reached its detour's version

    A client that is playing a preview counts as REJOINING.
    """

    SHARED = enum.auto()
    """It gets the keyframes and deltas that all clients get."""
    DETOUR = enum.auto()
    """It gets smaller deltas, encoded for it alone, that skip to the newest version."""
    REJOINING = enum.auto()
    """It gets the shared stream, and plays its last detour until that has caught up."""


class DetourJob(NamedTuple):
    """A detour to encode on another thread. Its result goes to `WeightSender.finish_detour`."""

    version: int
    encode: Callable[[], EncodedVersion]
    preview: bool = False
    from_seed: bool = False


class _SentDetour(NamedTuple):
    version: int
    replica: Replica


class _PartialKeyframe(NamedTuple):
    keyframe: Keyframe
    sent_bytes: int


class WeightSender:
    """Tracks which weights one client has, and leads it to the newest version. The event loop owns it."""

    def __init__(
        self,
        stream: WeightStream,
        progress: Progress,
        meter: LinkMeter,
        holding: Holding | None,
        *,
        takes_detours: bool,
        takes_previews: bool = False,
    ) -> None:
        """`holding` is what the client says that it has already."""
        self._history, self._budget, self._progress = stream.history, stream.budget, progress
        self._meter, self._takes_detours = meter, takes_detours
        self.version = holding.version if holding and self._history.knows(holding) else None
        """The last version of the shared stream that the client has been sent in full."""
        self._detour: _SentDetour | None = None
        self._previews = Previews(wanted=takes_detours and takes_previews and not self.is_up_to_date)
        self._version_at_start = self._history.version
        self._partial: _PartialKeyframe | None = None
        begun = holding.begun if holding else None
        if begun and (keyframe := self._history.keyframe(begun.version)) and begun.received < keyframe.size:
            self._partial = _PartialKeyframe(keyframe, begun.received)

    @property
    def state(self) -> State:
        """The state follows from the link's measured rate, so it is worked out whenever it is needed."""
        history, rate, may_detour = self._history, self._meter.rate, self._may_detour
        if self._detour is not None:
            return (
                State.DETOUR
                if may_detour and not (self._previews.have_begun or self._can_catch_up())
                else State.REJOINING
            )
        if not may_detour or rate is None or self.version is None:
            return State.SHARED
        is_behind = history.oldest <= self.version <= history.version - 2
        return State.DETOUR if is_behind and rate < self._budget.stream_rate else State.SHARED

    @property
    def has_detour(self) -> bool:
        """Whether the client plays a detour's weights."""
        return self._detour is not None

    @property
    def is_up_to_date(self) -> bool:
        return self.version == self._history.version

    @property
    def has_message(self) -> bool:
        """Whether there are weights to send, and room for them on the link."""
        if self.is_up_to_date:
            return False
        if self.state is not State.DETOUR:
            return self._meter.has_room
        # A detour is encoded only when the link is idle, so that it is for the newest version.
        is_outdated = self._detour is None or self._detour.version < self._history.version
        return is_outdated and not self._meter.in_flight_bytes

    def next_message(self) -> Delta | Keyframe | DetourJob:
        """Call it only when `has_message` is true."""
        if self.state is State.DETOUR:
            return self._detour_job(self._budget.budget_bytes(self._meter.rate))
        if self._previews.are_possible and (rate := self._meter.rate) and self._may_detour:
            is_outdated = self._detour is not None and self._detour.version < self._history.version
            if self._previews.is_due(
                self._history.bytes_after(self.version, self._partial), rate, is_outdated=is_outdated
            ):
                return self._detour_job(self._previews.budget_bytes(rate))._replace(preview=True)
        weights = self._next_shared()
        is_complete = self.version is not None and self.version >= self._version_at_start
        self._previews.note_download(len(weights.data), is_complete=is_complete)
        return weights

    def finish_detour(self, job: DetourJob, encoded: EncodedVersion) -> Detour:
        """Returns the message for an encoded detour."""
        fork, self._detour = self._detour is None, _SentDetour(job.version, encoded.replica)
        if job.preview:
            self._previews.note_preview(len(encoded.data))
        return Detour(job.version, encoded.replica.checksum, encoded.data, fork, job.preview, job.from_seed)

    def note_arrival(self, at: float) -> None:
        """Records that the oldest unconfirmed message has arrived, and reports the link's rate."""
        self._meter.arrived(at)
        if (rate := self._meter.rate) is not None:
            self._budget.rates[self] = rate

    def close(self) -> None:
        self._budget.forget(self)

    @property
    def _may_detour(self) -> bool:
        history, others = self._history, len(self._budget.detours) - (self in self._budget.detours)
        has_memory = (others + 1) * history.replica.size <= _MAX_DETOUR_WEIGHTS
        return (
            self._takes_detours
            and history.encode_detour is not None
            and not self._progress.finished
            and has_memory
        )

    def _next_shared(self) -> Delta | Keyframe:
        """Returns the next delta, or the next chunk of a keyframe."""
        partial = self._partial
        weights = self._keyframe_to_finish() or self._history.after(self.version, partial)
        if isinstance(weights, Keyframe):
            start = partial.sent_bytes if partial and partial.keyframe is weights else 0
            end = start + CHUNK_BYTES
            chunk = dataclasses.replace(weights, data=weights.data[start:end], offset=start)
            if end < weights.size:
                self._partial = _PartialKeyframe(weights, end)
                return chunk
            weights = chunk
        self.version, self._partial = weights.version, None
        if self._detour is None or self._detour.version <= self.version:
            self._detour = None
            self._budget.detours.discard(self)
        return weights

    def _keyframe_to_finish(self) -> Keyframe | None:
        """A slow link finishes the keyframe that it has begun.

        Otherwise a newer keyframe would always become cheaper first, and none would ever arrive.
        """
        if self._partial is None or self._can_catch_up():
            return None
        keyframe = self._partial.keyframe
        return keyframe if self.version is None or self.version < keyframe.version else None

    def _can_catch_up(self) -> bool:
        return (self._meter.rate or 0) > _CATCH_UP_MARGIN * self._budget.stream_rate

    def _detour_job(self, budget_bytes: float) -> DetourJob:
        history, last, encode = self._history, self._detour, self._history.encode_detour
        assert encode is not None
        shared = None if self.version is None or self.version < history.oldest else self.version
        first_base = history.seeded if last or shared is None else history.rebuilder(shared)
        self._budget.detours.add(self)
        return DetourJob(
            history.version,
            lambda: encode(last.replica if last else first_base(), budget_bytes),
            from_seed=not last and shared is None,
        )
