"""Builds candidate deltas: edits that make a replica behave like the learner, at a given step size.

The replica's hidden layers need not have the learner's weights. They only have to give features from which a
last layer can compute the learner's outputs. So the hidden layers are coded first, and the last layer is then
refitted, by ridge regression, to the features that the coded layers really give. That corrects most of their
error for the cost of one thin matrix. It is left out for a user's model that gives logits itself.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rl_server.training.encoder import kfac
from rl_server.training.encoder.first_version import as_tensors, as_words
from rl_server.training.encoder.kfac import Matrix
from rl_server.training.encoder.low_rank import Factoriser, FisherFactors
from rl_server.training.encoder.state_sample import StateSample
from rl_server.training.model.actor_critic import Actor, ActorOutput
from rl_shared.weights import delta, edits
from rl_shared.weights.edits import Edit, LowRank
from rl_shared.weights.replica import Replica, TensorSpec

Weights = dict[str, Tensor]

_LAST_LAYER, _LAST_BIAS = "network.last.weight", "network.last.bias"
_LAST_LAYER_DAMPING_SCALE = 0.3
"""Multiplies the damping of the last layer's column factor."""
_LAST_LAYER_STEP_EXPONENT = 0.6
"""The last layer overfits a sample most easily, so its step size is multiplied by damping to this power."""
_RIDGE = 0.01
_STATE_WEIGHT_FLOOR = 0.3
"""The least weight of a state in the regression. It is added to weights whose mean is 1."""


class Activations(NamedTuple):
    """The result of running the actor on a sample of n states. Any thread may read it."""

    outputs: Tensor
    """[n, outputs]: the parameters of the action distribution."""
    features: Tensor
    """[n, width]: the input of the last layer."""


@dataclass(frozen=True)
class Target:
    """One version of the learner, and the states on which a replica must match it. Any thread may read it."""

    weights: Weights
    sample: StateSample
    outputs: Tensor
    """[n, outputs]: the learner's outputs on the sample."""
    fisher: dict[Matrix, FisherFactors]
    """The K-FAC factors of each fixed-point matrix. A lossless stream has none."""


@dataclass(frozen=True)
class Candidate:
    """One possible delta, with its encoded bytes and the replica that it leads to. Any thread may read it."""

    edits: list[Edit]
    data: bytes
    replica: Replica
    kl: float
    """KL(learner, replica) on the sample that the edits were fitted to."""


