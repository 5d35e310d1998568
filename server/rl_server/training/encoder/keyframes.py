"""Keeps the cost of joining under a byte for each weight.

A keyframe must be exact, and a replica's words have some 20 bits that differ from the seed's. So now and then
a delta begins by rounding them. Clients that follow the stream do that for no bytes, and the rest of the
delta mends what it does to the policy. A joiner gets the rounded words, and then the rest of that same delta.
"""

import math
from collections.abc import Sequence

import numpy as np

from rl_server.stream.history import History
from rl_shared.weights import delta, edits
from rl_shared.weights.edits import Edit, Round
from rl_shared.weights.replica import Replica

_STEPS_PER_DEVIATION = 20
"""Up to twice that. A weight then takes about 7 bits, and fewer if it is near its seeded value."""
_SPARED_WEIGHTS, _SPARED_SHARE = 2048, 0.02
_JOIN_BYTES_PER_WEIGHT = 0.93
_MIN_CHAIN_BYTES, _MAX_CHAIN_DELTAS = 8192, 1024
_DELTA_OVERHEAD_BYTES = 56


def roundings(replica: Replica) -> list[Round]:
    """For all but the smallest tensors, which cost little to send whole and matter most."""
    spare, rounds = max(_SPARED_WEIGHTS, _SPARED_SHARE * replica.size), []
    for tensor, spec in sorted(enumerate(replica.specs), key=lambda pair: pair[1].size):
        if not spec.exact and (spare := spare - spec.size) < 0:
            deviation = math.sqrt(np.square(replica.words[tensor], dtype=np.float32).mean())
            rounds.append(Round(tensor, max(0, math.frexp(deviation / _STEPS_PER_DEVIATION)[1] - 1)))
    return rounds


class Keyframer:
    def __init__(self, seed: bytes) -> None:
        self.due = False
        """Whether the keyframe and the deltas since have no room for two more like the last."""
        self._seed = seed
        self._room_bytes = self._room_deltas = 0.0

    def count(self, delta_bytes: int) -> None:
        cost = delta_bytes + _DELTA_OVERHEAD_BYTES
        self._room_bytes, self._room_deltas = self._room_bytes - cost, self._room_deltas - 1
        self.due = self._room_bytes < 2 * cost or self._room_deltas <= 0

    def make(self, base: Replica, rounds: Sequence[Round], rest: Sequence[Edit]) -> bytes:
        """Returns a keyframe's data. `base` has had `rounds`, and `rest` leads from it to the new version."""
        seeded = edits.apply(Replica.seeded(base.specs, self._seed), rounds)
        data = delta.encode([*rounds, *edits.between(seeded, base), *rest], base.specs)
        self._count_afresh(len(data), base.size)
        return data

    def resume(self, history: History) -> None:
        keyframe, deltas = history.tail()
        self._count_afresh(keyframe.size, history.replica.size)
        for each in deltas:
            self.count(len(each.data))

    def _count_afresh(self, keyframe_bytes: int, weights: int) -> None:
        # Exact tensors cannot be rounded. Where they alone pass the aim, fewer keyframes are better.
        room = _JOIN_BYTES_PER_WEIGHT * weights - keyframe_bytes
        room = 4 * keyframe_bytes if keyframe_bytes > 2 * weights else max(room, keyframe_bytes / 16)
        self._room_bytes, self._room_deltas = max(room, _MIN_CHAIN_BYTES), _MAX_CHAIN_DELTAS
