"""The cap on what one client sends, or on what several send together."""

import threading

from rl_shared.protocol.rates import Pacer


class UploadCap(Pacer):
    """A pacer that the network threads of several clients may share. Any thread may change its rate."""

    def __init__(self, bps: int | None) -> None:
        super().__init__(bps)
        self._lock = threading.Lock()

    def reserve(self, size: int, now: float) -> float:
        with self._lock:
            return super().reserve(size, now)