class DeltaCoder:
    """Builds and evaluates candidate deltas, on the actor's device.

    A coder loads the weights that it evaluates into its own copy of the actor, so only one thread may use it
    at a time.
    """

    def __init__(self, actor: Actor, specs: Sequence[TensorSpec]) -> None:
        self._device = actor.device
        # Moving the copy makes a recurrent layer pack its weights again, as cuDNN needs them.
        self._actor = copy.deepcopy(actor).to(self._device)
        self._specs = specs
        self._refitted = None if actor.network.body_gives_logits else _LAST_LAYER
        self._index = {spec.name: index for index, spec in enumerate(specs)}
        self._matrices = list(_matrices(specs))

    def make_target(self, weights: Weights, sample: StateSample) -> Target:
        """Copies the learner's weights, and computes its outputs and K-FAC factors on the sample."""
        weights = {name: tensor.detach().clone() for name, tensor in weights.items()}
        if not self._matrices:
            return Target(weights, sample, self.forward(weights, sample).outputs, {})
        self._actor.set_weights(weights)
        factors, outputs = kfac.estimate_factors(self._actor, self._matrices, sample)
        return Target(weights, sample, outputs, dict(zip(self._matrices, factors, strict=True)))

    @torch.no_grad()
    def forward(self, weights: Weights, sample: StateSample) -> Activations:
        """Runs the actor on the sample with the given weights."""
        self._actor.set_weights(weights)
        results: list[ActorOutput] = [self._actor(steps) for steps in sample.groups]
        return Activations(torch.cat([t.outputs for t in results]), torch.cat([t.features for t in results]))

    def kl(self, outputs: Tensor, other: Tensor, masks: Tensor) -> float:
        """Returns the mean of KL(outputs, other). Both are [n, outputs], and `masks` is [n, choices]."""
        first, second = (self._actor.distribution(each.double(), masks) for each in (outputs, other))
        return float(first.kl(second).mean())

    def candidate_builder(
        self, target: Target, replica: Replica, damping: float, prefix: Sequence[Edit] = ()
    ) -> Callable[[float], Candidate]:
        """Returns a function that builds the candidate for a quantisation step size.

        The hidden layers are factorised here, once for all step sizes. Every candidate begins with the edits
        in `prefix`.
        """
        replica = edits.apply(replica, prefix)
        exact_edits = edits.between(replica, _with_exact_tensors(replica, target.weights))
        current = as_tensors(replica, device=self._device)
        hidden = {
            matrix: Factoriser(matrix.of(target.weights) - matrix.of(current), factors, damping, damping)
            for matrix, factors in target.fisher.items()
            if matrix.name != self._refitted
        }

        def build(step_size: float) -> Candidate:
            chosen = exact_edits + [
                e for matrix, each in hidden.items() for e in self._low_rank_edit(matrix, each, step_size)
            ]
            result = edits.apply(replica, chosen)
            outputs, features = self.forward(as_tensors(result), target.sample)
            # This loop runs for the last layer alone, and not at all if it is exact or not refitted.
            for matrix in target.fisher.keys() - hidden.keys():
                refitted = _refit_last_layer(matrix, target, current, features, damping)
                last = self._low_rank_edit(matrix, refitted, step_size * damping**_LAST_LAYER_STEP_EXPONENT)
                chosen, result = chosen + last, edits.apply(result, last)
                layer = as_tensors(result, only=(_LAST_LAYER, _LAST_BIAS), device=self._device)
                outputs[:, : matrix.rows] = functional.linear(features, layer[_LAST_LAYER], layer[_LAST_BIAS])
            chosen = [*prefix, *chosen]
            kl = self.kl(target.outputs, outputs, target.sample.masks)
            return Candidate(chosen, delta.encode(chosen, self._specs), result, kl)

        return build

    def _low_rank_edit(self, matrix: Matrix, factoriser: Factoriser, step_size: float) -> list[Edit]:
        """Returns a list of one edit, or an empty list if no term is worth its bits."""
        tensor, bias = self._index[matrix.name], None if matrix.bias is None else self._index[matrix.bias]
        terms = factoriser.terms(step_size, self._specs[tensor].unit)
        return [] if terms is None else [LowRank(tensor, bias, *terms)]


def _refit_last_layer(
    last: Matrix, target: Target, current: Weights, features: Tensor, damping: float
) -> Factoriser:
    """Fits the last layer to map the replica's `features` [n, width] to the learner's outputs.

    This is weighted ridge regression, regularised towards the learner's own layer. The result factorises the
    difference between the fitted layer and the replica's.
    """
    x, outputs = features, target.outputs[:, : last.rows]
    if last.bias is None:  # The bias is too large for fixed point, so the replica has the learner's own.
        outputs = outputs - target.weights[_LAST_BIAS]
    else:
        x = functional.pad(x, (0, 1), value=1.0)
    prior, factors = last.of(target.weights), target.fisher[last]
    # Each state is weighted by the Fisher information of its outputs. Where the policy is nearly
    # deterministic, that is small, and an error in the outputs matters little.
    information = factors.rows.square().sum(1, keepdim=True)
    weight = (information / (information.mean() + 1e-30) + _STATE_WEIGHT_FLOOR).sqrt()
    x, errors = x * weight, (outputs - x @ prior.T) * weight
    ridge = _RIDGE * damping**2 * x.square().mean() * len(x) * torch.eye(min(x.shape), device=x.device)
    # The dual and the primal form have the same solution, so the smaller system is solved.
    if len(x) < x.shape[1]:
        correction = x.T @ torch.linalg.solve(x @ x.T + ridge, errors)
    else:
        correction = torch.linalg.solve(x.T @ x + ridge, x.T @ errors)
    residual = prior + correction.T - last.of(current)
    return Factoriser(residual, factors._replace(columns=x), damping, _LAST_LAYER_DAMPING_SCALE * damping)


def _with_exact_tensors(replica: Replica, weights: Weights) -> Replica:
    """Returns the replica with each exact (float32) tensor replaced by its value in `weights`."""
    pairs = zip(replica.specs, replica.words, strict=True)
    return Replica(replica.specs, tuple(as_words(weights[s.name], s) if s.exact else old for s, old in pairs))


def _matrices(all_specs: Sequence[TensorSpec]) -> Iterator[Matrix]:
    """Puts every fixed-point tensor into exactly one matrix. A vector that is not a bias becomes one row."""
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
