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

from rl_server.training.model.actor_critic import Actor, Steps
from rl_server.training.model.bodies import ModelError

_OPSET = 18
"""Old enough for every onnxruntime that the client allows."""
_CHECKS = 4


class _Weightless(nn.Module):
    def __init__(self, actor: Actor) -> None:
        super().__init__()
        # In a partial, where the exporter cannot find the actor's own weights and bake them in.
        self._call = partial(torch.func.functional_call, actor, tie_weights=False)
        # Each place that holds a weight, once. torch's own tying mishandles a layer that has two names.
        index = {id(tensor): i for i, tensor in enumerate(actor.weights().values())}
        self._places = {
            name: index[id(tensor)]
            for prefix, layer in actor.named_modules()
            for named in (layer.named_parameters, layer.named_buffers)
            for name, tensor in named(prefix, recurse=False, remove_duplicate=False)
            if id(tensor) in index
        }

    def forward(self, inputs: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        observation, *memory = inputs
        output = self._call(
            {place: weights[i] for place, i in self._places.items()}, (Steps(observation, None, *memory),)
        )
        return [output.outputs, *([output.memory] if memory else [])]


def export_graph(actor: Actor) -> bytes:
    """docs/protocol.md gives the inputs and outputs. Raises `ModelError` unless it agrees with torch."""
    actor = copy.deepcopy(actor).cpu().eval().requires_grad_(False)
    weights = {name: tensor.clone() for name, tensor in actor.weights().items()}
    inputs = _inputs(actor, torch.Generator().manual_seed(0))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # The older, tracing exporter drops some weights without a word.
            program = torch.onnx.export(
                _Weightless(actor).eval(),
                (list(inputs.values()), list(weights.values())),
                input_names=[*inputs, *weights],
                output_names=["distribution", "next_memory"][: len(inputs)],
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        raise ModelError(f"the model does not export to ONNX: {_gist(error.__cause__ or error)}") from error
    assert program is not None
    graph = _stripped(program.model_proto)
    check_graph(graph, actor)
    return graph


@torch.no_grad()
def check_graph(graph: bytes, actor: Actor) -> None:
    """Compares with torch on other inputs and weights than the export saw, which shows what was baked in."""
    generator = torch.Generator().manual_seed(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    weights = {name: _disturbed(tensor, generator) for name, tensor in actor.weights().items()}
    # The last layer starts tiny, and would hide any difference before it.
    weights["network.last.weight"] /= weights["network.last.weight"].norm(dim=1, keepdim=True)
    for _ in range(_CHECKS):
        inputs = _inputs(actor, generator)
        try:
            runtime = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
            actual = runtime.run(None, {name: tensor.numpy() for name, tensor in (inputs | weights).items()})
        except Exception as error:  # onnxruntime's errors have no common base.
            raise ModelError(f"onnxruntime cannot run the exported model: {_gist(error)}") from error
        expected = _Weightless(actor)(list(inputs.values()), list(weights.values()))
        for ours, theirs in zip(expected, actual, strict=True):
            if not np.allclose(theirs, ours.numpy(), rtol=1e-3, atol=1e-3):
                gap = f"by up to {np.abs(theirs - ours.numpy()).max():.3g}"
                raise ModelError(f"the exported model disagrees with torch {gap}; is it random, or stateful?")


def _inputs(actor: Actor, generator: torch.Generator) -> dict[str, Tensor]:
    observation = torch.randn(1, actor.observation_width, generator=generator)
    for leaf, start in actor.preprocessor.choices:
        share = torch.rand(leaf.size, generator=generator, dtype=torch.float64)
        observation[0, start : start + leaf.size] = (share * torch.from_numpy(leaf.counts)).floor()
    memory = {"memory": torch.rand(1, actor.memory_size, generator=generator)} if actor.memory_size else {}
    return {"observation": observation, **memory}


def _disturbed(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """A buffer keeps its signs and zeros, since it may be a variance or a mask."""
    noise = torch.rand(tensor.shape, generator=generator)
    return torch.where((tensor == 0) & isinstance(tensor, nn.Parameter), 0.05 * noise, tensor * (0.5 + noise))


def _gist(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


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
