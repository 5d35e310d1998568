"""Which directions of each weight matrix the policy feels, for any model at all.

Push random signs back from the distribution's own coordinates, and the gradient D that reaches a matrix has
the Fisher information as its covariance. What is wanted are samples of that information's two Kronecker
factors.

For a dense layer or a table, D is a sum of one outer product for each state, whose two vectors are the
samples. For anything else (convolutions, norms, a user's own layers) they are random mixes of D's rows and of
its columns, over several groups of states. That needs no knowledge of the layer.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from rl_server.training.encoder.low_rank import Sensitivity
from rl_server.training.encoder.state_sample import StateSample
from rl_server.training.model.actor_critic import Actor

_MIXES = 32


class Matrix(NamedTuple):
    """A tensor flattened to rows, with its bias, if it has one, as one more column."""

    name: str
    bias: str | None
    rows: int

    @property
    def names(self) -> list[str]:
        return [self.name] if self.bias is None else [self.name, self.bias]

    def of(self, tensors: dict[str, Tensor]) -> Tensor:
        matrix = tensors[self.name].reshape(self.rows, -1)
        return matrix if self.bias is None else torch.column_stack([matrix, tensors[self.bias]])


class _Tap(NamedTuple):
    inputs: Tensor
    outputs: Tensor
    is_table: bool


class _Taps(TorchFunctionMode):
    """Notes what goes into each dense layer and table, and what comes out."""

    def __init__(self) -> None:
        super().__init__()
        self.by_weight: dict[int, list[_Tap]] = defaultdict(list)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        outputs = function(*arguments, **(keywords or {}))
        is_table = function is functional.embedding_bag
        if (is_table or function is functional.linear) and len(arguments) > 1:
            inputs, weight = arguments[:2]
            if weight.requires_grad and outputs.requires_grad and inputs.dim() > 1:
                self.by_weight[id(weight)].append(_Tap(inputs.detach().clone(), outputs, is_table))
                return outputs.clone()  # The next layer may work in place.
        return outputs


def measure(
    actor: Actor, matrices: Sequence[Matrix], sample: StateSample
) -> tuple[list[Sensitivity], Tensor]:
    """Also returns the actor's outputs on the sample, which come free."""
    weights, sizes = actor.weights(), [len(steps.observations) for steps in sample.groups]
    found: list[list[tuple[Tensor, Tensor, Tensor]]] = [[] for _ in matrices]
    outputs = []
    for steps, masks in zip(sample.groups, sample.masks.split(sizes), strict=True):
        with _Taps() as taps:
            outputs.append(actor(steps).outputs)
        coordinates = actor.distribution(outputs[-1], masks).coordinates()
        tapped = [taps.by_weight[id(weights[matrix.name])] for matrix in matrices]
        wanted = [
            [tap.outputs for tap in own] or [weights[name] for name in matrix.names]
            for matrix, own in zip(matrices, tapped, strict=True)
        ]
        signs = torch.randn_like(coordinates).sign()
        pushed = iter(torch.autograd.grad(coordinates, [*chain(*wanted)], signs, materialize_grads=True))
        for matrix, own, asked, samples in zip(matrices, tapped, wanted, found, strict=True):
            gradients = [next(pushed) for _ in asked]
            if own:
                samples += [_from_tap(matrix, *pair) for pair in zip(own, gradients, strict=True)]
            else:
                samples.append(_from_mixes(matrix.of(dict(zip(matrix.names, gradients, strict=True)))))
    columns = (tuple(zip(*samples, strict=True)) for samples in found)
    felt = [
        Sensitivity(torch.cat(g), torch.cat(a), float(sum(power)) / sum(sizes)) for g, a, power in columns
    ]
    return felt, torch.cat(outputs).detach()


def _from_tap(matrix: Matrix, tap: _Tap, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = gradient.flatten(0, -2), tap.inputs.flatten(0, -2)
    if tap.is_table:
        rows, columns = rows.new_zeros(len(rows), matrix.rows).scatter_(1, columns.long(), 1.0), rows
    elif matrix.bias is not None:
        columns = functional.pad(columns, (0, 1), value=1.0)
    power = (rows.norm(dim=1).double() * columns.norm(dim=1)).square().sum()
    return rows, columns, power / (rows.shape[1] * columns.shape[1])


def _from_mixes(d: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    of_rows, of_columns = torch.randn(_MIXES, sum(d.shape)).split(list(d.shape), dim=1)
    return of_columns @ d.T, of_rows @ d, d.norm().double() ** 2 / d.numel()
