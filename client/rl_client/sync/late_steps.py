"""Moves steps that could not be sent while they were fresh to the disk, and from there back to the link."""

import math
from collections import deque

from rl_client.buffer.outbox import Outbox
from rl_client.sync.saved_steps import SavedSteps
from rl_client.sync.uploader import Uploader
from rl_shared.protocol.messages import Welcome

TICK_S = 0.25
_MAX_FRESH_S, _MAX_FRESH_FRAGMENTS = 5.0, 2
"""A step is late once it has waited this long, and this many times as long as the server asks it to wait."""
_SAVE_STEPS, _SAVE_S = 1024, 4.0
"""Late steps are saved this many at a time, or this often. Each saved upload later costs a round trip."""


class LateSteps:
    """Joins the outbox, the uploader and the file of saved steps. The network thread owns it."""

    def __init__(self, uploader: Uploader, outbox: Outbox, saved: SavedSteps) -> None:
        self._uploader, self._outbox, self._saved = uploader, outbox, saved
        self._max_fresh_s = _MAX_FRESH_S
        self._played: deque[tuple[float, int]] = deque()
        """The outbox's count of steps at each recent tick."""
        self._save_at = -math.inf

    @property
    def has_more_to_send(self) -> bool:
        """Whether steps that this client has saved have not been sent yet, for a server that takes them."""
        return self._outbox.keeps_late and self._saved.own_steps > 0

    def start(self) -> None:
        """Until the server has answered, it is taken to do as it did last time."""
        self._outbox.keeps_late = self._saved.exists

    def welcome(self, welcome: Welcome) -> None:
        self._outbox.keeps_late = welcome.late_steps
        self._max_fresh_s = max(_MAX_FRESH_S, _MAX_FRESH_FRAGMENTS * welcome.fragment_s)
        if welcome.late_steps:
            self._saved.open_for(welcome.run)
        else:
            self._outbox.drop_late()
            self._saved.discard()

    def tick(self, now: float) -> None:
        """Call it every `TICK_S`. It saves the late steps that the link has not taken."""
        self._played.append((now, self._outbox.steps_put))
        while self._played[0][0] <= now - self._max_fresh_s:
            self._outbox.keep_fresh(self._outbox.steps_put - self._played.popleft()[1])
        self._saved.recheck()
        self._uploader.frames.note_play(now, self._outbox.steps_played, has_late_steps=self.has_more_to_send)
        if not self._outbox.late:
            self._save_at = now + _SAVE_S
        elif now >= self._save_at or self._outbox.late >= min(_SAVE_STEPS, self._outbox.capacity // 4):
            self._save()
            self._save_at = now + _SAVE_S

    def offer(self) -> None:
        """Call it before asking for the next message. It hands over a saved upload, if one is wanted."""
        uploader = self._uploader
        if uploader.wants_saved_steps and uploader.run is not None:
            uploader.saved_upload = self._saved.take(uploader.run)

    def close(self) -> None:
        """Saves every step that has not been written to a socket."""
        if self._outbox.keeps_late and self._uploader.run is not None:
            self._outbox.keep_fresh(0)
            if unsent := self._uploader.take_back_unsent():
                self._saved.save(self._uploader.run, unsent)
            self._save()
        self._saved.close()

    def _save(self) -> None:
        if self._outbox.late and self._uploader.run is not None:
            self._saved.save(self._uploader.run, self._uploader.encode_late())
