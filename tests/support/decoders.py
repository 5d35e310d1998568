"""Every decoder of bytes from the wire, for the property tests and the fuzzer. None may raise but `Error`."""

import contextlib

import msgpack
import numpy as np
from gymnasium.spaces import Box, Discrete

from rl_shared.errors import Error
from rl_shared.packing import compress, decompress
from rl_shared.protocol import wire
from rl_shared.protocol.link import Link
from rl_shared.protocol.messages import PROTOCOL, Hello, Outcome, Part, Upload
from rl_shared.rollouts import fragment
from rl_shared.rollouts.observation_codec import EXACT
from rl_shared.spaces.images import shrink
from rl_shared.spaces.layout import Spaces
from rl_shared.weights import chain, delta, edits
from rl_shared.weights.replica import Replica, TensorSpec
from tests.support import games
from tests.support.edits import random_edits

_SPECS = (
    TensorSpec("kernel", (3, 2, 2), 22, 1000, exact=False),
    TensorSpec("bias", (3,), 22, 0, exact=False),
    TensorSpec("empty", (0,), 22, 7, exact=True),
    TensorSpec("bulky", (8192,), 22, 7, exact=False),
)
_ORIGIN = Replica.seeded(_SPECS, b"seed")
_FRAMES = Spaces(Box(0, 1, (4, 8, 8), np.float32), Discrete(2))
_PICTURES = Spaces(Box(0, 1, (24, 32, 4), np.float32), Discrete(2))


def _message(data):
    reader = wire.Reader(1 << 16)
    for frame in data.split(b"|"):
        reader.read(frame)


def _spaces(data):
    hello = wire.decode(data)
    if isinstance(hello, Hello) and hello.observation_space and hello.action_space:
        Spaces.described(hello.observation_space, hello.action_space, hello.real_time)


def _fragments(spaces, memory_size, quality=EXACT):
    """The columns are given plain, or nearly every change would end at zstd's own checks."""

    def decode(data):
        fragment.summaries(compress(data), spaces, memory_size)
        for piece in fragment.decode(compress(data), spaces, memory_size):
            assert len(piece.observations) - 1 == len(piece.actions) == piece.steps > 0
            fragment.invalid_reason(piece, spaces)

    pieces = [games.fragment(steps, spaces, steps, memory_size) for steps in (2, 1)]
    return decode, decompress(fragment.encode(pieces, spaces, quality), fragment.MAX_BYTES)


def _edits(data):
    replica = edits.apply(_ORIGIN, delta.decode(data, _SPECS))
    assert [words.size for words in replica.words] == [spec.size for spec in _SPECS]


_UPLOAD = wire.encode(Upload(1, 2, b"data", outcomes=(Outcome(1.5, metrics={"a": 1}),), skipped={"b": 2}))
_HELLO = Hello(PROTOCOL, "", b"", "", "", *games.NESTED.descriptions)

DECODERS = {
    "message": (
        _message,
        b"|".join(wire.encode(Part(d, last)) for d, last in ((_UPLOAD[:9], False), (_UPLOAD[9:], True))),
    ),
    "spaces": (_spaces, wire.encode(_HELLO)),
    "nested fragments": _fragments(games.NESTED, 2),
    "image fragments": _fragments(_FRAMES, 0),
    "shrunk fragments": _fragments(shrink(_PICTURES, 16), 0),
    "lossy fragments": _fragments(shrink(_PICTURES, 16), 0, quality=30),
    "zstd": (lambda data: decompress(data, 1 << 16), compress(msgpack.packb([*range(99)] * 3))),
    "edits": (_edits, delta.encode(random_edits(_SPECS[:2], seed=3), _SPECS)),
    "chain": (
        lambda data: chain.apply(_ORIGIN, data),
        chain.pack(delta.encode(random_edits(_SPECS[:2], seed), _SPECS) for seed in (3, 4)),
    ),
    "link": (
        lambda data: Link.parse(data.decode(errors="replace")),
        b"wss://t%40:" + b"a" * 32 + b"@[::1]:9/x",
    ),
}
"""Each with a valid input."""


def feed(name, data):
    with contextlib.suppress(Error):
        DECODERS[name][0](data)
