"""Keeps the demonstrations that the server could not store, and offers them again without holding up play."""

import logging
import math

from rl_shared.protocol.messages import Confirmation, Upload

_log = logging.getLogger(__name__)

RETRY_S = 5.0


class UnstoredDemonstrations:
    """Uploads that a grant has acknowledged, but no confirmation has. The network thread owns it.

    They are sent again one at a time, so that a server with a full disk costs the link little.
    """

    def __init__(self) -> None:
        self.uploads: dict[int, tuple[Upload, int]] = {}
        """Each upload and its steps, by sequence number, oldest first."""
        self._retry_at = -math.inf
        self.problem = ""
        """Why the server could not store the last upload that it was offered, if it could not."""

    def disconnect(self) -> None:
        """Stops waiting for the answer to a retry."""
        self._retry_at = -math.inf

    def note_answer(self, answer: Confirmation, now: float) -> None:
        self._retry_at = now + RETRY_S if answer.problem and not answer.final else -math.inf
        if answer.problem and answer.problem != self.problem:
            outcome = "They are dropped" if answer.final else "They wait here, and are offered again"
            _log.warning("The server has not stored recorded steps (%.300r). %s.", answer.problem, outcome)
        self.problem = "" if answer.final else answer.problem

    def next(self, now: float) -> Upload | None:
        """Returns the oldest upload, if it is time to send it again."""
        if not self.uploads or now < self._retry_at:
            return None
        self._retry_at = math.inf
        upload, _ = next(iter(self.uploads.values()))
        return upload
