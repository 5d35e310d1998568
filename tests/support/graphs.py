"""An export takes seconds, and most tests start from the same few models."""

import functools

import pytest
from torch.onnx._internal.exporter._registration import ONNXRegistry

from rl_server.training.model.custom import Custom
from rl_server.training.model.onnx_export import check_graph, export_graph

_exported = {}
# torch builds the same table of operators for each export, which takes half of a small one's time.
ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))


@pytest.fixture(autouse=True)
def few_exports(monkeypatch):
    monkeypatch.setattr("rl_server.training.trainer.export_graph", _export_once)


def _export_once(actor):
    """Exports each built-in model once for each process. A reused graph is still compared with torch."""
    if isinstance(actor.network.body, Custom):
        return export_graph(actor)
    key = _all_but_the_weights(actor)
    if key in _exported:
        check_graph(_exported[key], actor)
    else:
        _exported[key] = export_graph(actor)
    return _exported[key]


def _all_but_the_weights(actor):
    preprocessor, weights = actor.preprocessor, actor.weights()
    parts = preprocessor.numbers, preprocessor.choices, preprocessor.images
    return repr(
        [
            actor,
            [[(leaf.shape, *place) for leaf, *place in part] for part in parts],
            [(name, tensor.shape) for name, tensor in weights.items()],
            [(name, tensor.tolist()) for name, tensor in actor.named_buffers() if name not in weights],
        ]
    )
