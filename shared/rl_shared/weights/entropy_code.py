"""An entropy code for integers that are mostly zero. It needs no tables and no Python loop over elements.

The building block is a subset, written as a count and then the Rice-coded gaps between its members. An array
of integers is written as the subset that is not zero and their signs, then the subset of those whose
magnitude has a second bit and those bits, and so on. docs/protocol.md gives the exact format.
"""

import numpy as np
from numpy.typing import NDArray

from rl_shared.errors import ProtocolError
from rl_shared.weights.replica import Words

_Bits = NDArray[np.uint8]


def common_shift(values: Words) -> int:
    """Returns how many low bits are zero in every value."""
    combined = int(np.bitwise_or.reduce(values, axis=None))
    return max(0, (combined & -combined).bit_length() - 1)


def _rice_parameter(size: int, listed: int) -> int:
    """Returns how many low bits of each gap are written in binary. It is the log2 of the mean gap."""
    return ((size - listed) // listed).bit_length() - 1


class Writer:
    """Builds a bit string from numbers, subsets and integer arrays. The thread that creates it owns it."""

    def __init__(self) -> None:
        self._pieces = [np.zeros(0, np.uint8)]

    def number(self, value: int, width: int) -> None:
        """Writes an unsigned number in `width` bits, highest first."""
        self._numbers(np.array([value]), width)

    def subset(self, members: NDArray[np.bool_]) -> None:
        """Writes a boolean array [size]. If most of it is true, the false positions are listed instead."""
        size, count = members.size, int(members.sum())
        self.number(count, size.bit_length())
        listed = np.flatnonzero(~members if 2 * count > size else members)
        if listed.size:
            gaps, low_bits = np.diff(listed, prepend=-1) - 1, _rice_parameter(size, listed.size)
            ones = np.cumsum((gaps >> low_bits) + 1) - 1
            self._pieces.append(np.bincount(ones).astype(np.uint8))
            self._numbers(gaps, low_bits)

    def integers(self, values: Words) -> None:
        """Writes an array of signed integers. Its size is not written, so the reader must know it."""
        self.number(shift := common_shift(values), 5)
        self.subset(values.ravel() != 0)
        signed = values[values != 0].astype(np.int64) >> shift
        self._numbers(signed < 0, 1)
        magnitudes = np.abs(signed)
        bits_left = np.frexp(magnitudes)[1] - 1
        while magnitudes.size:
            self.subset(longer := bits_left > 0)
            magnitudes, bits_left = magnitudes[longer], bits_left[longer] - 1
            self._numbers(magnitudes >> bits_left, 1)

    def finish(self) -> bytes:
        """Returns everything written, padded with zeros to a whole byte."""
        return np.packbits(np.concatenate(self._pieces)).tobytes()

    def _numbers(self, values: NDArray[np.integer] | NDArray[np.bool_], width: int) -> None:
        self._pieces.append(((values[:, None] >> np.arange(width)[::-1]) & 1).astype(np.uint8).ravel())


class Reader:
    """Reads what a `Writer` wrote, or raises `ProtocolError`. The thread that creates it owns it."""

    def __init__(self, data: bytes) -> None:
        self._bytes = np.frombuffer(data, np.uint8)
        self._position = 0

    def number(self, width: int) -> int:
        return int(self._numbers(1, width)[0])

    def subset(self, size: int) -> NDArray[np.intp]:
        """Reads a subset of `size` positions, and returns the indices of its members in ascending order."""
        count = self.number(size.bit_length())
        if count > size:
            raise ProtocolError("a subset has more members than its set")
        listed = np.zeros(0, np.intp)
        if length := min(count, size - count):
            low_bits = _rice_parameter(size, length)
            ones = np.flatnonzero(self._peek(length + (size >> low_bits)))[:length]
            if len(ones) < length:
                raise ProtocolError("the gaps of a subset do not end")
            self._position += int(ones[-1]) + 1
            gaps = ((np.diff(ones, prepend=-1) - 1) << low_bits) + self._numbers(length, low_bits)
            listed = np.cumsum(gaps + 1) - 1
            if listed[-1] >= size:
                raise ProtocolError("a subset reaches past its set")
        return np.delete(np.arange(size), listed) if 2 * count > size else listed

    def integers(self, size: int) -> Words:
        """Reads an array [size] of signed integers."""
        shift, nonzero = self.number(5), self.subset(size)
        signs, magnitudes = 1 - 2 * self._numbers(len(nonzero), 1), np.ones(len(nonzero), np.int64)
        growing = np.arange(len(nonzero))
        for _ in range(32):
            if not (growing := growing[self.subset(growing.size)]).size:
                values = np.zeros(size, np.int32)
                values[nonzero] = ((signs * magnitudes) << shift).astype(np.int32)
                return values
            magnitudes[growing] = 2 * magnitudes[growing] + self._numbers(growing.size, 1)
        raise ProtocolError("an integer is longer than 32 bits")

    def rest(self) -> bytes:
        """Returns the unread data, starting at the next byte boundary."""
        return self._bytes[(self._position + 7) // 8 :].tobytes()

    def _peek(self, max_bits: int) -> _Bits:
        first, skip = divmod(self._position, 8)
        return np.unpackbits(self._bytes[first : (self._position + max_bits + 7) // 8])[
            skip : skip + max_bits
        ]

    def _numbers(self, count: int, width: int) -> NDArray[np.int64]:
        bits = self._peek(count * width)
        if len(bits) < count * width:
            raise ProtocolError("the data ends in the middle of a number")
        self._position += len(bits)
        return bits.reshape(count, width) @ (1 << np.arange(width, dtype=np.int64))[::-1]
