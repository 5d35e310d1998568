"""Turns each new actor into one delta, for all clients at once.

The loop is closed, as in a video encoder: the encoder holds the very replica that clients hold, and codes
the residual between it and the learner. What one delta leaves out competes again in the next, so errors
never add up.
"""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, kl_divergence

from rl_server.learning.model import Actor
from rl_server.settings import StreamSettings
from rl_server.stream.factors import Factoriser
from rl_server.stream.rate_control import RateControl
from rl_server.stream.sample import Sample
from rl_shared import delta
from rl_shared.replica import Replica, TensorSpec

_EXPONENT = 22
"""Fixed-point weights span -512 to 512, in steps of 2.4e-7."""

Weights = Mapping[str, Tensor]


@dataclass(frozen=True)
class Encoded:
    data: bytes
    replica: Replica
    update_kl: float
    """KL(learner, the learner one update ago)"""
    replica_kl: float
    """KL(learner, replica)"""


class Encoder:
    def __init__(self, actor: Actor, settings: StreamSettings, seed: bytes) -> None:
        """`actor` gives the architecture and the scale of the first weights, and `seed` their values."""
        self._actor = copy.deepcopy(actor).cpu()
        self._layers = {name: m for name, m in self._actor.named_modules() if isinstance(m, nn.Linear)}
        self._lossless = settings.mode == "lossless"
        self._rate = RateControl(settings.kl_fraction)
        specs = tuple(self._spec(name, tensor) for name, tensor in self._actor.state_dict().items())
        self._index = {spec.name: index for index, spec in enumerate(specs)}
        self.replica = Replica.seeded(specs, seed)
        self._previous = as_tensors(self.replica)

    def encode(self, weights: Weights, sample: Sample) -> Encoded:
        """Moves the replica towards `weights`, in the directions that matter on `sample`."""
        weights = {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights.items()}
        # Half the states choose the factors, and the other half measure the KL that is left.
        fitting, held_out = sample[0::2], sample[1::2]
        learner = self._policy(weights, held_out)

        def kl_to(other: Weights) -> float:
            return float(kl_divergence(learner, self._policy(other, held_out)).mean())

        def measure(edits: list[delta.Edit]) -> float:
            return kl_to(as_tensors(delta.apply(self.replica, edits)))

        update_kl = kl_to(self._previous)
        edits = exact = delta.between(self.replica, self._with_exact_tensors(weights))
        if not self._lossless:
            low_rank = self._low_rank_coder(weights, fitting)
            edits = self._rate.choose(lambda coarseness: exact + low_rank(coarseness), measure, update_kl)
        replica = delta.apply(self.replica, edits)
        encoded = Encoded(delta.encode(edits), replica, update_kl, kl_to(as_tensors(replica)))
        self.replica, self._previous = replica, weights
        return encoded

    def _spec(self, name: str, initial: Tensor) -> TensorSpec:
        # Seeded values are uniform, and a uniform with this bound has the deviation that the model chose.
        bound = math.sqrt(3 * float(initial.square().mean()))
        # What belongs to no layer (normaliser, log-std) is small and of any magnitude, so it travels exactly.
        exact = self._lossless or name.rpartition(".")[0] not in self._layers
        return TensorSpec(name, tuple(initial.shape), _EXPONENT, round(bound * 2**_EXPONENT / 255), exact)

    def _with_exact_tensors(self, weights: Weights) -> Replica:
        words = (
            weights[spec.name].numpy().ravel().view(np.int32) if spec.exact else old
            for spec, old in zip(self.replica.specs, self.replica.words, strict=True)
        )
        return Replica(self.replica.specs, tuple(words))

    @torch.no_grad()
    def _policy(self, weights: Weights, sample: Sample) -> Distribution:
        outputs = torch.func.functional_call(self._actor, dict(weights), (sample.observations, sample.masks))
        return self._actor.distribution(outputs.double())

    def _low_rank_coder(self, weights: Weights, sample: Sample) -> Callable[[float], list[delta.Edit]]:
        held = as_tensors(self.replica)
        factorisers = {}
        for layer, (inputs, gradients) in self._sensitivities(weights, sample).items():
            # The bias is one more column of the matrix, whose input is always 1.
            residual = torch.column_stack(
                [weights[n] - held[n] for n in (f"{layer}.weight", f"{layer}.bias")]
            )
            factorisers[layer] = Factoriser(residual, nn.functional.pad(inputs, (0, 1), value=1.0), gradients)

        def edits(coarseness: float) -> list[delta.Edit]:
            return [
                delta.LowRank(
                    self._index[f"{layer}.weight"],
                    self._index[f"{layer}.bias"],
                    *(np.stack(column).astype(np.int32) for column in zip(*terms, strict=True)),
                )
                for layer, factoriser in factorisers.items()
                if (terms := factoriser.terms(coarseness, unit=2.0**-_EXPONENT))
            ]

        return edits

    def _sensitivities(self, weights: Weights, sample: Sample) -> dict[str, tuple[Tensor, Tensor]]:
        """Each layer's inputs, and the gradients at its outputs of log pi(a), with a drawn from pi."""
        seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}

        def record(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
            seen[layer] = inputs[0].detach(), output

        self._actor.load_state_dict(weights)
        hooks = [layer.register_forward_hook(record) for layer in self._layers.values()]
        try:
            policy = self._actor.distribution(self._actor(sample.observations, sample.masks))
        finally:
            for hook in hooks:
                hook.remove()
        inputs, outputs = zip(*(seen[layer] for layer in self._layers.values()), strict=True)
        gradients = torch.autograd.grad(policy.log_prob(policy.sample()).sum(), outputs)
        return dict(zip(self._layers, zip(inputs, gradients, strict=True), strict=True))


def as_tensors(replica: Replica) -> dict[str, Tensor]:
    return {name: torch.from_numpy(values) for name, values in replica.floats().items()}
