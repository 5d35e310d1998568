"""The replica: the actor's weights as a client holds them.

A replica has one 32-bit integer (a word) for each weight, and changes only by integer arithmetic. So the
server and every client hold the same bits, on any platform. Everything here is immutable, and any thread may
read it: an edit makes a new replica, which is published by swapping a reference.
"""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rl_shared.errors import ProtocolError

MAX_WEIGHTS = 1 << 25

Words = NDArray[np.int32]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class TensorSpec:
    """The name, shape, fixed-point scale and initial values of one tensor of a replica."""

    name: str
    shape: tuple[int, ...]
    exponent: int
    """The fixed-point scale: one unit of a word is worth 2 ** -exponent."""
    spread: int
    """Each weight of version 0 is this many units times a seeded odd number in [-255, 255]."""
    exact: bool
    """Whether each word holds the bits of a float32 instead of a fixed-point number."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        """The number of rows when a low-rank edit treats this tensor as a matrix."""
        return self.shape[0] if len(self.shape) > 1 else 1

    @property
    def unit(self) -> float:
        return 2.0**-self.exponent

    def floats(self, words: Words) -> Floats:
        """Converts this tensor's words [size] to float32 weights in its own shape."""
        return (words.view(np.float32) if self.exact else _scaled(words, self)).reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Replica:
    """One version of the actor's weights, as words."""

    specs: tuple[TensorSpec, ...]
    words: tuple[Words, ...]
    """One flat array [spec.size] for each spec."""

    @classmethod
    def seeded(cls, specs: tuple[TensorSpec, ...], seed: bytes) -> "Replica":
        """Generates the initial replica from a seed, so that a client does not have to download it."""
        if not 0 < sum(spec.size for spec in specs) <= MAX_WEIGHTS:
            raise ProtocolError(f"a model must have 1 to {MAX_WEIGHTS:,} weights")
        return cls(specs, tuple(_seeded_words(spec, seed) for spec in specs))

    @property
    def size(self) -> int:
        return sum(spec.size for spec in self.specs)

    @cached_property
    def checksum(self) -> bytes:
        """The first 8 bytes of the SHA-256 of all words."""
        digest = hashlib.sha256()
        for words in self.words:
            digest.update(words.astype("<i4", copy=False).data)
        return digest.digest()[:8]

    def floats(self) -> dict[str, Floats]:
        """Returns the float32 weights by name, each in its own shape."""
        return {spec.name: spec.floats(words) for spec, words in zip(self.specs, self.words, strict=True)}


def _scaled(units: Words, spec: TensorSpec) -> Floats:
    scaled: Floats = np.multiply(units, np.float32(spec.unit), dtype=np.float32)
    return scaled


def _seeded_words(spec: TensorSpec, seed: bytes) -> Words:
    if spec.exponent > 64 or spec.spread >= 1 << 23:
        raise ProtocolError(f"tensor {spec.name!r:.80} has its exponent or spread out of range")
    noise = np.frombuffer(hashlib.shake_128(seed + spec.name.encode()).digest(spec.size), np.uint8)
    units = (2 * noise.astype(np.int32) - 255) * np.int32(spec.spread)
    return _scaled(units, spec).view(np.int32) if spec.exact else units
