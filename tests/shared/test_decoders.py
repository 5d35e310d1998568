import tracemalloc

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_shared.errors import ProtocolError
from rl_shared.protocol import wire
from tests.support.decoders import DECODERS, feed


@pytest.mark.parametrize("name", DECODERS)
@given(
    st.binary(), st.lists(st.tuples(st.floats(0, 1), st.binary(max_size=4), st.integers(0, 4)), max_size=3)
)
def test_any_bytes_are_read_or_refused(name, noise, changes):
    decode, data = DECODERS[name]
    decode(data)
    for place, added, removed in changes:
        at = int(place**2 * len(data))
        data = data[:at] + added + data[at + removed :]
    feed(name, noise)
    feed(name, data)


@pytest.mark.parametrize(
    "bomb",
    [
        b"\xdd\x00\x0f\x00\x00" * 500 + bytes(1 << 20),
        b"\x91" * 100_000,
        b"\xdd\x00\x1f\x00\x00" + b"\x80" * 0x1F0000,
        msgpack.packb({"type": "receipt", "arrivals_ms": [0] * 70_000}),
    ],
    ids=["false lengths", "nesting", "empty maps", "a long list"],
)
def test_a_short_message_cannot_take_much_memory(bomb):
    tracemalloc.start()
    try:
        with pytest.raises(ProtocolError):
            wire.decode(bomb)
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()
