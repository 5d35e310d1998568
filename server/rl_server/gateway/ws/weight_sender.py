"""Which weights one client gets next: the shared stream's, or a detour's while its link is too slow."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from rl_server.gateway.ws.link_meter import LinkMeter
from rl_server.runs.run import Run
from rl_server.stream.history import EncodedVersion
from rl_shared.protocol.messages import Delta, Detour, Holding, Keyframe
from rl_shared.weights.replica import Replica

CHUNK_BYTES = 4096
_CATCH_UP_MARGIN = 1.5
"""How much faster than the stream a link must be to catch up with it."""
_DETOUR_WEIGHTS = 1 << 28
"""For all of a policy's detours together. Each holds a replica of its own."""


class DetourJob(NamedTuple):
    """A detour to encode, away from the event loop. Hand the result to `WeightSender.detour`."""

    version: int
    encode: Callable[[], EncodedVersion]


class _Off(NamedTuple):
    version: int
    replica: Replica


class WeightSender:
    def __init__(self, run: Run, holding: Holding | None, meter: LinkMeter, *, detours: bool) -> None:
        self._run, self._meter, self._detours = run, meter, detours
        self.version = holding.version if holding and run.history.knows(holding) else None
        """The last version of the shared stream that has been sent whole."""
        self._off: _Off | None = None
        self._begun: tuple[Keyframe, int] | None = None
        if holding and holding.begun and (keyframe := run.history.keyframe(holding.begun.version)):
            self._begun = (
                (keyframe, holding.begun.received) if holding.begun.received < keyframe.size else None
            )

    @property
    def on_detour(self) -> bool:
        return self._off is not None

    @property
    def has_news(self) -> bool:
        newest = self._run.history.version
        if self._should_detour():
            # Made only when the link is free, so that it is for the newest version.
            return not self._meter.in_flight_bytes and (self._off is None or self._off.version < newest)
        return self.version != newest and self._meter.has_room

    def next(self) -> Delta | Keyframe | DetourJob:
        """Only when there is news."""
        if self._should_detour():
            return self._errand()
        weights = self._keyframe_to_finish() or self._run.history.after(self.version, self._begun)
        if isinstance(weights, Keyframe):
            offset = self._begun[1] if self._begun and self._begun[0] is weights else 0
            chunk = dataclasses.replace(
                weights, data=weights.data[offset : offset + CHUNK_BYTES], offset=offset
            )
            if offset + CHUNK_BYTES < weights.size:
                self._begun = weights, offset + CHUNK_BYTES
                return chunk
            weights = chunk
        self.version, self._begun = weights.version, None
        if self._off is None or self._off.version <= self.version:
            self._off = None
            self._run.link_budget.detours.discard(self)
        return weights

    def detour(self, errand: DetourJob, encoded: EncodedVersion) -> Detour:
        fork, self._off = self._off is None, _Off(errand.version, encoded.replica)
        return Detour(errand.version, encoded.replica.checksum, encoded.data, fork)

    def _can_catch_up(self) -> bool:
        return (self._meter.rate or 0) > _CATCH_UP_MARGIN * self._run.link_budget.stream_rate

    def _keyframe_to_finish(self) -> Keyframe | None:
        """On a slow link a newer one is always cheaper before this one is through, and none would arrive."""
        if self._begun is None or self._can_catch_up():
            return None
        return self._begun[0] if self.version is None or self.version < self._begun[0].version else None

    def _should_detour(self) -> bool:
        history, link_budget, rate = self._run.history, self._run.link_budget, self._meter.rate
        # When training is over there is time for the real thing.
        if not self._detours or rate is None or history.encode_detour is None or self._run.finished:
            return False
        if self._off is not None:
            return not self._can_catch_up()
        behind = self.version is not None and history.oldest <= self.version <= history.version - 2
        has_place = (len(link_budget.detours) + 1) * history.replica.size <= _DETOUR_WEIGHTS
        return behind and rate < link_budget.stream_rate and has_place

    def _errand(self) -> DetourJob:
        history, link_budget, off = self._run.history, self._run.link_budget, self._off
        encode_detour, budget_bytes = history.encode_detour, link_budget.budget_bytes(self._meter.rate)
        assert encode_detour is not None
        assert self.version is not None
        base = history.rebuilder(self.version) if off is None else lambda: off.replica
        link_budget.detours.add(self)
        return DetourJob(history.version, lambda: encode_detour(base(), budget_bytes))
