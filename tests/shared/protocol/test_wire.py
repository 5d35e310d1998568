import contextlib
from typing import get_args

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rl_shared.errors import Error, ProtocolError, RefusedError
from rl_shared.protocol import messages as m
from rl_shared.protocol import wire
from rl_shared.weights.replica import TensorSpec

count = st.integers(0, 2**63)
number = st.floats(allow_nan=False)
blob = st.binary(max_size=600)
anything = st.recursive(
    st.none() | st.booleans() | count | number | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
description = st.dictionaries(st.text(), anything, max_size=3)


def tuples(item):
    return st.lists(item, max_size=4).map(tuple)


spec = st.builds(TensorSpec, st.text(), tuples(count), count, count, st.booleans())
model = st.builds(m.Model, description, description, blob, tuples(spec), blob, count)
outcome = st.builds(
    m.Outcome, number, count, st.text(), st.none() | count, st.dictionaries(st.text(), number)
)
begun = st.builds(m.Begun, count, count)
protocol = st.just(m.PROTOCOL)
MESSAGES = {
    m.Hello: st.builds(
        m.Hello,
        *(protocol, st.text(), blob, st.text(), st.text()),
        *(st.none() | description, st.none() | description, st.none() | count),
        st.none() | st.builds(m.Holding, blob, st.none() | count, blob, st.none() | begun),
        *(st.booleans(), st.booleans(), st.none() | st.builds(m.Acknowledged, blob, count, count)),
        *(st.booleans(), st.booleans(), st.booleans()),
    ),
    m.Welcome: st.builds(
        m.Welcome, protocol, blob, count, count, number, st.none() | model, number, number, st.booleans()
    ),
    m.Lesson: st.builds(m.Lesson, count, description, st.dictionaries(st.text(), tuples(number))),
    m.League: st.builds(m.League, tuples(count), blob, number),
    m.SelfPlay: st.builds(m.SelfPlay, st.none() | count, count),
    m.Opponent: st.builds(m.Opponent, count, blob, count, blob, count),
    m.Delta: st.builds(m.Delta, count, blob, blob),
    m.Keyframe: st.builds(m.Keyframe, count, blob, count, blob, count),
    m.Detour: st.builds(m.Detour, count, blob, blob, st.booleans()),
    m.Receipt: st.builds(m.Receipt, tuples(count)),
    m.Limit: st.builds(m.Limit, st.none() | count),
    m.Grant: st.builds(m.Grant, count, count, count, st.booleans()),
    m.Upload: st.builds(
        m.Upload, count, count, blob, blob, tuples(outcome), st.dictionaries(st.text(), count), st.booleans()
    ),
    m.Confirmation: st.builds(m.Confirmation, count, st.text(), st.booleans()),
    m.Pulse: st.just(m.Pulse()),
    m.Probe: st.builds(m.Probe, count, blob, st.none() | count),
    m.Refusal: st.builds(m.Refusal, st.text(), st.text()),
    m.Part: st.builds(m.Part, blob, st.booleans()),
}
whole_messages = st.one_of([strategy for kind, strategy in MESSAGES.items() if kind is not m.Part])


@pytest.mark.parametrize("kind", get_args(m.Message))
@given(data=st.data())
def test_every_message_survives_a_round_trip(kind, data):
    message = data.draw(MESSAGES[kind])
    assert wire.decode(wire.encode(message)) == message


@given(whole_messages, st.integers(64, 400))
def test_a_long_message_travels_in_parts_that_fit(message, limit):
    reader, frames = wire.Reader(1 << 20), list(wire.frames(wire.encode(message), lambda: limit))
    assert max(map(len, frames)) <= limit
    assert [reader.read(frame) for frame in frames] == [None] * (len(frames) - 1) + [message]


@given(whole_messages, anything)
def test_unknown_fields_are_ignored(message, extra):
    raw = msgpack.unpackb(wire.encode(message)) | {"from_the_future": extra}
    for nested in ("holding", "model"):
        raw.get(nested, {})["from_the_future"] = extra
    assert wire.decode(msgpack.packb(raw)) == message


@given(whole_messages, st.data(), anything, st.binary())
def test_damage_raises_only_our_own_errors(message, data, value, noise):
    raw = msgpack.unpackb(wire.encode(message))
    raw[data.draw(st.sampled_from(sorted(raw)))] = value
    for damaged in (msgpack.packb(raw), noise):
        with contextlib.suppress(Error):
            assert isinstance(wire.decode(damaged), m.Message)


@pytest.mark.parametrize(
    ("raw", "expected_error"),
    [
        ([1, 2], "must be a map"),
        ({"type": "gossip"}, "unknown message type 'gossip'"),
        ({"type": "grant", "ack": 1, "steps": 1}, "grant.min_version must be an integer"),
        ({"type": "grant", "ack": True, "steps": 1, "min_version": 0}, "grant.ack must be an integer"),
        ({"type": "grant", "ack": -1, "steps": 1, "min_version": 0}, "grant.ack must be zero or more"),
        (
            {"type": "upload", "sequence": 1, "version": 0, "outcomes": [{"total": "1"}]},
            r"outcomes\[\]\.total must be a number",
        ),
    ],
)
def test_an_error_names_the_field(raw, expected_error):
    with pytest.raises(ProtocolError, match=expected_error):
        wire.decode(msgpack.packb(raw))


@pytest.mark.parametrize(
    ("kind", "offset", "side"),
    [("hello", 1, "server"), ("hello", -1, "client"), ("welcome", 1, "client"), ("welcome", -1, "server")],
)
def test_a_version_mismatch_says_which_side_to_upgrade(kind, offset, side):
    with pytest.raises(RefusedError, match=f"upgrade the {side}$"):
        wire.decode(msgpack.packb({"type": kind, "protocol": m.PROTOCOL + offset}))


def test_parts_cannot_pile_up_without_bound():
    reader, part = wire.Reader(100), wire.encode(m.Part(bytes(60), last=False))
    assert reader.read(part) is None
    with pytest.raises(ProtocolError, match="at most 100 bytes"):
        reader.read(part)
