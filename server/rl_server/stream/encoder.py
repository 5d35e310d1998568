"""Turns each new actor into one delta, for all clients at once.

The loop is closed, as in a video encoder: the encoder holds the very replica that clients hold, and codes
the residual between it and the learner. What one delta leaves out competes again in the next, so errors
never add up.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rl_server.learning.distribution import Distribution
from rl_server.learning.model import Actor
from rl_server.stream import sensitivity
from rl_server.stream.factors import Factoriser
from rl_server.stream.origin import as_tensors, words_of
from rl_server.stream.rate_control import RateControl
from rl_server.stream.sample import Stretch, packed
from rl_server.stream.sensitivity import Matrix
from rl_shared import delta
from rl_shared.replica import Replica

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Encoded:
    data: bytes
    replica: Replica
    update_kl: float
    """KL(learner, the learner one update ago)"""
    replica_kl: float
    """KL(learner, replica)"""


class Encoder:
    def __init__(self, actor: Actor, replica: Replica, kl_fraction: float) -> None:
        """`actor` gives the architecture, and `replica` is version 0."""
        self.replica = replica
        self._actor = copy.deepcopy(actor).cpu()
        self._rate = RateControl(kl_fraction)
        self._index = {spec.name: index for index, spec in enumerate(replica.specs)}
        self._matrices = list(_matrices(replica))
        self._previous = as_tensors(replica)

    def encode(self, weights: Weights, sample: Sequence[Stretch]) -> Encoded:
        """Moves the replica towards `weights`, in the directions that matter on `sample`."""
        weights = {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights.items()}
        # Half the states choose the factors, and the other half measure the KL that is left.
        fitting, (held_out, masks) = sample[0::2], packed(sample[1::2] or sample)

        @torch.no_grad()
        def policy(each: Weights) -> Distribution:
            self._actor.set_weights(each)
            return self._actor.distribution(self._actor(held_out).outputs.double(), masks)

        def kl_to(other: Weights) -> float:
            return float(learner.kl(policy(other)).mean())

        def measure(edits: list[delta.Edit]) -> float:
            return kl_to(as_tensors(delta.apply(self.replica, edits)))

        learner = policy(weights)
        update_kl = kl_to(self._previous)
        edits = exact = delta.between(self.replica, self._with_exact_tensors(weights))
        if self._matrices:
            low_rank = self._low_rank_coder(weights, fitting)
            edits = self._rate.choose(lambda coarseness: exact + low_rank(coarseness), measure, update_kl)
        replica = delta.apply(self.replica, edits)
        encoded = Encoded(delta.encode(edits), replica, update_kl, kl_to(as_tensors(replica)))
        self.replica, self._previous = replica, weights
        return encoded

    def _with_exact_tensors(self, weights: Weights) -> Replica:
        words = (
            words_of(weights[spec.name], spec) if spec.exact else old
            for spec, old in zip(self.replica.specs, self.replica.words, strict=True)
        )
        return Replica(self.replica.specs, tuple(words))

    def _low_rank_coder(
        self, weights: Weights, sample: Sequence[Stretch]
    ) -> Callable[[float], list[delta.Edit]]:
        held, matrices, index = as_tensors(self.replica), self._matrices, self._index
        self._actor.set_weights(weights)
        factorisers = [
            Factoriser(matrix.of(weights) - matrix.of(held), felt)
            for matrix, felt in zip(matrices, sensitivity.measure(self._actor, matrices, sample), strict=True)
        ]

        def edits(coarseness: float) -> list[delta.Edit]:
            return [
                delta.LowRank(
                    index[matrix.name],
                    None if matrix.bias is None else index[matrix.bias],
                    *(np.stack(column).astype(np.int32) for column in zip(*terms, strict=True)),
                )
                for matrix, factoriser in zip(matrices, factorisers, strict=True)
                if (terms := factoriser.terms(coarseness, self.replica.specs[index[matrix.name]].unit))
            ]

        return edits


def _matrices(replica: Replica) -> Iterator[Matrix]:
    """Every fixed-point tensor, once. A vector that is no matrix's bias is a matrix of one row."""
    specs = {spec.name: spec for spec in replica.specs if not spec.exact}
    biases = {
        name: bias.name
        for name, spec in specs.items()
        if name.endswith("weight") and len(spec.shape) > 1
        if (bias := specs.get(name.removesuffix("weight") + "bias")) and bias.shape == (spec.rows,)
    }
    return (
        Matrix(name, biases.get(name), s.rows) for name, s in specs.items() if name not in biases.values()
    )
