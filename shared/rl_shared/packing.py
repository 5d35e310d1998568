"""Arrays to compressed bytes and back. Deltas and fragments both travel this way.

An array is written as byte planes: the lowest byte of every element, then the next byte of every element,
and so on. High bytes of small integers and exponents of floats then stand together, where zstd finds them.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import zstandard
from numpy.typing import DTypeLike, NDArray

from rl_shared.errors import ProtocolError

Array = NDArray[Any]


def compress(data: bytes) -> bytes:
    # Small payloads are the common case, and on them the slow level costs about a millisecond.
    return zstandard.compress(data, 15 if len(data) < 16_384 else 3)


def decompress(data: bytes, max_bytes: int) -> bytes:
    try:
        size = zstandard.frame_content_size(data)
        if not 0 <= size <= max_bytes:
            raise ProtocolError(f"a zstd frame must state its size, here at most {max_bytes} bytes")
        return zstandard.decompress(data)
    except zstandard.ZstdError as error:
        raise ProtocolError(f"damaged zstd frame: {error}") from error


def to_planes(arrays: Iterable[Array]) -> bytes:
    little = (np.ascontiguousarray(array, array.dtype.newbyteorder("<")).ravel() for array in arrays)
    return b"".join(array.view(np.uint8).reshape(-1, array.itemsize).T.tobytes() for array in little)


class PlaneReader:
    """Takes back, one by one, the arrays that `to_planes` wrote."""

    def __init__(self, data: bytes) -> None:
        self._rest = np.frombuffer(data, np.uint8)

    def take(self, dtype: DTypeLike, *shape: int) -> Array:
        little = np.dtype(dtype).newbyteorder("<")
        size = math.prod(shape) * little.itemsize
        if size > self._rest.size:
            raise ProtocolError("the data ends in the middle of an array")
        planes, self._rest = self._rest[:size], self._rest[size:]
        return planes.reshape(little.itemsize, -1).T.copy().view(little).reshape(shape)

    def finish(self) -> None:
        if self._rest.size:
            raise ProtocolError(f"{self._rest.size} bytes follow the last array")
