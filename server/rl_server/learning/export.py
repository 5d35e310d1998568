"""The actor as an ONNX graph whose weights are inputs, so that one small graph serves every version."""

import copy
import warnings
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from rl_shared.errors import Error

_OPSET = 18
"""Old enough for every onnxruntime that the client allows."""


class ExportError(Error):
    """The graph does not compute what the actor does."""


class _Weightless(nn.Module):
    def __init__(self, actor: nn.Module) -> None:
        super().__init__()
        # In a partial, where the exporter cannot find the actor's own weights and bake them in.
        self._call = partial(torch.func.functional_call, actor)
        self._names = list(actor.state_dict())

    def forward(self, observation: Tensor, weights: list[Tensor]) -> Tensor:
        outputs: Tensor = self._call(dict(zip(self._names, weights, strict=True)), observation)
        return outputs


def export_graph(actor: nn.Module, observation_shape: tuple[int, ...]) -> bytes:
    """Inputs: `observation` [1, *shape], and each tensor by its name. Output: `distribution` [1, n]."""
    actor = copy.deepcopy(actor).cpu().eval().requires_grad_(False)
    module = _Weightless(actor).eval()
    weights = {name: tensor.clone() for name, tensor in actor.state_dict().items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        # The older, tracing exporter drops some weights without a word.
        program = torch.onnx.export(
            module,
            (torch.zeros(1, *observation_shape), list(weights.values())),
            input_names=["observation", *weights],
            output_names=["distribution"],
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    graph = _stripped(program.model_proto)
    check_graph(graph, actor, observation_shape)
    return graph


def check_graph(graph: bytes, actor: nn.Module, observation_shape: tuple[int, ...]) -> None:
    """Compares with torch under other weights than the export saw, which shows up any that were baked in."""
    generator = torch.Generator().manual_seed(0)
    observation = torch.randn(1, *observation_shape, generator=generator)
    weights = {
        name: tensor + 0.05 * torch.randn(tensor.shape, generator=generator)
        for name, tensor in actor.state_dict().items()
    }
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    runtime = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    inputs = {"observation": observation, **weights}
    (actual,) = runtime.run(None, {port.name: inputs[port.name].numpy() for port in runtime.get_inputs()})
    expected = torch.func.functional_call(actor, weights, observation).numpy()
    if not np.allclose(actual, expected, rtol=1e-3, atol=1e-3):
        raise ExportError(f"the ONNX graph differs from torch by up to {np.abs(actual - expected).max():.3g}")


def _stripped(model: onnx.ModelProto) -> bytes:
    """Without the exporter's notes, which are most of the bytes and name the server's own files."""
    graph = model.graph
    del graph.value_info[:]
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for part in parts:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    data: bytes = model.SerializeToString()
    return data
