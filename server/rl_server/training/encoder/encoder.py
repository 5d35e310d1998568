"""Turns each new actor into one delta, for all clients at once.

The loop is closed, as in a video encoder: the encoder holds the very replica that clients hold, and codes
the residual between it and the learner. What one delta leaves out competes again in the next, so errors
never add up.
"""

import copy
import math
import threading
from functools import partial
from typing import NamedTuple

import torch

from rl_server.stream.history import DetourEncoder, EncodedVersion
from rl_server.training.encoder import keyframes
from rl_server.training.encoder.coder import Aim, DeltaCoder, Weights
from rl_server.training.encoder.first_version import FirstVersion, as_tensors
from rl_server.training.encoder.rate_control import RateControl, squeezed
from rl_server.training.encoder.state_sample import StateSample
from rl_server.training.model.actor_critic import Actor, DivergedError
from rl_shared.weights import edits
from rl_shared.weights.replica import Replica


class Divergences(NamedTuple):
    """The first two judge the update before this one, on states of the new batch, which it had not seen."""

    update_kl: float
    """How far the learner moved. On the states that it trained on, a large model moves much further."""
    replica_kl: float
    """KL(learner, replica)"""
    fitted_kl: float
    """KL(learner, the new replica), on the states that it was fitted to."""


class Encoder:
    def __init__(self, actor: Actor, origin: FirstVersion, kl_fraction: float) -> None:
        """`actor` has the learner's first weights."""
        self.replica = origin.replica
        self._coder = DeltaCoder(actor, self.replica.specs)
        self._rate = RateControl(kl_fraction)
        self._keyframer = origin.keyframer
        self._previous = {
            name: tensor.detach().to("cpu", copy=True) for name, tensor in actor.weights().items()
        }
        self._earlier: Weights | None = None
        self._detour_coder, self._detour_lock = DeltaCoder(actor, self.replica.specs), threading.Lock()

    def encode(
        self, weights: Weights, fresh: StateSample, sample: StateSample, budget_bytes: float = math.inf
    ) -> tuple[EncodedVersion, Divergences]:
        """Moves the replica towards `weights`, in the directions that matter on `sample`.

        If it raises, nothing has changed.
        """
        coder, rate = self._coder, copy.copy(self._rate)
        aim = coder.aim(weights, sample)
        previous = coder.forward(self._previous, fresh).outputs
        # The first update has none before it, and stands in for that one.
        update_kl, replica_kl = (
            coder.kl(previous, coder.forward(other, fresh).outputs, fresh.masks)
            for other in (self._earlier or aim.weights, as_tensors(self.replica))
        )
        rate.observe(update_kl, replica_kl)

        rounds = keyframes.roundings(self.replica) if self._keyframer.due else []
        drafts = coder.drafts(aim, self.replica, rate.caution, rounds)
        draft = rate.choose(drafts, budget_bytes) if aim.felt else drafts(rate.coarseness)
        if not math.isfinite(update_kl + replica_kl + draft.kl):
            raise DivergedError("the updated policy gives numbers that are not finite")

        keyframe = None
        if self._keyframer.due:
            base, rest = edits.apply(self.replica, rounds), draft.edits[len(rounds) :]
            keyframe = self._keyframer.make(base, rounds, rest)
        self._keyframer.count(len(draft.data))
        self.replica, self._rate = draft.replica, rate
        self._earlier, self._previous = self._previous, aim.weights
        encode_detour: DetourEncoder = partial(self._encode_detour, aim, rate.caution, rate.coarseness)
        encoded = EncodedVersion(draft.data, draft.replica, keyframe, encode_detour if aim.felt else None)
        return encoded, Divergences(update_kl, replica_kl, draft.kl)

    def state(self) -> Weights:
        earlier = {f"earlier.{name}": tensor for name, tensor in (self._earlier or {}).items()}
        return earlier | {"rate": torch.tensor(self._rate.state(), dtype=torch.float64)}

    def restore(self, state: Weights, *, at_its_version: bool) -> None:
        """If the stream has gone on since, the replica's distance from the learner is no delta's fault."""
        self._rate.restore(state["rate"].tolist(), judge_last=at_its_version)
        if len(state) > 1:
            self._earlier = {name: state[f"earlier.{name}"] for name in self._previous}

    def _encode_detour(
        self, aim: Aim, caution: float, coarseness: float, replica: Replica, budget_bytes: float
    ) -> EncodedVersion:
        with self._detour_lock:
            drafts = self._detour_coder.drafts(aim, replica, caution)
            draft = squeezed(drafts, drafts(2 * coarseness), 2 * coarseness, budget_bytes, math.inf)
        return EncodedVersion(draft.data, draft.replica)
