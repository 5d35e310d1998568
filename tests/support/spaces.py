"""A Hypothesis strategy for every space that is supported."""

import inspect

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import strategies as st

_shapes = st.sampled_from([(), (1,), (3,), (2, 3, 2)])
_dtypes = st.sampled_from(["float16", "float32", "float64", "uint8", "int16", "int64", "uint64", "bool"])
_counts = st.sampled_from([1, 2, 5, 300])


def discrete(n, start=0, dtype=np.int64):
    """Older releases of Gymnasium take no dtype."""
    takes_dtype = "dtype" in inspect.signature(Discrete.__init__).parameters
    return Discrete(n, start=start, **({"dtype": dtype} if takes_dtype else {}))


def _multi_discrete(shape, count, start, dtype):
    return MultiDiscrete(np.resize([count, 3], shape), dtype, start=np.resize([start, 0], shape))


_leaves = st.one_of(
    st.builds(lambda shape, dtype: Box(0, 1, shape, dtype), _shapes, _dtypes),
    st.builds(lambda shape: Box(-np.inf, np.inf, shape), _shapes),
    st.builds(discrete, _counts, start=st.integers(-9, 9), dtype=st.sampled_from([np.int64, np.int16])),
    st.builds(
        _multi_discrete,
        _shapes.filter(len),
        _counts,
        st.integers(-9, 9),
        st.sampled_from([np.int64, np.int16]),
    ),
    st.builds(MultiBinary, _shapes.filter(len)),
)
_keys = st.sampled_from(["b", "a", "é", "", 0, 10, 9])
any_space = st.recursive(
    _leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(Tuple)
        | st.dictionaries(_keys, inner, min_size=1, max_size=3).map(lambda parts: Dict(list(parts.items())))
    ),
    max_leaves=6,
)
