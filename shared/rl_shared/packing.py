"""Converts arrays to compressed bytes and back. Deltas and fragments both use this encoding.

An array is written as byte planes (a byte shuffle): the lowest byte of every element, then the next byte of
every element, and so on. That groups the high bytes of small integers and the exponents of floats, which zstd
then compresses well.
"""

import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rl_shared.errors import ProtocolError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Array = NDArray[Any]


def compress(data: bytes) -> bytes:
    # Small payloads are the common case, and on them the slow level costs about a millisecond.
    return zstd.compress(data, 15 if len(data) < 16_384 else 3)


def decompress(data: bytes, max_bytes: int = 1 << 31) -> bytes:
    """Decompresses a zstd frame. Raises `ProtocolError` if it is damaged or would exceed `max_bytes`."""
    try:
        size, decompressor = zstd.get_frame_info(data).decompressed_size, zstd.ZstdDecompressor()
        if size is None or size > max_bytes:
            raise ProtocolError(f"a zstd frame must state its size, here at most {max_bytes} bytes")
        content = decompressor.decompress(data, max_length=size + 1)
    except zstd.ZstdError as error:
        raise ProtocolError(f"damaged zstd frame: {error}") from error
    if not decompressor.eof or len(content) != size:
        raise ProtocolError("damaged zstd frame: its content does not have the size that it states")
    return content


def to_planes(arrays: Iterable[Array]) -> bytes:
    """Concatenates the little-endian byte planes of each array. Shapes and dtypes are not stored."""
    little_endian = (np.ascontiguousarray(array, array.dtype.newbyteorder("<")).ravel() for array in arrays)
    return b"".join(array.view(np.uint8).reshape(-1, array.itemsize).T.tobytes() for array in little_endian)


class PlaneReader:
    """Reads, in order, the arrays that `to_planes` wrote. The thread that creates it owns it."""

    def __init__(self, data: bytes) -> None:
        self._unread = np.frombuffer(data, np.uint8)

    def take(self, dtype: DTypeLike, *shape: int) -> Array:
        """Reads the next array, whose dtype and shape the caller must know."""
        little_endian = np.dtype(dtype).newbyteorder("<")
        size = math.prod(shape) * little_endian.itemsize
        if size > self._unread.size:
            raise ProtocolError("the data ends in the middle of an array")
        planes, self._unread = self._unread[:size], self._unread[size:]
        return planes.reshape(little_endian.itemsize, -1).T.copy().view(little_endian).reshape(shape)

    def skip_if(self, expected: bytes) -> bool:
        """Reads past these bytes if they come next, and returns whether they did."""
        if found := self._unread[: len(expected)].tobytes() == expected:
            self._unread = self._unread[len(expected) :]
        return found

    def finish(self) -> None:
        """Raises `ProtocolError` if any bytes are still unread."""
        if self._unread.size:
            raise ProtocolError(f"{self._unread.size} bytes follow the last array")
