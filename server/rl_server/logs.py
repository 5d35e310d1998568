"""How the server's log looks, and how strangers are kept from filling it."""

import logging
import sys

STRANGERS = "rl_server.strangers"
"""The logger for whatever a connection without a token can cause."""
PROGRESS = "rl_server.progress"
"""The logger for the lines that a live table takes the place of."""
THROTTLED = STRANGERS, "uvicorn.error", "asyncio"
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
    """To whatever `sys.stderr` is by then, since a live table puts itself in its place."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


def log_plainly() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S", handlers=[_ToStderr()])
    logging.getLogger("rl_server").setLevel(logging.INFO)
    # These warn about their own deprecated internals and about optional packages that are not used here.
    for name in ("ray._common.deprecation", "torch.onnx._internal.exporter._registration"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # It reports each lost learner at length, and the team has said so in one line.
    logging.getLogger("ray.rllib.utils.actor_manager").setLevel(logging.CRITICAL)
    throttle()


def throttle() -> None:
    for name in THROTTLED:
        logging.getLogger(name).addFilter(_Throttle())
