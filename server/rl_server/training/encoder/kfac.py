"""Estimates the Fisher information of each weight matrix in K-FAC form, for a model of any architecture.

The encoder uses the estimate to predict the KL of an edit. Random signs (Rademacher probes) are
backpropagated from the distribution's Fisher coordinates. The gradient D that reaches a matrix then has the
Fisher information as its covariance. This module returns samples whose second moments are the two Kronecker
factors of that covariance.

For a dense layer or a table of one-hot inputs, D is a sum of one outer product for each state, and the two
vectors of each product are the samples. An embedding looks up one row at a time, so its row factor is
diagonal, and is returned as such: samples could not tell tens of thousands of rows apart. For any other layer
(a convolution, a norm, a user's own), the samples are random projections of D's rows and of its columns,
taken over several groups of states. That needs no knowledge of the layer.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rl_server.training.encoder.low_rank import FisherFactors
from rl_server.training.encoder.state_sample import StateSample
from rl_server.training.model.actor_critic import Actor

_PROJECTIONS = 32

_Samples = tuple[Tensor, Tensor, Tensor]
"""The fields of `FisherFactors` for some states, with the scale summed over them."""


class Matrix(NamedTuple):
    """Names a tensor that is coded as a matrix, with its bias, if any, as one more column.

    It is immutable, so any thread may read it.
    """

    name: str
    bias: str | None
    rows: int

    @property
    def names(self) -> list[str]:
        return [self.name] if self.bias is None else [self.name, self.bias]

    def of(self, tensors: dict[str, Tensor]) -> Tensor:
        """Assembles this matrix [rows, columns] from named weights or gradients."""
        matrix = tensors[self.name].reshape(self.rows, -1)
        return matrix if self.bias is None else torch.column_stack([matrix, tensors[self.bias]])


class _LayerCall(NamedTuple):
    inputs: Tensor
    outputs: Tensor
    function: Callable[..., Tensor]


class _LayerRecorder(TorchFunctionMode):
    """Records the inputs and outputs of each call of a dense layer or an embedding, by its weight."""

    def __init__(self) -> None:
        super().__init__()
        self.by_weight: dict[int, list[_LayerCall]] = defaultdict(list)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        outputs = function(*arguments, **(keywords or {}))
        if (
            function in (functional.linear, functional.embedding, functional.embedding_bag)
            and len(arguments) > 1
        ):
            inputs, weight = arguments[:2]
            if weight.requires_grad and outputs.requires_grad and outputs.dim() > 1:
                self.by_weight[id(weight)].append(_LayerCall(inputs.detach().clone(), outputs, function))
                return outputs.clone()  # The next layer may work in place.
        return outputs

    def calls(self, weight: Tensor) -> list[_LayerCall]:
        """Returns the calls that used a weight, or none if it is tied between layers of different kinds."""
        calls = self.by_weight[id(weight)]
        return calls if len({call.function for call in calls}) == 1 else []


def estimate_factors(
    actor: Actor, matrices: Sequence[Matrix], sample: StateSample
) -> tuple[list[FisherFactors], Tensor]:
    """Returns each matrix's K-FAC factors, and the actor's outputs [n, outputs] from the same passes."""
    weights, sizes = actor.weights(), [len(steps.observations) for steps in sample.groups]
    collected: list[list[_Samples]] = [[] for _ in matrices]
    outputs = []
    for steps, masks in zip(sample.groups, sample.masks.split(sizes), strict=True):
        with _LayerRecorder() as recorder:
            outputs.append(actor(steps).outputs)
        coordinates = actor.distribution(outputs[-1], masks).fisher_coordinates()
        all_calls = [recorder.calls(weights[matrix.name]) for matrix in matrices]
        # Gradients are taken at a recorded layer's outputs, and at the weights of any other layer.
        all_nodes = [
            [call.outputs for call in calls] or [weights[name] for name in matrix.names]
            for matrix, calls in zip(matrices, all_calls, strict=True)
        ]
        signs = torch.randn_like(coordinates).sign()
        flat = iter(torch.autograd.grad(coordinates, [*chain(*all_nodes)], signs, materialize_grads=True))
        for matrix, calls, nodes, samples in zip(matrices, all_calls, all_nodes, collected, strict=True):
            gradients = [next(flat) for _ in nodes]
            if calls:
                samples += [_from_layer_call(matrix, *pair) for pair in zip(calls, gradients, strict=True)]
            else:
                samples.append(_from_projections(matrix.of(dict(zip(matrix.names, gradients, strict=True)))))
    unzipped = (tuple(zip(*samples, strict=True)) for samples in collected)
    factors = [
        FisherFactors(
            torch.stack(g).sum(0) if g[0].dim() == 1 else torch.cat(g),
            torch.cat(a),
            float(sum(scales)) / sum(sizes),
        )
        for g, a, scales in unzipped
    ]
    return factors, torch.cat(outputs).detach()


def _from_layer_call(matrix: Matrix, call: _LayerCall, gradient: Tensor) -> _Samples:
    """Takes the usual K-FAC samples: the gradients at a layer's outputs, and the layer's inputs."""
    if call.function is functional.embedding:
        columns = gradient.flatten(0, -2)
        diagonal = columns.new_zeros(matrix.rows, dtype=torch.float64)
        diagonal.index_add_(0, call.inputs.flatten(), columns.double().square().sum(1))
        return diagonal, columns, diagonal.mean() / columns.shape[1]
    rows, columns = gradient.flatten(0, -2), call.inputs.flatten(0, -2)
    if call.function is functional.embedding_bag:
        # A table has a row for each input, so it is the transpose of a dense layer on one-hot vectors.
        rows, columns = rows.new_zeros(len(rows), matrix.rows).scatter_(1, columns.long(), 1.0), rows
    elif matrix.bias is not None:
        columns = functional.pad(columns, (0, 1), value=1.0)
    trace = (rows.norm(dim=1).double() * columns.norm(dim=1)).square().sum()
    return rows, columns, trace / (rows.shape[1] * columns.shape[1])


def _from_projections(d: Tensor) -> _Samples:
    """Takes Gaussian random projections of a matrix's gradient `d` [rows, columns] as the samples."""
    probes = torch.randn(_PROJECTIONS, sum(d.shape), device=d.device)
    row_probes, column_probes = probes.split(list(d.shape), dim=1)
    return column_probes @ d.T, row_probes @ d, d.norm().double() ** 2 / d.numel()
