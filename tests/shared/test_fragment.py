import contextlib
import dataclasses

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given
from hypothesis import strategies as st

from rl_shared.errors import ProtocolError
from rl_shared.fragment import MAX_STEPS, decode, encode, flaw
from rl_shared.packing import compress, decompress
from rl_shared.spaces import Spaces
from tests.support.games import CONTINUOUS, DISCRETE, fragment


@given(
    st.sampled_from(["float16", "float32", "float64", "uint8", "int16", "int64", "bool"]),
    st.sampled_from([(), (1,), (3,), (2, 3, 2)]),
    st.sampled_from([Discrete(3), CONTINUOUS.action]),
    st.lists(st.tuples(st.integers(1, 9), st.booleans(), st.booleans()), max_size=5),
)
def test_fragments_survive_a_round_trip(dtype, shape, action, plans):
    spaces = Spaces(Box(0, 1, shape, dtype), action)
    sent = [
        fragment(
            *(steps, spaces, seed),
            start=7 * seed,
            version=seed + 1,
            terminated=terminated,
            masks=np.eye(steps, 3, dtype=bool) if masked and isinstance(action, Discrete) else None,
        )
        for seed, (steps, terminated, masked) in enumerate(plans)
    ]
    received = decode(encode(sent), spaces)
    np.testing.assert_equal([dataclasses.asdict(f) for f in received], [dataclasses.asdict(f) for f in sent])
    assert all(f.observations.dtype == dtype for f in received)


@given(st.integers(0, 200), st.binary(max_size=8), st.integers(0, 8))
def test_damaged_columns_are_read_or_refused(place, noise, removed):
    raw = decompress(encode([fragment(3), fragment(2)]), 1 << 20)
    with contextlib.suppress(ProtocolError):
        for piece in decode(compress(raw[:place] + noise + raw[place + removed :]), DISCRETE):
            assert len(piece.observations) - 1 == len(piece.actions) == piece.steps > 0


def test_an_upload_past_the_limit_is_refused():
    with pytest.raises(ProtocolError, match=str(MAX_STEPS)):
        decode(encode([fragment(MAX_STEPS + 1)]), DISCRETE)


@pytest.mark.parametrize(
    ("spaces", "fields", "complaint"),
    [
        (DISCRETE, {"rewards": np.array([np.nan])}, "reward"),
        (DISCRETE, {"log_probs": np.array([-np.inf])}, "log-probability"),
        (DISCRETE, {"observations": np.full((2, 4), 1e300)}, "observation"),
        (DISCRETE, {"actions": np.array([3])}, "out of range"),
        (DISCRETE, {"actions": np.array([-1])}, "out of range"),
        (DISCRETE, {"actions": np.array([0]), "masks": np.array([[False, True, True]])}, "mask"),
        (CONTINUOUS, {"actions": np.array([[0, np.nan]])}, "out of range"),
    ],
)
def test_values_that_would_poison_the_learner_are_named(spaces, fields, complaint):
    assert flaw(fragment(1, spaces), spaces) is None
    assert complaint in flaw(fragment(1, spaces, **fields), spaces)
