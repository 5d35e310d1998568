import numpy as np

from rl_shared.weights.edits import Dense, LowRank, Round


def random_edits(specs, seed, largest=3):
    """Edits of every kind, for a model whose matrices are each followed by their bias."""
    rng = np.random.default_rng(seed)

    def integers(*shape):
        return rng.integers(-largest, largest, shape, np.int32, endpoint=True)

    def side(size, rank):
        used = np.flatnonzero(rng.random(size) < 0.7)
        return used, integers(rank, len(used))

    edits = []
    for index, spec in enumerate(specs):
        if rng.random() < 0.1:
            edits.append(Round(index, int(rng.integers(largest.bit_length() + 1))))
        if rng.random() < 0.3:
            edits.append(Dense(index, integers(spec.size)))
        if len(spec.shape) > 1 and rng.random() < 0.8:
            rank, biased = rng.integers(1, 4), rng.random() < 0.5
            sides = *side(spec.rows, rank), *side(spec.size // spec.rows + biased, rank)
            edits.append(LowRank(index, index + 1 if biased else None, integers(rank), *sides))
    return edits
