"""Sets up the server's log, and rate-limits the lines that a connection without a token can cause."""

import logging
import sys

UNAUTHENTICATED = "rl_server.strangers"
"""The logger for whatever a connection without a token can cause."""
PROGRESS = "rl_server.progress"
"""The logger for progress lines. It is switched off while the terminal shows its live table."""
THROTTLED = UNAUTHENTICATED, "uvicorn.error", "asyncio"
_LINES, _PER_S = 10, 60.0


class _Throttle(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._since, self._seen = 0.0, 0

    def filter(self, record: logging.LogRecord) -> bool:
        if not 0 <= record.created - self._since < _PER_S:
            self._since, self._seen = record.created, 0
        self._seen += 1
        if self._seen == _LINES:
            record.msg = f"{record.msg} (More like this are left out for a minute.)"
        return self._seen <= _LINES


class _ToStderr(logging.StreamHandler):  # type: ignore[type-arg]
    """Looks up `sys.stderr` for every line, because the live table replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


def configure() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S", handlers=[_ToStderr()])
    logging.getLogger("rl_server").setLevel(logging.INFO)
    # These warn about their own deprecated internals and about optional packages that are not used here.
    for name in ("ray._common.deprecation", "torch.onnx._internal.exporter._registration"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # This logger reports each lost learner at length, which the server has already done in one line.
    logging.getLogger("ray.rllib.utils.actor_manager").setLevel(logging.CRITICAL)
    throttle()


def throttle() -> None:
    for name in THROTTLED:
        logging.getLogger(name).addFilter(_Throttle())
