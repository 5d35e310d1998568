"""Limits how far one update moves the policy, as the mean KL over its rollout's states.

PPO's clipping is no such limit. It only stops a sample's own gradient, so the other samples, Adam's momentum
and the normalisers can still move a confident policy far enough to forget a game that it had solved.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from rl_server.training.algo.forward_pass import Predictions
from rl_server.training.algo.rollout_batch import RolloutBatch
from rl_server.training.model.distribution import Distribution, DistributionFactory

_MAX_BISECTIONS = 12
_NEAR_ENOUGH = 0.8
"""A line search ends when the KL is at least this share of its limit."""


class TrustRegion:
    """Measures and limits the KL from the policy that an update began with. The training thread owns it."""

    def __init__(self, start: Predictions, rollout: RolloutBatch, distributions: DistributionFactory) -> None:
        self._start, self._distributions = start.outputs, distributions
        self._steps = rollout.is_step.nonzero()[:, 0]

    def kl(self, policy: Distribution, slots: Tensor) -> Tensor:
        """Returns the mean KL from the start to `policy`, whose n distributions belong to `slots` [n].

        It is exact. An estimate from the actions taken would miss the probability that moves to the others.
        """
        return self._distributions.from_logits(self._start[slots]).kl(policy).mean()

    def line_search(
        self, move: Callable[[float], None], predict: Callable[[], Predictions], limit: float
    ) -> tuple[Predictions, bool]:
        """Makes as much of a move as keeps the KL within `limit`.

        `move(fraction)` sets the model that far along, and `predict` runs it. Returns the predictions where
        the search ended, and whether the move was cut short.
        """

        def attempt(fraction: float) -> tuple[Predictions, float]:
            move(fraction)
            predictions = predict()
            policy = self._distributions.from_logits(predictions.outputs[self._steps])
            return predictions, float(self.kl(policy, self._steps))

        predictions, kl = attempt(1.0)
        if not kl > limit:  # A NaN passes, so that the update is reported as diverged.
            return predictions, False
        within, beyond = 0.0, 1.0
        for _ in range(_MAX_BISECTIONS):
            fraction = (within + beyond) / 2
            predictions, kl = attempt(fraction)
            if _NEAR_ENOUGH * limit <= kl <= limit:
                return predictions, True
            within, beyond = (fraction, beyond) if kl <= limit else (within, fraction)
        return attempt(within)[0], True


@torch.no_grad()
def straight_line(start: list[Tensor], parameters: list[Tensor]) -> Callable[[float], None]:
    """Returns a function that sets `parameters` a fraction of the way from `start` to where they are now."""
    end = [parameter.clone() for parameter in parameters]

    @torch.no_grad()
    def move(fraction: float) -> None:
        for parameter, first, last in zip(parameters, start, end, strict=True):
            torch.lerp(first, last, fraction, out=parameter)

    return move
