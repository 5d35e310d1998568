"""Bandwidth caps: parsing and formatting of rates, and the pacing of frames to keep under a cap."""

import math
import re

from rl_shared.errors import InputError

MIN_BPS = 1000
MAX_FRAME_BYTES = 16_384

_RATE = re.compile(
    r"(?P<number>\d+(?:\.\d*)?|\.\d+)\s*(?P<prefix>(?:[kmg]i?)?)(?P<unit>[a-z/ ]*)", re.IGNORECASE
)
_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_EXAMPLES = "write it like 256kbit, 2 Mbit/s, 1.5Mbps or 32kB/s"

# In any time window a sender can exceed its cap by at most one burst and two frames. That is 7.5% over ten
# seconds.
_BURST_S = 0.25
_FRAME_S = 0.25
_SEGMENT_BYTES = 1448
_TCP_IP_HEADER_BYTES = 52
_WEBSOCKET_HEADER_BYTES, _TLS_RECORD_BYTES = 8, 22
_UPGRADE_BYTES, _TLS_HANDSHAKE_BYTES = 300, 1500
"""Roughly how much each side sends in the WebSocket upgrade and in the TLS handshake."""


def parse_rate(rate: object) -> int:
    """Parses a rate such as "256kbit" into bits per second. A capital B means bytes, and a small b bits."""
    text = str(rate).strip()
    match = _RATE.fullmatch(text)
    if match is None:
        hint = "use a point for decimals and no thousands separator" if "," in text else _EXAMPLES
        raise InputError(f"{text!r} is not a rate: {hint}")
    unit = re.sub(r"(?i)(/s|/sec|ps)$", "", match["unit"].replace(" ", ""))
    if not unit:
        raise InputError(f"the rate {text!r} needs a unit: {_EXAMPLES}")
    if unit == "b" or unit.lower() in ("bit", "bits"):
        bits = 1
    elif unit == "B" or unit.lower() in ("byte", "bytes"):
        bits = 8
    else:
        raise InputError(f"the rate {text!r} has an unknown unit: {_EXAMPLES}")
    bps = float(match["number"]) * _PREFIXES[match["prefix"].lower()] * bits
    if not MIN_BPS <= bps <= 1e12:
        raise InputError(f"the rate {text!r} is outside 1 kbit/s to 1000 Gbit/s; leave it out for no cap")
    return round(bps)


def format_rate(bps: float) -> str:
    for prefix, size in (("G", 1e9), ("M", 1e6)):
        if bps >= 0.9995 * size:
            return f"{bps / size:.3g} {prefix}bit/s"
    return f"{bps / 1e3:.3g} kbit/s"


class Pacer:
    """A token bucket that delays frames to keep under a cap, counting WebSocket, TLS and TCP/IP headers.

    The sending thread owns it: the network thread in a client, and the event loop in the server.
    """

    def __init__(self, bps: int | None, *, secure: bool = False) -> None:
        self.bps = bps
        """The cap in bits per second, or None for no cap. It may be changed between any two frames."""
        self.secure = secure
        self._reserved_until = -math.inf
        """The time by which all reserved bytes will have been sent at the capped rate."""

    @property
    def handshake_bytes(self) -> int:
        return _UPGRADE_BYTES + self.secure * _TLS_HANDSHAKE_BYTES

    @property
    def bytes_per_s(self) -> float:
        return (self.bps or math.inf) / 8

    def frame_bytes(self) -> int:
        """Returns the largest frame size that keeps the traffic smooth at the current rate."""
        return int(min(max(self.bytes_per_s * _FRAME_S, 64), MAX_FRAME_BYTES))

    def reserve(self, size: int, now: float) -> float:
        """Reserves bandwidth for a frame of `size` bytes. Returns the seconds to wait before sending it."""
        size += _WEBSOCKET_HEADER_BYTES + self.secure * _TLS_RECORD_BYTES
        size += _TCP_IP_HEADER_BYTES * math.ceil(size / _SEGMENT_BYTES)
        self._reserved_until = max(self._reserved_until, now - _BURST_S) + size / self.bytes_per_s
        return max(0.0, self._reserved_until - now)
