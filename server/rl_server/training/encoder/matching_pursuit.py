"""The sparse integer vector that is most worth its bits.

Rounding each element by itself wastes bits where inputs are correlated, as a network's always are: a few of
them, well chosen, can stand in for all. So the vector is grown greedily, a unit at a time.
"""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_FIRST_UNIT_BITS = 7.0
"""About what the bit code takes for an element's place and sign."""
_MAX_MOVES_PER_ELEMENT = 8
_MAX_INTEGER = 2**14


def bits_of(size: int) -> float:
    return _FIRST_UNIT_BITS + 2 * math.log2(abs(size)) if size else 0.0


def pursue(gram: Floats, pull: Floats, price: float) -> Floats:
    """Integers v [n] that make `v' gram v - 2 pull' v + price * bits` small."""
    size, diagonal = len(pull), gram.diagonal()
    # What a unit up, and a unit down, would gain at each element.
    gains = np.stack([2 * pull, -2 * pull]) - diagonal - np.float32(price * _FIRST_UNIT_BITS)
    up, down, vector = gains[0], gains[1], [0] * size
    for _ in range(_MAX_MOVES_PER_ELEMENT * size):
        downwards, place = divmod(int(gains.argmax()), size)
        if (gain := gains.item(downwards, place)) <= 0:
            break
        # Far from the goal, a quarter of the way at once.
        stride = max(1, int(gain / (8 * diagonal.item(place))))
        old = vector[place]
        new = vector[place] = min(
            max(old - stride if downwards else old + stride, -_MAX_INTEGER), _MAX_INTEGER
        )
        change = gram[place] * (2 * (new - old))
        up -= change
        down += change
        base = bits_of(new) - bits_of(old)
        up[place] += price * (base + bits_of(old + 1) - bits_of(new + 1))
        down[place] += price * (base + bits_of(old - 1) - bits_of(new - 1))
    return np.array(vector, np.float32)
