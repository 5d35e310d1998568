"""Encodes each update of the actor as one delta, which all clients share.

The encoder uses error feedback, as a closed-loop video encoder does. It holds the same replica as the
clients, and codes the residual between that replica and the learner. Whatever one delta leaves out stays in
the residual for the next, so errors do not accumulate.

One update takes these steps:

1. `state_sample` provides recent states, on which the learner and the replica are compared.
2. `kfac` estimates the Fisher information of each weight matrix, which predicts the KL of any residual.
3. `coder` builds a candidate delta. `low_rank` approximates each matrix's residual by rank-one terms, and
   `matching_pursuit` quantises their factors to sparse integers.
4. `rate_control` sets the quantisation step size, and picks the candidate to send.
5. `keyframes` makes a keyframe when joining would otherwise cost too many bytes.
"""

import copy
import math
import threading
from functools import cache, partial
from typing import NamedTuple

import torch

from rl_server.stream.history import DetourEncoder, EncodedVersion
from rl_server.training.encoder import keyframes
from rl_server.training.encoder.coder import DeltaCoder, Target, Weights
from rl_server.training.encoder.first_version import FirstVersion, as_tensors, as_words
from rl_server.training.encoder.rate_control import RateControl, fit_to_budget
from rl_server.training.encoder.state_sample import StateSample
from rl_server.training.model.actor_critic import Actor, DivergedError
from rl_shared.weights import delta, edits
from rl_shared.weights.replica import Replica


class Divergences(NamedTuple):
    """The KLs that are reported as an update's metrics. Immutable, so any thread may read it.

    `update_kl` and `replica_kl` describe the previous update. They are measured on states of the new batch,
    which were held out from that update and from its delta.
    """

    update_kl: float
    """How far the learner moved. On the states that it trained on, a large model moves much further."""
    replica_kl: float
    """KL(learner, replica) after the previous delta."""
    fitted_kl: float
    """KL(learner, replica) after this delta, on the sample that the delta was fitted to."""


class Encoder:
    """The delta encoder of one run.

    The training thread owns it. Any thread may call the detour encoders that it returns, which share a second
    coder under a lock.
    """

    def __init__(self, actor: Actor, origin: FirstVersion, kl_fraction: float) -> None:
        """`actor` must hold the weights that the learner starts from."""
        self.replica = origin.replica
        self._coder = DeltaCoder(actor, self.replica.specs)
        self._rate = RateControl(kl_fraction)
        self._keyframer = origin.keyframer
        self._previous = {name: tensor.detach().clone() for name, tensor in actor.weights().items()}
        """The learner's weights at the newest encoded version."""
        self._before_previous: Weights | None = None
        """The learner's weights one version before `_previous`."""
        self._detour_coder, self._detour_lock = DeltaCoder(actor, self.replica.specs), threading.Lock()

    def encode(
        self, weights: Weights, held_out: StateSample, sample: StateSample, budget_bytes: float = math.inf
    ) -> tuple[EncodedVersion, Divergences]:
        """Encodes a delta that moves the replica towards `weights`, so as to lower the KL on `sample`.

        `held_out` has states of the newest batch alone, on which the previous update and delta are evaluated.
        If this method raises, the encoder is unchanged.
        """
        coder, rate = self._coder, copy.copy(self._rate)
        target = coder.make_target(weights, sample)
        previous = coder.forward(self._previous, held_out).outputs
        # At the first update there is no previous one to measure, so this update's own KL is used.
        update_kl, replica_kl = (
            coder.kl(previous, coder.forward(other, held_out).outputs, held_out.masks)
            for other in (self._before_previous or target.weights, as_tensors(self.replica))
        )
        rate.observe(update_kl, replica_kl)

        roundings = keyframes.rounding_edits(self.replica) if self._keyframer.due else []
        build = coder.candidate_builder(target, self.replica, rate.damping, roundings)
        chosen = rate.choose(build, budget_bytes) if target.fisher else build(rate.step_size)
        if not math.isfinite(update_kl + replica_kl + chosen.kl):
            raise DivergedError("the updated policy gives numbers that are not finite")

        keyframe = None
        if self._keyframer.due:
            rounded, rest = edits.apply(self.replica, roundings), chosen.edits[len(roundings) :]
            keyframe = self._keyframer.make(rounded, roundings, rest)
        self._keyframer.count_delta(len(chosen.data))
        self.replica, self._rate = chosen.replica, rate
        self._before_previous, self._previous = self._previous, target.weights
        detour: DetourEncoder = partial(self._encode_detour, target, rate.damping, rate.step_size)
        encoded = EncodedVersion(chosen.data, chosen.replica, keyframe, detour if target.fisher else None)
        return encoded, Divergences(update_kl, replica_kl, chosen.kl)

    def jump_to(self, weights: Weights) -> EncodedVersion:
        """Encodes exactly these weights, however far they are from the replica.

        That costs some three bytes a weight. So the next version gets a keyframe of the usual size.
        """
        specs = self.replica.specs
        replica = Replica(specs, tuple(as_words(weights[spec.name], spec) for spec in specs))
        previous = {name: tensor.detach().clone() for name, tensor in weights.items()}
        data = delta.encode(edits.between(self.replica, replica), specs)
        keyframe, self._keyframer.due = self._keyframer.make(replica, (), ()), True
        self.replica, self._previous, self._before_previous = replica, previous, None
        self._rate.restore(self._rate.state(), evaluate_last_delta=False)
        return EncodedVersion(data, replica, keyframe)

    def state(self) -> Weights:
        """Returns the tensors that a checkpoint stores for the encoder."""
        earlier = {f"earlier.{name}": tensor for name, tensor in (self._before_previous or {}).items()}
        return earlier | {"rate": torch.tensor(self._rate.state(), dtype=torch.float64)}

    def restore(self, state: Weights, *, checkpoint_is_current: bool) -> None:
        """Loads the result of `state`.

        `checkpoint_is_current` is false if the stream has newer versions than the checkpoint. The replica's
        distance from the learner is then not a coding error, so rate control must not react to it.
        """
        self._rate.restore(state["rate"].tolist(), evaluate_last_delta=checkpoint_is_current)
        if len(state) > 1:
            self._before_previous = {name: state[f"earlier.{name}"] for name in self._previous}

    def resumed_detours(self, sample: StateSample) -> DetourEncoder:
        """Returns a detour encoder for the version that a stored run goes on from, until its next update."""
        weights, damping, step_size = self._previous, self._rate.damping, self._rate.step_size

        @cache
        def target() -> Target:
            with self._detour_lock:
                return self._detour_coder.make_target(weights, sample)

        return lambda replica, budget_bytes: self._encode_detour(
            target(), damping, step_size, replica, budget_bytes
        )

    def _encode_detour(
        self, target: Target, damping: float, step_size: float, replica: Replica, budget_bytes: float
    ) -> EncodedVersion:
        """Moves one client's own replica towards the target, from twice the shared stream's step size up."""
        with self._detour_lock:
            build = self._detour_coder.candidate_builder(target, replica, damping)
            chosen = fit_to_budget(build, build(2 * step_size), 2 * step_size, budget_bytes, math.inf)
        return EncodedVersion(chosen.data, chosen.replica)
