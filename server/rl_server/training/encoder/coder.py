"""Drafts the edits that make a replica behave like the learner.

The replica's hidden layers need not have the learner's weights. They only have to give features from which a
last layer can read the learner's outputs. So they are coded first, and the last layer is then fitted afresh
to the features that they really give. That mends most of their error for the price of one thin matrix.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rl_server.training.encoder import kfac
from rl_server.training.encoder.first_version import as_tensors, words_of
from rl_server.training.encoder.kfac import Matrix
from rl_server.training.encoder.low_rank import Factoriser, Sensitivity
from rl_server.training.encoder.state_sample import StateSample
from rl_server.training.model.actor_critic import Actor, ActorOutput
from rl_shared.weights import delta, edits
from rl_shared.weights.edits import Edit, LowRank
from rl_shared.weights.replica import Replica, TensorSpec

Weights = dict[str, Tensor]

_LAST = "network.last.weight"
_LAST_CAUTION = 0.3
_LAST_COARSENING = 0.6
"""The last layer fits a sample most easily, so its steps grow with the caution, by this power."""
_RIDGE = 0.01
_WEIGHT_FLOOR = 0.3


class Reading(NamedTuple):
    outputs: Tensor
    features: Tensor


@dataclass(frozen=True)
class Aim:
    """One version of the learner, and the states on which to match it. Any thread may read it."""

    weights: Weights
    sample: StateSample
    outputs: Tensor
    felt: dict[Matrix, Sensitivity]


@dataclass(frozen=True)
class Draft:
    edits: list[Edit]
    data: bytes
    replica: Replica
    kl: float
    """From the learner, on the states that it was fitted to."""


class DeltaCoder:
    """It has an actor of its own to try weights in, so each thread needs its own coder."""

    def __init__(self, actor: Actor, specs: Sequence[TensorSpec]) -> None:
        self._actor = copy.deepcopy(actor).cpu()
        self._specs = specs
        self._index = {spec.name: index for index, spec in enumerate(specs)}
        self._matrices = list(_matrices(specs))

    def aim(self, weights: Weights, sample: StateSample) -> Aim:
        weights = {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights.items()}
        if not self._matrices:
            return Aim(weights, sample, self.forward(weights, sample).outputs, {})
        self._actor.set_weights(weights)
        felt, outputs = kfac.measure(self._actor, self._matrices, sample)
        return Aim(weights, sample, outputs, dict(zip(self._matrices, felt, strict=True)))

    @torch.no_grad()
    def forward(self, weights: Weights, sample: StateSample) -> Reading:
        self._actor.set_weights(weights)
        results: list[ActorOutput] = [self._actor(steps) for steps in sample.groups]
        return Reading(torch.cat([t.outputs for t in results]), torch.cat([t.features for t in results]))

    def kl(self, outputs: Tensor, other: Tensor, masks: Tensor) -> float:
        first, second = (self._actor.distribution(each.double(), masks) for each in (outputs, other))
        return float(first.kl(second).mean())

    def drafts(
        self, aim: Aim, replica: Replica, caution: float, first: Sequence[Edit] = ()
    ) -> Callable[[float], Draft]:
        """A function from coarseness to draft. Each draft begins with the edits `first`."""
        replica = edits.apply(replica, first)
        exact = edits.between(replica, _with_exact_tensors(replica, aim.weights))
        held = as_tensors(replica)
        hidden = {
            matrix: Factoriser(matrix.of(aim.weights) - matrix.of(held), felt, caution, caution)
            for matrix, felt in aim.felt.items()
            if matrix.name != _LAST
        }

        def draft(coarseness: float) -> Draft:
            made = exact + [
                e for matrix, each in hidden.items() for e in self._edit(matrix, each, coarseness)
            ]
            result = edits.apply(replica, made)
            outputs, features = self.forward(as_tensors(result), aim.sample)
            for matrix in aim.felt.keys() - hidden.keys():
                refit = _refit(matrix, aim, held, features, caution)
                last = self._edit(matrix, refit, coarseness * caution**_LAST_COARSENING)
                made, result = made + last, edits.apply(result, last)
                layer = matrix.of(as_tensors(result, only=matrix.names))
                outputs[:, : matrix.rows] = torch.addmm(layer[:, -1], features, layer[:, :-1].T)
            made = [*first, *made]
            kl = self.kl(aim.outputs, outputs, aim.sample.masks)
            return Draft(made, delta.encode(made, self._specs), result, kl)

        return draft

    def _edit(self, matrix: Matrix, factoriser: Factoriser, coarseness: float) -> list[Edit]:
        tensor, bias = self._index[matrix.name], None if matrix.bias is None else self._index[matrix.bias]
        terms = factoriser.terms(coarseness, self._specs[tensor].unit)
        return [] if terms is None else [LowRank(tensor, bias, *terms)]


def _refit(last: Matrix, aim: Aim, held: Weights, features: Tensor, caution: float) -> Factoriser:
    """Ridge regression from the replica's features to the learner's outputs, around the learner's layer."""
    x, own, felt = functional.pad(features, (0, 1), value=1.0), last.of(aim.weights), aim.felt[last]
    # Where the policy is sure of its action, an error in the outputs matters little.
    doubt = felt.rows.square().sum(1, keepdim=True)
    weight = (doubt / (doubt.mean() + 1e-30) + _WEIGHT_FLOOR).sqrt()
    x, missed = x * weight, (aim.outputs[:, : last.rows] - x @ own.T) * weight
    ridge = _RIDGE * caution**2 * x.square().mean() * len(x)
    if len(x) < x.shape[1]:
        mended = x.T @ torch.linalg.solve(x @ x.T + ridge * torch.eye(len(x)), missed)
    else:
        mended = torch.linalg.solve(x.T @ x + ridge * torch.eye(x.shape[1]), x.T @ missed)
    return Factoriser(
        own + mended.T - last.of(held), felt._replace(columns=x), caution, _LAST_CAUTION * caution
    )


def _with_exact_tensors(replica: Replica, weights: Weights) -> Replica:
    pairs = zip(replica.specs, replica.words, strict=True)
    return Replica(replica.specs, tuple(words_of(weights[s.name], s) if s.exact else old for s, old in pairs))


def _matrices(all_specs: Sequence[TensorSpec]) -> Iterator[Matrix]:
    """Every fixed-point tensor, once. A vector that is no matrix's bias is a matrix of one row."""
    specs = {spec.name: spec for spec in all_specs if not spec.exact}
    biases = {
        name: bias.name
        for name, spec in specs.items()
        if name.endswith("weight") and len(spec.shape) > 1
        if (bias := specs.get(name.removesuffix("weight") + "bias")) and bias.shape == (spec.rows,)
    }
    return (
        Matrix(name, biases.get(name), s.rows) for name, s in specs.items() if name not in biases.values()
    )
