import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_shared.errors import ProtocolError
from rl_shared.packing import compress
from rl_shared.weights import delta, entropy_code
from rl_shared.weights.edits import Dense, Round, apply, between
from rl_shared.weights.replica import MAX_WEIGHTS, Replica, TensorSpec
from tests.support.edits import random_edits

SPECS = (
    TensorSpec("kernel", (3, 2, 2), 22, 1000, exact=False),
    TensorSpec("bias", (3,), 22, 0, exact=False),
    TensorSpec("scale", (2,), 22, 7, exact=True),
    TensorSpec("bulky", (8192,), 22, 7, exact=False),
)
ORIGIN = Replica.seeded(SPECS, b"seed")
seeds = st.integers(0, 2**32)
sizes = st.sampled_from([1, 300, 2**31 - 1])


def reference_apply(replica, edits):
    """Applies edits element by element in Python's unbounded integers, and wraps to 32 bits at the end."""
    words = [tensor.tolist() for tensor in replica.words]
    for edit in edits:
        edited = words[edit.tensor]
        if isinstance(edit, Dense):
            edited[:] = [a + b for a, b in zip(edited, edit.values.tolist(), strict=True)]
        elif isinstance(edit, Round):
            edited[:] = [(word + 2**edit.shift // 2) // 2**edit.shift * 2**edit.shift for word in edited]
        else:
            columns = len(edited) // SPECS[edit.tensor].rows
            for k, i, j in np.ndindex(*edit.left.shape, len(edit.columns)):
                term = int(edit.multipliers[k]) * int(edit.left[k, i]) * int(edit.right[k, j])
                row, column = edit.rows[i], edit.columns[j]
                tensor, place = (
                    (words[edit.bias], row) if column == columns else (edited, row * columns + column)
                )
                tensor[place] += term
    return [[(word + 2**31) % 2**32 - 2**31 for word in tensor] for tensor in words]


def round_trip(edits):
    return delta.decode(delta.encode(edits, SPECS), SPECS)


@given(seeds, sizes)
def test_decoded_edits_give_exactly_the_formula_even_past_overflow(seed, largest):
    edits = random_edits(SPECS, seed, largest)
    assert [tensor.tolist() for tensor in apply(ORIGIN, round_trip(edits)).words] == reference_apply(
        ORIGIN, edits
    )
    assert ORIGIN.checksum == Replica(SPECS, ORIGIN.words).checksum


@given(seeds, sizes)
def test_dense_edits_reach_any_replica(seed, largest):
    target = apply(ORIGIN, random_edits(SPECS, seed, largest))
    assert apply(ORIGIN, round_trip(between(ORIGIN, target))).checksum == target.checksum


@pytest.mark.parametrize("tensor", [2, 3])
@pytest.mark.parametrize("pair", [(-(2**31), 0), (-(2**31), 2**31 - 1), (-4, 8), (0, 0)])
def test_the_extremes_of_a_word_survive(tensor, pair):
    values = np.resize(np.array(pair, np.int32), SPECS[tensor].size)
    assert round_trip([Dense(tensor, values)])[0].values.tolist() == values.tolist()


@pytest.mark.parametrize("share", [0.002, 0.05, 0.3, 0.98])
def test_the_bit_code_is_within_a_tenth_of_the_entropy(share):
    writer = entropy_code.Writer()
    writer.subset(members := np.random.default_rng(0).random(100_000) < share)
    assert (
        entropy_code.Reader(data := writer.finish()).subset(100_000).tolist()
        == np.flatnonzero(members).tolist()
    )
    assert 8 * len(data) < 1.1 * 100_000 * -(share * np.log2(share) + (1 - share) * np.log2(1 - share))


def test_one_flipped_bit_changes_the_checksum():
    assert apply(ORIGIN, [Dense(2, np.array([0, 1], np.int32))]).checksum != ORIGIN.checksum


def test_exact_and_fixed_point_tensors_start_from_the_same_values():
    exact, fixed = (Replica.seeded((TensorSpec("w", (50,), 22, 999, e),), b"s") for e in (True, False))
    assert np.array_equal(exact.floats()["w"], fixed.floats()["w"])
    assert 0.9 < np.abs(fixed.floats()["w"]).max() / (255 * 999 * 2**-22) <= 1


@given(seeds, st.integers(0, 40), st.binary(max_size=4), st.binary())
def test_any_bytes_are_applied_or_refused(seed, place, damage, noise):
    good = delta.encode(random_edits(SPECS, seed), SPECS)
    for data in (good[:place] + damage + good[place + len(damage) :], good[:place], compress(noise), noise):
        with contextlib.suppress(ProtocolError):
            assert [len(words) for words in apply(ORIGIN, delta.decode(data, SPECS)).words] == [
                12,
                3,
                2,
                8192,
            ]


def test_a_delta_that_would_unpack_far_beyond_the_model_is_refused():
    with pytest.raises(ProtocolError, match="at most"):
        delta.decode(delta.encode([], SPECS) + compress(bytes(1 << 20)), SPECS)
    with pytest.raises(ProtocolError, match="at most"):
        round_trip([Dense(3, np.zeros(8192, np.int32))] * 5)


def test_a_model_past_the_limit_is_refused_before_it_is_expanded():
    with pytest.raises(ProtocolError, match="weights"):
        Replica.seeded((TensorSpec("w", (MAX_WEIGHTS, 1 << 20), 22, 1, exact=False),), b"")
