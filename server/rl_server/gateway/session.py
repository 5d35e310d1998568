"""The server's side of one connection, as a state machine with no socket and no clock.

Nothing is queued for a client. `next_message` looks at the run when the link is free and says what matters
most at that moment, so a slow client costs no memory and is never sent an outdated grant.
"""

import logging
from itertools import islice
from typing import Any

from rl_server.run import Run
from rl_shared import fragment
from rl_shared.errors import ProtocolError, RefusedError
from rl_shared.messages import PROTOCOL, Grant, Hello, Message, Upload, Welcome
from rl_shared.spaces import build, difference

_log = logging.getLogger(__name__)

_ACK_EVERY = 32
"""Acknowledgements ride on grants. One is sent for its own sake only after this many uploads."""
_MAX_TEXT = 64
_MAX_REASONS = 16
_MAX_RETURN = 1e100


class Session:
    def __init__(self, hello: Hello, run: Run) -> None:
        _check_spaces(hello, run)
        self.run = run
        self.client = hello.client
        self.name = hello.name[:_MAX_TEXT]
        holding = hello.holding if hello.holding and hello.holding.run == run.id else None
        self._welcome: Welcome | None = Welcome(
            PROTOCOL,
            run.id,
            run.history.version,
            run.settings.fragment_steps,
            run.settings.fragment_s,
            model=None if holding else run.start.model,
        )
        self._sent_version = 0 if holding is None else holding.version if run.history.knows(holding) else None
        self._granted_for: tuple[int, int] | None = None
        self._credit = 0
        self._weights_next = False
        self._unacknowledged = 0
        self._version = self._sent_version
        self._steps_received = 0
        self._steps_invalid = 0
        self._skipped: dict[str, int] = {}
        run.inbox.expect(self.client)

    def receive(self, message: Message) -> None:
        if not isinstance(message, Upload):
            raise ProtocolError(f"unexpected {type(message).__name__.lower()} message")
        run = self.run
        self._unacknowledged += 1
        if message.sequence <= run.last_sequence(self.client):
            self._granted_for = None  # The client has spent credit on it, and needs that back.
            return
        # Noted first: if the upload proves malformed, the client must not send it again and again.
        run.note_sequence(self.client, message.sequence)
        fragments = fragment.decode(message.data, run.start.spaces)
        if not all(abs(total) < _MAX_RETURN for total in message.returns + message.evaluation_returns):
            raise ProtocolError("an episode's return is not finite")
        for piece in fragments:
            self._admit(piece)
        run.returns.add(message.returns)
        run.evaluation_returns.add(message.evaluation_returns)
        self._version = message.version
        self._skipped = {why[:_MAX_TEXT]: n for why, n in islice(message.skipped.items(), _MAX_REASONS)}

    def next_message(self) -> Message | None:
        if self._welcome is not None:
            welcome, self._welcome = self._welcome, None
            return welcome
        # A grant goes before weights, so that a client stuck behind a download stops uploading stale steps.
        # Then the two take turns: on a slow link another grant is always due, and would starve the weights.
        behind = self._sent_version != self.run.history.version
        if not (behind and self._weights_next) and (grant := self._due_grant()) is not None:
            self._weights_next = behind
            return grant
        if not behind:
            return None
        weights = self.run.history.after(self._sent_version)
        self._sent_version, self._weights_next = weights.version, False
        return weights

    def close(self) -> None:
        self.run.inbox.forget(self.client)

    def status(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "policy": self.run.name,
            "version": self._version,
            "steps_received": self._steps_received,
            "steps_invalid": self._steps_invalid,
            "steps_skipped": self._skipped,
        }

    def _admit(self, piece: fragment.Fragment) -> None:
        inbox = self.run.inbox
        self._steps_received += piece.steps
        self._credit -= piece.steps
        flaw = fragment.flaw(piece, self.run.start.spaces)
        if piece.version > inbox.version:
            flaw = f"version {piece.version} does not exist yet"
        if flaw is None:
            inbox.put(self.client, piece)
            return
        if not self._steps_invalid:
            _log.warning("Dropping steps from %r: %s. The status counts any more.", self.name, flaw)
        self._steps_invalid += piece.steps
        inbox.reject(piece, "invalid")

    def _due_grant(self) -> Grant | None:
        inbox = self.run.inbox
        terms = inbox.round, inbox.min_version
        if terms != self._granted_for or (self._credit <= 0 and inbox.room):
            self._granted_for, self._credit = terms, inbox.share()
        elif self._unacknowledged < _ACK_EVERY:
            return None
        self._unacknowledged = 0
        return Grant(self.run.last_sequence(self.client), max(0, self._credit), inbox.min_version)


def _check_spaces(hello: Hello, run: Run) -> None:
    spaces = run.start.spaces
    for name, theirs, ours in (
        ("observation_space", hello.observation_space, spaces.observation),
        ("action_space", hello.action_space, spaces.action),
    ):
        if theirs is not None and (found := difference(name, build(theirs), ours)):
            advice = f"Policy {run.name!r} belongs to another game; name a new policy for this one"
            raise RefusedError("spaces", f"{found}. {advice}")
