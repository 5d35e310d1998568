import numpy as np

from rl_shared.delta import Dense, LowRank


def random_edits(specs, seed, largest=3):
    """Edits of both kinds, for a model whose matrices are each followed by their bias."""
    rng = np.random.default_rng(seed)

    def integers(*shape):
        return rng.integers(-largest, largest, shape, np.int32, endpoint=True)

    edits = []
    for index, spec in enumerate(specs):
        if rng.random() < 0.3:
            edits.append(Dense(index, integers(spec.size)))
        if len(spec.shape) > 1 and rng.random() < 0.8:
            rank, rows, biased = rng.integers(1, 4), spec.shape[0], rng.random() < 0.5
            factors = integers(rank), integers(rank, rows), integers(rank, spec.size // rows + biased)
            edits.append(LowRank(index, index + 1 if biased else None, *factors))
    return edits
