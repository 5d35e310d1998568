"""The server's side of one connection, as a state machine with no socket and no clock.

Nothing is queued for a client. `next_message` looks at the run when the link is free and says what matters
most at that moment, so a slow client costs no memory and is never sent an outdated grant.
"""

import logging
from collections import Counter
from itertools import islice
from typing import Any

from rl_server.gateway.ws.link_meter import LinkMeter
from rl_server.gateway.ws.weight_sender import DetourJob, WeightSender
from rl_server.runs.run import Run
from rl_shared.errors import ProtocolError, RefusedError
from rl_shared.protocol.messages import (
    MAX_METRIC_NAME,
    MAX_METRICS,
    MAX_TOTAL,
    PROTOCOL,
    Acknowledged,
    Delta,
    Detour,
    Grant,
    Hello,
    Keyframe,
    Limit,
    Message,
    Outcome,
    Receipt,
    Upload,
    Welcome,
)
from rl_shared.rollouts import fragment
from rl_shared.spaces.description import build

_log = logging.getLogger(__name__)

_ACK_EVERY = 32
"""Acknowledgements ride on grants. One is sent for its own sake only after this many uploads."""
_MAX_TEXT = 64
_MAX_REASONS = 16
_MEMORY_GRID = 2**-7
_FRAGMENT_S, _MEMORY_FRAGMENT_S = 1.0, 5.0
"""Each fragment begins with the model's memory, which can cost as much as a hundred steps."""
_RETRY_SLOT_S = 0.02
"""An outage cuts all clients at once. Each comes back in a slot of its own, so that they do not queue."""


