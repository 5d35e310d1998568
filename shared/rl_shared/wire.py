"""Messages to bytes and back: a msgpack map with a `type`, cut into parts when it is long.

The dataclasses in `messages` are the schema. Fields at their default are left out, unknown fields are
ignored, and every other surprise is a `ProtocolError` that names the field.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import msgpack

from rl_shared.errors import ProtocolError, RefusedError
from rl_shared.messages import PROTOCOL, Hello, Message, Part, Welcome

_TYPES = {kind.__name__.lower(): kind for kind in get_args(Message)}
_PART_OVERHEAD_BYTES = 26
_MAX_VALUES, _VALUES_PER_CONTAINER = 1 << 21, 16
"""One byte of msgpack can stand for a hundred of memory."""
_MAX_ENTRIES = 1 << 16
"""Of an array or a map in the schema, each of which is checked one by one."""
_NAMES = {int: "an integer", float: "a number", str: "a string", bytes: "binary", bool: "a boolean"}


def encode(message: Message) -> bytes:
    data: bytes = msgpack.packb({"type": type(message).__name__.lower(), **_fields(message)}, default=_fields)
    return data


def decode(data: bytes) -> Message:
    raw = _unpack(data)
    if not isinstance(raw, dict) or not isinstance(raw.get("type"), str):
        raise ProtocolError("a message must be a map with a string 'type'")
    kind = _TYPES.get(raw["type"])
    if kind is None:
        raise ProtocolError(f"unknown message type {raw['type']!r:.40}")
    if kind in (Hello, Welcome):
        # Before any other field, since another protocol may have changed them all.
        _check_protocol(read(int, raw.get("protocol"), f"{raw['type']}.protocol"), from_client=kind is Hello)
    message: Message = read(kind, raw, raw["type"])
    return message


def frames(data: bytes, max_bytes: Callable[[], int]) -> Iterator[bytes]:
    """The WebSocket messages that carry an encoded one. The limit is asked for each, as caps change."""
    if len(data) <= max_bytes():
        yield data
        return
    end = 0
    while end < len(data):
        start, end = end, end + max_bytes() - _PART_OVERHEAD_BYTES
        yield encode(Part(data[start:end], last=end >= len(data)))


class Reader:
    """The inverse of `frames`, for one direction of one connection."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._parts = bytearray()

    def read(self, frame: bytes | str) -> Message | None:
        """The message that this frame completes, if it does."""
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
    room = _MAX_VALUES

    def counted(container: list[Any] | dict[Any, Any]) -> object:
        nonlocal room
        if (room := room - len(container) - _VALUES_PER_CONTAINER) < 0:
            raise ProtocolError(f"a message may hold at most {_MAX_VALUES:,} values")
        return container

    try:
        # A dry run first, since msgpack allocates whatever length an array claims to have.
        scout = msgpack.Unpacker(max_buffer_size=len(data) + 1)
        scout.feed(data)
        scout.skip()
        limits = {"max_array_len": _MAX_VALUES, "max_map_len": _MAX_ENTRIES}
        return msgpack.unpackb(data, list_hook=counted, object_hook=counted, **limits)
    except (ValueError, TypeError, RecursionError, msgpack.UnpackException) as error:
        raise ProtocolError(f"the message is not valid msgpack ({type(error).__name__})") from error


def _check_protocol(theirs: int, *, from_client: bool) -> None:
    client, server = (theirs, PROTOCOL) if from_client else (PROTOCOL, theirs)
    if client != server:
        older = "client" if client < server else "server"
        reason = f"the client speaks protocol {client} and the server protocol {server}: upgrade the {older}"
        raise RefusedError("version", reason)


@cache
def _schema(kind: type) -> list[tuple[str, Any, object]]:
    """The name, type and default of each field."""
    hints = get_type_hints(kind)
    return [
        (
            f.name,
            hints[f.name],
            f.default if f.default_factory is dataclasses.MISSING else f.default_factory(),
        )
        for f in dataclasses.fields(kind)
    ]


def _fields(value: Any) -> dict[str, object]:
    kind: type = type(value)
    return {name: item for name, _, default in _schema(kind) if (item := getattr(value, name)) != default}


def read(kind: Any, value: Any, path: str) -> Any:
    """Plain data as the type `kind`. `path` names it in errors."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin is UnionType:
        return None if value is None else read(arguments[0], value, path)
    if origin is tuple:
        _expect(isinstance(value, list), path, "an array")
        _expect(len(value) <= _MAX_ENTRIES, path, f"at most {_MAX_ENTRIES:,} long")
        return tuple(read(arguments[0], item, f"{path}[]") for item in value)
    if origin is dict:
        _expect(isinstance(value, dict) and all(type(key) is str for key in value), path, "a map of strings")
        return {key: read(arguments[1], item, f"{path}.{key:.40}") for key, item in value.items()}
    if kind in _NAMES:
        value = float(value) if kind is float and type(value) is int else value
        _expect(type(value) is kind, path, _NAMES[kind])
        _expect(kind is not int or value >= 0, path, "zero or more")
        return value
    _expect(isinstance(value, dict), path, "a map")
    present = {
        name: read(hint, value.get(name), f"{path}.{name}")
        for name, hint, default in _schema(kind)
        if value.get(name) is not None or default is dataclasses.MISSING
    }
    return kind(**present)


def _expect(holds: bool, path: str, what: str) -> None:
    if not holds:
        raise ProtocolError(f"{path} must be {what}")
