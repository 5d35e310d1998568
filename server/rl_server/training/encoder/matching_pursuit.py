"""Quantises a vector to sparse integers by matching pursuit, with a rate-distortion cost.

Rounding each element by itself wastes bits where inputs are correlated, as a network's always are: a few
well-chosen elements can stand in for all of them. So the vector is grown greedily from zero. Each move
changes the element at which one unit lowers the cost most.
"""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_NONZERO_BITS = 7.0
"""About what the entropy code takes for the position and sign of an element that is not zero."""
_MAX_MOVES_PER_ELEMENT = 8
_MAX_INTEGER = 2**14


def estimated_bits(value: int) -> float:
    """Returns about how many bits one element of a sparse vector adds to a delta."""
    return _NONZERO_BITS + 2 * math.log2(abs(value)) if value else 0.0


def matching_pursuit(gram: Floats, correlation: Floats, lagrange_multiplier: float) -> Floats:
    """Greedily minimises `v' gram v - 2 correlation' v + lagrange_multiplier * bits(v)` over integer vectors.

    `gram` is [n, n] and `correlation` is [n]. The result v is [n], and holds its integers as floats.
    """
    size, diagonal = len(correlation), gram.diagonal()
    # `gains` [2, n] is how much the cost would fall if 1 were added to, or subtracted from, each element.
    nonzero_cost = np.float32(lagrange_multiplier * _NONZERO_BITS)
    gains = np.stack([2 * correlation, -2 * correlation]) - diagonal - nonzero_cost
    up, down, vector = gains[0], gains[1], [0] * size
    for _ in range(_MAX_MOVES_PER_ELEMENT * size):
        downwards, index = divmod(int(gains.argmax()), size)
        if (gain := gains.item(downwards, index)) <= 0:
            break
        # An element that is far from its best value moves a quarter of the way there at once.
        stride = max(1, int(gain / (8 * diagonal.item(index))))
        old = vector[index]
        new = vector[index] = min(
            max(old - stride if downwards else old + stride, -_MAX_INTEGER), _MAX_INTEGER
        )
        # The move changes the distortion part of every gain, and the rate part of this element's gains.
        change = gram[index] * (2 * (new - old))
        up -= change
        down += change
        added_bits = estimated_bits(new) - estimated_bits(old)
        up[index] += lagrange_multiplier * (added_bits + estimated_bits(old + 1) - estimated_bits(new + 1))
        down[index] += lagrange_multiplier * (added_bits + estimated_bits(old - 1) - estimated_bits(new - 1))
    return np.array(vector, np.float32)
