"""Which directions of each weight matrix the policy feels, for any model at all.

Push random signs back from the distribution's own coordinates, and the gradient D that reaches a matrix has
the Fisher information as its covariance. A few random mixes of D's rows and of its columns, over many small
groups of states, then sample the two Kronecker factors of that information. It needs no knowledge of the
layer, so convolutions, tables, recurrent cells and a user's own modules are all treated alike.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rl_server.learning.model import Actor
from rl_server.stream.factors import Sensitivity
from rl_server.stream.sample import Stretch, packed

_GROUPS = 32
_MIXES = 12


class Matrix(NamedTuple):
    """A tensor flattened to rows, with its bias, if it has one, as one more column."""

    name: str
    bias: str | None
    rows: int

    def of(self, tensors: dict[str, Tensor]) -> Tensor:
        matrix = tensors[self.name].reshape(self.rows, -1)
        return matrix if self.bias is None else torch.column_stack([matrix, tensors[self.bias]])


def measure(actor: Actor, matrices: Sequence[Matrix], sample: Sequence[Stretch]) -> list[Sensitivity]:
    trained = {name: p for name, p in actor.named_parameters() if p.requires_grad}
    found: list[list[tuple[Tensor, Tensor, Tensor]]] = [[] for _ in matrices]
    for group in range(min(_GROUPS, len(sample))):
        steps, masks = packed(sample[group::_GROUPS])
        coordinates = actor.distribution(actor(steps).outputs, masks).coordinates()
        signs = torch.randn_like(coordinates).sign()
        pushed = torch.autograd.grad(coordinates, list(trained.values()), signs, materialize_grads=True)
        gradients = dict(zip(trained, pushed, strict=True))
        for matrix, samples in zip(matrices, found, strict=True):
            d = matrix.of(gradients)
            mixes = torch.randn(_MIXES, sum(d.shape)).split(list(d.shape), dim=1)
            samples.append((mixes[1] @ d.T, mixes[0] @ d, d.norm().double() ** 2 / d.numel()))
    count = sum(len(stretch.observations) for stretch in sample)
    columns = (tuple(zip(*samples, strict=True)) for samples in found)
    return [Sensitivity(torch.cat(g), torch.cat(a), float(sum(power)) / count) for g, a, power in columns]
