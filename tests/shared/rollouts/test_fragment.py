import contextlib
import dataclasses

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st

from rl_shared.errors import ProtocolError
from rl_shared.packing import compress, decompress
from rl_shared.rollouts.fragment import MAX_STEPS, decode, encode, invalid_reason
from rl_shared.spaces.layout import Spaces
from tests.support.games import CONTINUOUS, DISCRETE, fragment, records
from tests.support.spaces import any_space


@given(
    any_space,
    any_space,
    st.sampled_from([0, 3]),
    st.lists(st.tuples(st.integers(1, 9), st.booleans(), st.booleans()), max_size=5),
)
def test_fragments_survive_a_round_trip(observation, action, memory_size, plans):
    spaces = Spaces(observation, action)
    choices = spaces.actions.choices
    sent = [
        fragment(
            *(steps, spaces, seed, memory_size),
            start=7 * seed,
            version=seed + 1,
            terminated=terminated,
            masks=np.eye(steps, choices, dtype=bool) if masked and choices else None,
        )
        for seed, (steps, terminated, masked) in enumerate(plans)
    ]
    received = decode(encode(sent, spaces), spaces, memory_size)
    np.testing.assert_equal([dataclasses.asdict(f) for f in received], [dataclasses.asdict(f) for f in sent])
    assert all(f.observations.dtype == spaces.observations.dtype for f in received)


@given(st.integers(0, 200), st.binary(max_size=8), st.integers(0, 8))
def test_damaged_columns_are_read_or_refused(place, noise, removed):
    raw = decompress(encode([fragment(3), fragment(2)], DISCRETE), 1 << 20)
    with contextlib.suppress(ProtocolError):
        for piece in decode(compress(raw[:place] + noise + raw[place + removed :]), DISCRETE, 0):
            assert len(piece.observations) - 1 == len(piece.actions) == piece.steps > 0


def test_an_upload_past_the_limit_is_refused():
    with pytest.raises(ProtocolError, match=str(MAX_STEPS)):
        decode(encode([fragment(MAX_STEPS + 1)], DISCRETE), DISCRETE, 0)


@pytest.mark.parametrize(
    ("spaces", "fields", "reason"),
    [
        (DISCRETE, {"rewards": np.array([np.nan])}, "reward"),
        (DISCRETE, {"log_probs": np.array([-np.inf])}, "log-probability"),
        (DISCRETE, {"log_probs": np.array([0.1])}, "log-probability"),
        (DISCRETE, {"log_probs": np.array([-1e4])}, "log-probability"),
        (CONTINUOUS, {"log_probs": np.array([50.0])}, "log-probability"),
        (DISCRETE, {"observations": records(np.full((2, 4), np.inf))}, "observation is not finite"),
        (
            Spaces(Discrete(9), Discrete(2)),
            {"observations": np.array([([0],), ([9],)], [("f0", "u1", (1,))])},
            "observation is out of range",
        ),
        (DISCRETE, {"memory": np.array([np.nan])}, "memory"),
        (DISCRETE, {"actions": np.array([[3]])}, "out of range"),
        (DISCRETE, {"actions": np.array([[-1]])}, "out of range"),
        (DISCRETE, {"actions": np.array([[0]]), "masks": np.array([[False, True, True]])}, "mask"),
        (CONTINUOUS, {"actions": np.array([[0, np.nan]])}, "out of range"),
    ],
)
def test_a_fragment_with_invalid_values_is_refused_with_the_reason(spaces, fields, reason):
    assert invalid_reason(fragment(1, spaces), spaces) is None
    assert reason in invalid_reason(fragment(1, spaces, **fields), spaces)
