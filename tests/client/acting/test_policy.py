"""Tests that a model cannot read files. Every platform runs them, as onnxruntime's releases differ."""

import numpy as np
import pytest

from rl_client.acting.policy import load_runtime
from rl_shared.errors import ProtocolError

VALUES = np.float32([1, 2, 3])


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    """Encodes one protobuf field by hand, because the client does not depend on the onnx package."""
    if isinstance(value, int):
        return varint(8 * number) + varint(value)
    return varint(8 * number + 2) + varint(len(value)) + value


def model_that_returns(contents, name=b"constant"):
    constant = field(1, 3) + field(2, 1) + field(8, name) + contents
    node = field(1, name) + field(2, b"out") + field(4, b"Identity")
    output = field(1, b"out") + field(2, field(1, field(1, 1)))
    graph = field(1, node) + field(2, b"graph") + field(5, constant) + field(12, output)
    return field(1, 8) + field(8, field(2, 18)) + field(7, graph)


def test_a_graph_may_hold_constants_and_have_location_in_a_name():
    runtime = load_runtime(model_that_returns(field(9, VALUES.tobytes()), name=b"body.location.weight"))
    assert runtime.run(None, {})[0].tolist() == VALUES.tolist()


@pytest.mark.parametrize("length", [b"\x08", b"\x88\x00", b"\x88\x80\x80\x00"])
def test_a_graph_cannot_read_the_players_files(length, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret").write_bytes(VALUES.tobytes())
    for path in ("secret", str(tmp_path / "secret")):
        entry = b"\x0a" + length + b"location" + field(2, path.encode())
        with pytest.raises(ProtocolError, match="names a file"):
            load_runtime(model_that_returns(field(13, entry) + field(14, 1)))
