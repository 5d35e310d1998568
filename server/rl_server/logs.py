"""How the server's log looks, and how strangers are kept from filling it."""

import logging

STRANGERS = "rl_server.strangers"
"""The logger for whatever a connection without a token can cause."""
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


def log_plainly() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("rl_server").setLevel(logging.INFO)
    # These warn about their own deprecated internals and about optional packages that are not used here.
    for name in ("ray._common.deprecation", "torch.onnx._internal.exporter._registration"):
        logging.getLogger(name).setLevel(logging.ERROR)
    throttle()


def throttle() -> None:
    for name in THROTTLED:
        logging.getLogger(name).addFilter(_Throttle())
