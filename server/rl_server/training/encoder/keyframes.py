"""Makes keyframes, which keep the download of a joining client under a byte for each weight.

A keyframe must reproduce the replica exactly, and each of a replica's words has some 20 bits that differ from
the seed's. So when a keyframe is due, the delta begins by rounding the words. Clients that follow the stream
round their own copy, which costs no bytes for the weights, and the rest of the delta corrects the effect on
the policy. A client that joins gets the rounded words, and then the rest of that same delta.
"""

import math
from collections.abc import Sequence

import numpy as np

from rl_server.stream.history import History
from rl_shared.weights import delta, edits
from rl_shared.weights.edits import Edit, Round
from rl_shared.weights.replica import Replica

_STEPS_PER_RMS = 20
"""A tensor is rounded to a power of two between 1/40 and 1/20 of its root mean square. A weight then takes
about 7 bits, and fewer if it is near its seeded value."""
_UNROUNDED_WEIGHTS, _UNROUNDED_SHARE = 2048, 0.02
"""The smallest tensors are not rounded, up to this many weights or this share of all, whichever is more."""
_JOIN_BYTES_PER_WEIGHT = 0.93
_MIN_CHAIN_BYTES, _MAX_CHAIN_DELTAS = 8192, 1024
_DELTA_OVERHEAD_BYTES = 56


def rounding_edits(replica: Replica) -> list[Round]:
    """Returns edits that round all fixed-point tensors but the smallest, which are cheap and matter most."""
    unrounded_left, roundings = max(_UNROUNDED_WEIGHTS, _UNROUNDED_SHARE * replica.size), []
    for tensor, spec in sorted(enumerate(replica.specs), key=lambda pair: pair[1].size):
        if not spec.exact and (unrounded_left := unrounded_left - spec.size) < 0:
            rms = math.sqrt(np.square(replica.words[tensor], dtype=np.float32).mean())
            roundings.append(Round(tensor, max(0, math.frexp(rms / _STEPS_PER_RMS)[1] - 1)))
    return roundings


class Keyframer:
    """Decides when a keyframe is due, and encodes it. The training thread owns it.

    A joining client downloads the newest keyframe and the chain of deltas after it. So each keyframe starts
    an allowance of bytes and of deltas for that chain.
    """

    def __init__(self, seed: bytes) -> None:
        self.due = False
        """Whether the allowance has no deltas left, or too few bytes for two more deltas like the last."""
        self._seed = seed
        self._bytes_left = self._deltas_left = 0.0

    def count_delta(self, delta_bytes: int) -> None:
        """Subtracts one delta from the allowance, and updates `due`."""
        cost = delta_bytes + _DELTA_OVERHEAD_BYTES
        self._bytes_left, self._deltas_left = self._bytes_left - cost, self._deltas_left - 1
        self.due = self._bytes_left < 2 * cost or self._deltas_left <= 0

    def make(self, rounded: Replica, roundings: Sequence[Round], rest: Sequence[Edit]) -> bytes:
        """Returns a keyframe's data, and starts a new allowance.

        `rounded` is the replica after `roundings`, and the edits in `rest` lead from it to the new version.
        """
        seeded = edits.apply(Replica.seeded(rounded.specs, self._seed), roundings)
        data = delta.encode([*roundings, *edits.between(seeded, rounded), *rest], rounded.specs)
        self._reset_allowance(len(data), rounded.size)
        return data

    def resume(self, history: History) -> None:
        """Recomputes the allowance from a stored stream's newest keyframe and deltas."""
        keyframe, deltas = history.tail()
        self._reset_allowance(keyframe.size, history.replica.size)
        for each in deltas:
            self.count_delta(len(each.data))

    def _reset_allowance(self, keyframe_bytes: int, weights: int) -> None:
        # Exact tensors cannot be rounded. Where they alone exceed the byte goal, fewer keyframes are better.
        spare = _JOIN_BYTES_PER_WEIGHT * weights - keyframe_bytes
        allowance = 4 * keyframe_bytes if keyframe_bytes > 2 * weights else max(spare, keyframe_bytes / 16)
        self._bytes_left, self._deltas_left = max(allowance, _MIN_CHAIN_BYTES), _MAX_CHAIN_DELTAS
