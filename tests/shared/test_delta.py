import contextlib

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from rl_shared import delta
from rl_shared.errors import ProtocolError
from rl_shared.packing import compress, to_planes
from rl_shared.replica import MAX_WEIGHTS, Replica, TensorSpec
from tests.support.edits import random_edits

SPECS = (
    TensorSpec("kernel", (3, 2, 2), 22, 1000, exact=False),
    TensorSpec("bias", (3,), 22, 0, exact=False),
    TensorSpec("scale", (2,), 22, 7, exact=True),
)
ORIGIN = Replica.seeded(SPECS, b"seed")
seeds = st.integers(0, 2**32)
sizes = st.sampled_from([1, 300, 2**31 - 1])


def slowly(replica, edits):
    """The formula, in Python's unbounded integers."""
    words = [tensor.tolist() for tensor in replica.words]
    for edit in edits:
        if isinstance(edit, delta.Dense):
            words[edit.tensor] = [
                a + b for a, b in zip(words[edit.tensor], edit.values.tolist(), strict=True)
            ]
            continue
        columns = len(words[edit.tensor]) // edit.left.shape[1]
        for k, row, column in np.ndindex(*edit.left.shape, edit.right.shape[1]):
            term = int(edit.multipliers[k]) * int(edit.left[k, row]) * int(edit.right[k, column])
            tensor, place = (edit.bias, row) if column == columns else (edit.tensor, row * columns + column)
            words[tensor][place] += term
    return [[(word + 2**31) % 2**32 - 2**31 for word in tensor] for tensor in words]


@given(seeds, sizes)
def test_decoded_edits_give_exactly_the_formula_even_past_overflow(seed, largest):
    edits = random_edits(SPECS, seed, largest)
    changed = delta.apply(ORIGIN, delta.decode(delta.encode(edits), SPECS))
    assert [tensor.tolist() for tensor in changed.words] == slowly(ORIGIN, edits)
    assert ORIGIN.checksum == Replica(SPECS, ORIGIN.words).checksum


@given(seeds, sizes)
def test_dense_edits_reach_any_replica(seed, largest):
    target = delta.apply(ORIGIN, random_edits(SPECS, seed, largest))
    data = delta.encode(delta.between(ORIGIN, target))
    assert delta.apply(ORIGIN, delta.decode(data, SPECS)).checksum == target.checksum


def test_one_flipped_bit_changes_the_checksum():
    assert delta.apply(ORIGIN, [delta.Dense(2, np.array([0, 1], np.int32))]).checksum != ORIGIN.checksum


def test_exact_and_fixed_point_tensors_start_from_the_same_values():
    exact, fixed = (Replica.seeded((TensorSpec("w", (50,), 22, 999, e),), b"s") for e in (True, False))
    assert np.array_equal(exact.floats()["w"], fixed.floats()["w"])
    assert 0.9 < np.abs(fixed.floats()["w"]).max() / (255 * 999 * 2**-22) <= 1


@given(st.lists(st.integers(0, 8), max_size=30), st.binary())
def test_any_bytes_are_applied_or_refused(numbers, noise):
    for data in (compress(to_planes([np.array(numbers, np.uint32)])), compress(noise), noise):
        with contextlib.suppress(ProtocolError):
            changed = delta.apply(ORIGIN, delta.decode(data, SPECS))
            assert [len(words) for words in changed.words] == [12, 3, 2]


def test_a_delta_that_would_unpack_far_beyond_the_model_is_refused():
    with pytest.raises(ProtocolError, match="at most"):
        delta.decode(zstandard.compress(bytes(1 << 20)), SPECS)


def test_a_model_past_the_limit_is_refused_before_it_is_expanded():
    with pytest.raises(ProtocolError, match="weights"):
        Replica.seeded((TensorSpec("w", (MAX_WEIGHTS, 1 << 20), 22, 1, exact=False),), b"")
