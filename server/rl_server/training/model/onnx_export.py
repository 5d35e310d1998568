"""Exports the actor as an ONNX graph whose weights are inputs, so one small graph serves every version."""

import copy
import itertools
import logging
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from rl_server.training.model.actor_critic import Actor, Steps
from rl_server.training.model.bodies import ModelError
from rl_server.training.model.custom import CustomActor
from rl_server.training.model.examples import example_observations

_log = logging.getLogger(__name__)

_OPSET = 18
"""This opset is old enough for every onnxruntime that the client allows."""
_CHECKS = 8


class _WeightsAsInputs(nn.Module):
    """Wraps an actor so that its weights are arguments of `forward`, and so become inputs of the graph."""

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        # The partial hides the actor from the exporter, which would otherwise store its weights as constants.
        self._call = partial(torch.func.functional_call, actor, tie_weights=False)
        # Every attribute that holds a weight is listed once, with that weight's index. torch's own weight
        # tying mishandles a layer that has two names.
        index = {id(tensor): i for i, tensor in enumerate(actor.weights().values())}
        self._weight_indices = {
            name: index[id(tensor)]
            for prefix, layer in actor.named_modules()
            for named in (layer.named_parameters, layer.named_buffers)
            for name, tensor in named(prefix, recurse=False, remove_duplicate=False)
            if id(tensor) in index
        }

    def forward(self, inputs: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        observation, *memory = inputs
        output = self._call(
            {name: weights[i] for name, i in self._weight_indices.items()},
            (Steps(observation, None, *memory),),
        )
        return [output.outputs, *([output.memory] if memory else [])]


def export_graph(actor: Actor) -> bytes:
    """Returns the serialised graph, whose inputs and outputs docs/protocol.md describes.

    It takes any number of observations at once, unless a custom model cannot be exported so. Raises
    `ModelError` if the actor does not export at all, or if the graph's outputs differ from torch's.
    """
    if isinstance(actor.network.body, CustomActor):
        try:
            return _export(actor, batched=True)
        except ModelError as error:
            graph = _export(actor, batched=False)
            _log.warning("Clients will run the custom model for one agent at a time. For several, %s", error)
            return graph
    return _export(actor, batched=True)


def _export(actor: Actor, *, batched: bool) -> bytes:
    traced = _copy_on_cpu(actor)
    weights = {name: tensor.clone() for name, tensor in traced.weights().items()}
    # torch takes a size of 1 for a constant.
    inputs = _example_inputs(traced, 2 if batched else 1, torch.Generator().manual_seed(0))
    shapes = [{0: torch.export.Dim.DYNAMIC}] * len(inputs), [None] * len(weights)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # The older, tracing exporter silently drops some weights.
            program = torch.onnx.export(
                _WeightsAsInputs(traced).eval(),
                (list(inputs.values()), list(weights.values())),
                input_names=[*inputs, *weights],
                output_names=["distribution", "next_memory"][: len(inputs)],
                opset_version=_OPSET,
                dynamo=True,
                dynamic_shapes=shapes if batched else None,
                verbose=False,
            )
    except Exception as error:
        raise ModelError(
            f"the model does not export to ONNX: {_error_summary(error.__cause__ or error)}"
        ) from error
    assert program is not None
    model = program.model_proto
    if batched:
        _name_batch_dimension([*model.graph.input[: len(inputs)], *model.graph.output])
    graph = _serialise_without_metadata(model)
    check_graph(graph, actor)
    return graph


@torch.no_grad()
def check_graph(graph: bytes, actor: Actor) -> None:
    """Raises `ModelError` unless the graph and the torch actor give the same outputs.

    The inputs and weights differ from those of the export, which reveals any that became constants. A graph
    that takes a batch must give each row what torch gives that row alone.
    """
    actor, generator = _copy_on_cpu(actor), torch.Generator().manual_seed(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    weights = {name: _perturbed(tensor, generator) for name, tensor in actor.weights().items()}
    # The last layer's weights start tiny. Unless scaled up, they would hide a difference in earlier layers.
    if (last := weights.get("network.last.weight")) is not None:
        last /= last.norm(dim=1, keepdim=True)
    runtime = _onnxruntime(lambda: onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"]))
    compared, examples = 0, _example_inputs(actor, _CHECKS, generator)

    def run(inputs: dict[str, Tensor]) -> Any:
        return _onnxruntime(partial(runtime.run, None, {k: v.numpy() for k, v in (inputs | weights).items()}))

    batch = run(examples) if runtime.get_inputs()[0].shape[0] != 1 else []
    if any(len(each) != _CHECKS for each in batch):
        raise ModelError("the exported model does not give one row for each observation")
    for row in range(_CHECKS):
        inputs = {name: tensor[row : row + 1] for name, tensor in examples.items()}
        actual = [*run(inputs), *(each[row : row + 1] for each in batch)]
        expected = [x.numpy() for x in _WeightsAsInputs(actor)(list(inputs.values()), list(weights.values()))]
        # A model need not be finite on the whole space, but only on what its game shows.
        if not all(np.isfinite(each).all() for each in (*expected, *actual)):
            continue
        compared += 1
        for from_torch, from_onnx in zip(itertools.cycle(expected), actual):
            if not np.allclose(from_onnx, from_torch, rtol=1e-3, atol=1e-3):
                gap = f"by up to {np.abs(from_onnx - from_torch).max():.3g}"
                raise ModelError(f"the exported model disagrees with torch {gap}; is it random, or stateful?")
    if not compared:
        raise ModelError(
            f"the model gives a NaN or an infinity on each of {_CHECKS} observations from its space. "
            "If it needs a field that is not standardised, name that in its raw_fields"
        )


def _onnxruntime(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Exception as error:  # onnxruntime's errors have no common base.
        raise ModelError(f"onnxruntime cannot run the exported model: {_error_summary(error)}") from error


def _copy_on_cpu(actor: Actor) -> Actor:
    """Clients run the graph on their CPUs, so it is made and checked there, wherever the actor trains."""
    return copy.deepcopy(actor).cpu().eval().requires_grad_(False)


def _example_inputs(actor: Actor, count: int, generator: torch.Generator) -> dict[str, Tensor]:
    """Returns graph inputs for `count` steps, with observations that the game could give."""
    inputs = {"observation": example_observations(actor.observations.leaves, count, generator.initial_seed())}
    if actor.memory_size:
        inputs["memory"] = torch.rand(count, actor.memory_size, generator=generator)
    return inputs


def _name_batch_dimension(ports: list[onnx.ValueInfoProto]) -> None:
    for port in ports:
        port.type.tensor_type.shape.dim[0].dim_param = "batch"


def _perturbed(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Returns a noisy copy. A buffer keeps its signs and zeros, because it may be a variance or a mask."""
    noise = torch.rand(tensor.shape, generator=generator)
    return torch.where((tensor == 0) & isinstance(tensor, nn.Parameter), 0.05 * noise, tensor * (0.5 + noise))


def _error_summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def _serialise_without_metadata(model: onnx.ModelProto) -> bytes:
    """Serialises the model without its metadata, which is most of the bytes and names the server's files."""
    graph = model.graph
    del graph.value_info[:]
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for part in parts:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    data: bytes = model.SerializeToString()
    return data
