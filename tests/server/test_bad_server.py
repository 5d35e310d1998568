"""What a client does when its server is broken, or means harm."""

import dataclasses

import numpy as np
import pytest
from onnx import TensorProto, helper

from rl_shared.errors import ProtocolError, RefusedError
from rl_shared.messages import Refusal
from rl_shared.packing import compress
from rl_shared.replica import TensorSpec
from tests.support.pair import Pair


def welcomed(pair, **model):
    welcome = pair.server.next_message()
    pair.server.sending(welcome, 0, 0)
    pair.client.receive(dataclasses.replace(welcome, model=dataclasses.replace(welcome.model, **model)), 0)
    pair.exchange()


def graph_that_returns(constant, pair):
    inputs = [("observation", (1, 4)), *((spec.name, spec.shape) for spec in pair.start.model.tensors)]
    graph = helper.make_graph(
        [helper.make_node("Identity", ["constant"], ["distribution"])],
        "graph",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs],
        [helper.make_tensor_value_info("distribution", TensorProto.FLOAT, None)],
        [constant],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    return compress(model.SerializeToString())


@pytest.mark.parametrize(
    "model",
    [
        {"memory": 1 << 40},
        {"memory": 3},
        {"tensors": (TensorSpec("w", (1 << 20, 1 << 20), 0, 0, False),)},
        {"tensors": (TensorSpec("w", (1 << 63,) * 60_000, 0, 0, False),)},
        {"graph": compress(bytes(17 << 20))},
        {"graph": compress(b"not a graph")},
        {"observation_space": {"kind": "multi_binary", "shape": [1 << 30]}},
        {"action_space": {"kind": "discrete", "n": 9, "start": 0}},
    ],
    ids=lambda model: next(iter(model)),
)
def test_a_model_that_is_too_large_or_does_not_run_never_reaches_the_game(model):
    pair = Pair()
    with pytest.raises(ProtocolError):
        welcomed(pair, **model)
    assert pair.client.policy is None


def test_a_graph_cannot_read_the_players_files(tmp_path, monkeypatch):
    pair = Pair()
    welcomed(
        pair,
        graph=graph_that_returns(helper.make_tensor("constant", TensorProto.FLOAT, (1, 3), [0] * 3), pair),
    )
    assert pair.client.policy is not None

    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret").write_bytes(np.float32([1, 2, 3]).tobytes())
    for location in ("secret", str(tmp_path / "secret")):
        constant = TensorProto(
            name="constant", data_type=TensorProto.FLOAT, dims=(1, 3), data_location="EXTERNAL"
        )
        constant.external_data.add(key="location", value=location)
        pair = Pair()
        with pytest.raises(ProtocolError):
            welcomed(pair, graph=graph_that_returns(constant, pair))


@pytest.mark.parametrize("terms", [{"fragment_steps": 0}, {"fragment_s": np.nan}, {"memory_grid": np.inf}])
def test_terms_that_no_client_could_keep_are_refused(terms):
    pair = Pair()
    with pytest.raises(ProtocolError, match="out of range"):
        pair.client.receive(dataclasses.replace(pair.server.next_message(), **terms), 0)


def test_a_refusal_cannot_write_to_the_terminal_or_fill_the_log():
    with pytest.raises(RefusedError) as refused:
        Pair().client.receive(Refusal("token", "\x1b[2Jé\n" * 9999), 0)
    assert str(refused.value) == (" [2Jé " * 9999)[:2000]
