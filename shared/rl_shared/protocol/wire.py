"""Converts messages to bytes and back. A message is a msgpack map with a `type`, split into parts if long.

The dataclasses in `messages` are the schema, and `rl_shared.schema` has the rules for reading them.
"""

from collections.abc import Callable, Iterator
from typing import Any, get_args

import msgpack

from rl_shared import schema
from rl_shared.errors import ProtocolError, RefusedError
from rl_shared.protocol.messages import PROTOCOL, Hello, Message, Part, Welcome

_TYPES = {kind.__name__.lower(): kind for kind in get_args(Message)}
_PART_OVERHEAD_BYTES = 26
_MAX_VALUES, _VALUES_PER_CONTAINER = 1 << 21, 16
"""These limit the memory that decoding takes, because one byte of msgpack can decode to a hundred bytes."""


def encode(message: Message) -> bytes:
    data: bytes = msgpack.packb(
        {"type": type(message).__name__.lower(), **schema.fields(message)}, default=schema.fields
    )
    return data


def decode(data: bytes) -> Message:
    """Decodes one message. Raises `ProtocolError` if malformed, or `RefusedError` for another protocol."""
    raw = _unpack(data)
    if not isinstance(raw, dict) or not isinstance(raw.get("type"), str):
        raise ProtocolError("a message must be a map with a string 'type'")
    kind = _TYPES.get(raw["type"])
    if kind is None:
        raise ProtocolError(f"unknown message type {raw['type']!r:.40}")
    if kind in (Hello, Welcome):
        # The protocol number is checked first, because another protocol may have changed every other field.
        _check_protocol(
            schema.read(int, raw.get("protocol"), f"{raw['type']}.protocol"), from_client=kind is Hello
        )
    message: Message = schema.read(kind, raw, raw["type"])
    return message


def frames(data: bytes, max_bytes: Callable[[], int]) -> Iterator[bytes]:
    """Yields the WebSocket messages that carry an encoded message, as `Part`s if it is too long for one.

    `max_bytes` is called again for each frame, because the bandwidth cap may change in the meantime.
    """
    if len(data) <= max_bytes():
        yield data
        return
    end = 0
    while end < len(data):
        start, end = end, end + max_bytes() - _PART_OVERHEAD_BYTES
        yield encode(Part(data[start:end], last=end >= len(data)))


class Reader:
    """Reassembles and decodes the frames of one direction of one connection. The receiving thread owns it."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._parts = bytearray()

    def read(self, frame: bytes | str) -> Message | None:
        """Returns the message that this frame completes, or None if more parts must follow."""
        if isinstance(frame, str):
            raise ProtocolError("messages must be binary, not text")
        self._check_size(len(frame))
        message = decode(frame)
        if not isinstance(message, Part):
            return message
        self._check_size(len(self._parts) + len(message.data))
        self._parts += message.data
        if not message.last:
            return None
        whole, self._parts = bytes(self._parts), bytearray()
        return decode(whole)

    def _check_size(self, size: int) -> None:
        if size > self.max_bytes:
            raise ProtocolError(f"this message may have at most {self.max_bytes:,} bytes")


def _unpack(data: bytes) -> Any:
    values_left = _MAX_VALUES

    def count_values(container: list[Any] | dict[Any, Any]) -> object:
        nonlocal values_left
        if (values_left := values_left - len(container) - _VALUES_PER_CONTAINER) < 0:
            raise ProtocolError(f"a message may hold at most {_MAX_VALUES:,} values")
        return container

    try:
        # A dry run rejects truncated data first, because msgpack allocates whatever length an array declares.
        dry_run = msgpack.Unpacker(max_buffer_size=len(data) + 1)
        dry_run.feed(data)
        dry_run.skip()
        limits = {"max_array_len": _MAX_VALUES, "max_map_len": schema.MAX_ENTRIES}
        return msgpack.unpackb(data, list_hook=count_values, object_hook=count_values, **limits)
    except (ValueError, TypeError, RecursionError, msgpack.UnpackException) as error:
        raise ProtocolError(f"the message is not valid msgpack ({type(error).__name__})") from error


def _check_protocol(peer_protocol: int, *, from_client: bool) -> None:
    client, server = (peer_protocol, PROTOCOL) if from_client else (PROTOCOL, peer_protocol)
    if client != server:
        older = "client" if client < server else "server"
        reason = f"the client speaks protocol {client} and the server protocol {server}: upgrade the {older}"
        raise RefusedError("version", reason)