class Session:
    def __init__(self, hello: Hello, run: Run, others: int = 0) -> None:
        """`others` are connected already."""
        _check_spaces(hello, run)
        self.run = run
        self.client = hello.client
        self.name = hello.name[:_MAX_TEXT]
        holding = hello.holding
        if holding and (holding.run != run.id or run.history.contradicts(holding)):
            holding = None
        self._welcome: Welcome | None = Welcome(
            PROTOCOL,
            run.id,
            run.history.version,
            run.settings.train.fragment_steps,
            run.settings.train.fragment_s or (_MEMORY_FRAGMENT_S if run.policy.model.memory else _FRAGMENT_S),
            model=None if holding else run.policy.model,
            memory_grid=0 if run.settings.stream.mode == "lossless" else _MEMORY_GRID,
            retry_s=others * _RETRY_SLOT_S,
        )
        self.asked_bps = hello.max_download_bps
        self._meter, self._receipts = LinkMeter(), hello.receipts
        self.feed = WeightSender(run, holding, self._meter, detours=hello.detours)
        self._granted_for: tuple[int, int, bool] | None = None
        self._credit = 0
        self._weights_next = False
        self._unacknowledged = 0
        self._version = self.feed.version
        self._steps_received = 0
        self._dropped: Counter[str] = Counter()
        self._capped = False
        self._skipped: dict[str, int] = {}
        run.inbox.expect(self.client)
        run.clients.add(self)
        if hello.acknowledged and hello.acknowledged.run == run.id:
            self._count_lost(hello.acknowledged)

    def receive(self, message: Message) -> None:
        if isinstance(message, Upload):
            self._accept(message)
        elif isinstance(message, Receipt) and self._receipts:
            for at_ms in message.arrivals_ms:
                self._arrived(at_ms / 1000)
        elif isinstance(message, Limit):
            self.asked_bps = message.max_download_bps
        else:
            raise ProtocolError(f"unexpected {type(message).__name__.lower()} message")

    def next_message(self) -> Message | DetourJob | None:
        """Call `sending` and `sent` around the writing of each message."""
        if self._welcome is not None:
            welcome, self._welcome = self._welcome, None
            return welcome
        if self._meter.overdue:
            return None
        # A grant goes before weights, so that a client stuck behind a download stops uploading stale steps.
        # Then the two take turns: on a slow link another grant is always due, and would starve the weights.
        behind = self.feed.has_news
        if not (behind and self._weights_next) and (grant := self._due_grant()) is not None:
            self._weights_next = behind
            return grant
        self._weights_next = False
        return self.feed.next() if behind else None

    def sending(self, message: Message, size: int, now: float, cap_bps: int | None = None) -> None:
        self._meter.cap_bps = cap_bps
        self._meter.sent(now, size if isinstance(message, Delta | Keyframe | Detour) else 0)

    def sent(self, now: float) -> None:
        if not self._receipts:  # Then the caps are all that can be measured.
            self._arrived(now)

    def is_held_up(self) -> bool:
        """By its link, either way: a receipt for weights also waits behind uploads."""
        behind = self.feed.version != self.run.history.version
        return behind or self._meter.in_flight_bytes > 0 or self._capped

    def is_catching_up(self, message: Message) -> bool:
        return isinstance(message, Keyframe) or (
            isinstance(message, Delta) and message.version < self.run.history.version
        )

    def close(self, *, replaced: bool = False) -> None:
        self.run.link_budget.forget(self.feed)
        self.run.clients.discard(self)
        if not replaced:
            self.run.inbox.forget(self.client)

    def status(self) -> dict[str, Any]:
        rate = self._meter.rate
        return {
            "id": self.client[:6].hex(),
            "name": self.name,
            "policy": self.run.name,
            "version": self._version,
            "stream": "detour" if self.feed.on_detour else "shared",
            "link_bps": None if rate is None else round(8 * rate),
            "steps_received": self._steps_received,
            "steps_dropped": dict(self._dropped),
            "steps_skipped": self._skipped,
        }

    def _count_lost(self, told: Acknowledged) -> None:
        """If the client has heard of later uploads than the run remembers, they were lost in a crash."""
        known = self.run.senders[self.client]
        if told.sequence > known.sequence:
            lost = max(0, told.steps - known.steps)
            self.run.senders.advance(self.client, told.sequence, lost)
            self.run.inbox.reject(lost, "crash")

    def _arrived(self, at: float) -> None:
        self._meter.arrived(at)
        if (rate := self._meter.rate) is not None:
            self.run.link_budget.rates[self.feed] = rate

    def _accept(self, message: Upload) -> None:
        run = self.run
        self._unacknowledged += 1
        if message.sequence <= run.senders[self.client].sequence:
            self._granted_for = None  # The client has spent credit on it, and needs that back.
            return
        try:
            fragments = fragment.decode(message.data, run.policy.spaces, run.policy.model.memory)
            for outcome in message.outcomes:
                _check_outcome(outcome)
            if message.demonstrations:
                self._store(message)
        except ProtocolError:
            # Noted all the same, or the client would send it again and again.
            run.senders.advance(self.client, message.sequence, 0)
            raise
        run.senders.advance(self.client, message.sequence, sum(piece.steps for piece in fragments))
        for piece in fragments:
            self._admit(piece)
        for outcome in message.outcomes:
            run.note_outcome(outcome)
        self._version, self._capped = message.version, message.capped
        if message.skipped:
            self._skipped = {why[:_MAX_TEXT]: n for why, n in islice(message.skipped.items(), _MAX_REASONS)}

    def _store(self, upload: Upload) -> None:
        run, steps = self.run, 0
        for piece in fragment.decode(upload.demonstrations, run.policy.spaces, memory_size=0):
            if invalid_reason := fragment.invalid_reason(piece, run.policy.spaces):
                raise ProtocolError(f"in a demonstration, {invalid_reason}")
            steps += piece.steps
        run.demonstrations.add(self.client, upload.sequence, steps, upload.demonstrations, run.inbox.trained)
        self._unacknowledged = _ACK_EVERY  # A game that is closing waits to hear that they are safe.

    def _admit(self, piece: fragment.Fragment) -> None:
        inbox = self.run.inbox
        self._steps_received += piece.steps
        self._credit -= piece.steps
        invalid_reason = fragment.invalid_reason(piece, self.run.policy.spaces)
        if piece.version > inbox.version:
            invalid_reason = f"version {piece.version} does not exist yet"
        if invalid_reason is None:
            if reason := inbox.put(self.client, piece):
                self._dropped[reason] += piece.steps
            return
        if not self._dropped["invalid"]:
            _log.warning("Dropping steps from %r: %s. The status counts any more.", self.name, invalid_reason)
        self._dropped["invalid"] += piece.steps
        inbox.reject(piece.steps, "invalid")

    def _due_grant(self) -> Grant | None:
        inbox = self.run.inbox
        # The end is announced only after the last version, so that a game which leaves then has it.
        finished = inbox.closed and self.feed.version == inbox.version
        terms = inbox.round, inbox.min_version, finished
        if terms != self._granted_for or (self._credit <= 0 and inbox.room):
            self._granted_for, self._credit = terms, inbox.share()
        elif self._unacknowledged < _ACK_EVERY:
            return None
        self._unacknowledged = 0
        return Grant(
            self.run.senders[self.client].sequence, max(0, self._credit), inbox.min_version, finished
        )


def _check_spaces(hello: Hello, run: Run) -> None:
    given = (None if each is None else build(each) for each in (hello.observation_space, hello.action_space))
    if found := run.policy.spaces.difference(*given):
        complaint = "{} is {!s} on this client, but {!s} on the server".format(*found)
        advice = f"Policy {run.name!r} belongs to another game; name a new policy, or use another --data-dir"
        raise RefusedError("spaces", f"{complaint}. {advice}")


def _check_outcome(outcome: Outcome) -> None:
    if not all(abs(number) < MAX_TOTAL for number in (outcome.total, *outcome.metrics.values())):
        raise ProtocolError("an episode's return or metric is not finite")
    if len(outcome.metrics) > MAX_METRICS or any(len(name) > MAX_METRIC_NAME for name in outcome.metrics):
        raise ProtocolError(
            f"an episode may have {MAX_METRICS} metrics, with names of {MAX_METRIC_NAME} characters"
        )
