"""An entropy code for integers that are mostly zero, with no tables and no loop over elements.

It has one idea, the subset: a count, then the gaps between members in a Rice code. An array of integers is
the subset that is not zero, the subset of those that need a second bit, and so on.
"""

import numpy as np
from numpy.typing import NDArray

from rl_shared.errors import ProtocolError
from rl_shared.weights.replica import Words

_Bits = NDArray[np.uint8]


def common_shift(values: Words) -> int:
    """How many low bits are zero in every value."""
    together = int(np.bitwise_or.reduce(values, axis=None))
    return max(0, (together & -together).bit_length() - 1)


def _rice_bits(size: int, listed: int) -> int:
    return ((size - listed) // listed).bit_length() - 1


class Writer:
    def __init__(self) -> None:
        self._pieces = [np.zeros(0, np.uint8)]

    def number(self, value: int, width: int) -> None:
        self._numbers(np.array([value]), width)

    def subset(self, members: NDArray[np.bool_]) -> None:
        size, count = members.size, int(members.sum())
        self.number(count, size.bit_length())
        listed = np.flatnonzero(~members if 2 * count > size else members)
        if listed.size:
            gaps, low = np.diff(listed, prepend=-1) - 1, _rice_bits(size, listed.size)
            ones = np.cumsum((gaps >> low) + 1) - 1
            self._pieces.append(np.bincount(ones).astype(np.uint8))
            self._numbers(gaps, low)

    def integers(self, values: Words) -> None:
        self.number(shift := common_shift(values), 5)
        self.subset(values.ravel() != 0)
        signed = values[values != 0].astype(np.int64) >> shift
        self._numbers(signed < 0, 1)
        sizes = np.abs(signed)
        unsent = np.frexp(sizes)[1] - 1
        while sizes.size:
            self.subset(longer := unsent > 0)
            sizes, unsent = sizes[longer], unsent[longer] - 1
            self._numbers(sizes >> unsent, 1)

    def finish(self) -> bytes:
        return np.packbits(np.concatenate(self._pieces)).tobytes()

    def _numbers(self, values: NDArray[np.integer] | NDArray[np.bool_], width: int) -> None:
        self._pieces.append(((values[:, None] >> np.arange(width)[::-1]) & 1).astype(np.uint8).ravel())


class Reader:
    def __init__(self, data: bytes) -> None:
        self._bytes = np.frombuffer(data, np.uint8)
        self._position = 0

    def number(self, width: int) -> int:
        return int(self._numbers(1, width)[0])

    def subset(self, size: int) -> NDArray[np.intp]:
        """The indices of the members."""
        count = self.number(size.bit_length())
        if count > size:
            raise ProtocolError("a subset has more members than its set")
        listed = np.zeros(0, np.intp)
        if length := min(count, size - count):
            low = _rice_bits(size, length)
            ones = np.flatnonzero(self._peek(length + (size >> low)))[:length]
            if len(ones) < length:
                raise ProtocolError("the gaps of a subset do not end")
            self._position += int(ones[-1]) + 1
            gaps = ((np.diff(ones, prepend=-1) - 1) << low) + self._numbers(length, low)
            listed = np.cumsum(gaps + 1) - 1
            if listed[-1] >= size:
                raise ProtocolError("a subset reaches past its set")
        return np.delete(np.arange(size), listed) if 2 * count > size else listed

    def integers(self, size: int) -> Words:
        shift, places = self.number(5), self.subset(size)
        signs, sizes = 1 - 2 * self._numbers(len(places), 1), np.ones(len(places), np.int64)
        growing = np.arange(len(places))
        for _ in range(32):
            if not (growing := growing[self.subset(growing.size)]).size:
                values = np.zeros(size, np.int32)
                values[places] = ((signs * sizes) << shift).astype(np.int32)
                return values
            sizes[growing] = 2 * sizes[growing] + self._numbers(growing.size, 1)
        raise ProtocolError("an integer is longer than 32 bits")

    def rest(self) -> bytes:
        """What follows the last byte that has been begun."""
        return self._bytes[(self._position + 7) // 8 :].tobytes()

    def _peek(self, most: int) -> _Bits:
        first, skip = divmod(self._position, 8)
        return np.unpackbits(self._bytes[first : (self._position + most + 7) // 8])[skip : skip + most]

    def _numbers(self, count: int, width: int) -> NDArray[np.int64]:
        bits = self._peek(count * width)
        if len(bits) < count * width:
            raise ProtocolError("the data ends in the middle of a number")
        self._position += len(bits)
        return bits.reshape(count, width) @ (1 << np.arange(width, dtype=np.int64))[::-1]
