"""Joins one policy's learner to its encoder. Every call here blocks, and runs on the training thread."""

import hashlib
import secrets
import time
from collections.abc import Sequence
from itertools import pairwise

import torch

from rl_server.learning import batches
from rl_server.learning.export import export_graph
from rl_server.learning.learner import Learner
from rl_server.learning.model import layer_sizes
from rl_server.run import Start, Update
from rl_server.settings import Settings
from rl_server.stream.encoder import Encoder, as_tensors
from rl_server.stream.sample import SAMPLE_SIZE, Sample
from rl_shared.errors import RefusedError
from rl_shared.fragment import Fragment
from rl_shared.messages import Model
from rl_shared.packing import compress
from rl_shared.replica import MAX_WEIGHTS
from rl_shared.spaces import Spaces, describe, width


class Trainer:
    def __init__(self, spaces: Spaces, settings: Settings, device: torch.device) -> None:
        _check_size(spaces, settings.model.hidden)
        seed = secrets.randbelow(1 << 31) if settings.seed is None else settings.seed
        weights_seed = hashlib.sha256(str(seed).encode()).digest()[:16]
        self.learner = Learner(spaces, settings, device, seed)
        actor = self.learner.module.actor
        self._encoder = Encoder(actor, settings.stream, weights_seed)
        self._steps = 0
        self._sample: Sample | None = None

        replica = self._encoder.replica
        self.learner.start_from(as_tensors(replica))
        graph = compress(export_graph(actor, spaces.observation.shape))
        self.start = Start(
            spaces,
            Model(describe(spaces.observation), describe(spaces.action), graph, replica.specs, weights_seed),
            replica,
            parameters=sum(parameter.numel() for parameter in actor.parameters()),
            device=str(self.learner.device),
        )

    def train(self, fragments: Sequence[Fragment]) -> Update:
        """Trains and encodes. If either raises, the learner is as it was before."""
        started, before = time.perf_counter(), self.learner.snapshot()
        self._steps += sum(fragment.steps for fragment in fragments)
        try:
            slots = batches.lay_out(fragments, self.learner.device)
            losses = self.learner.update(slots, self._steps)
            trained = time.perf_counter()
            sample = Sample(*batches.pick_states(slots, SAMPLE_SIZE)).filled_from(self._sample)
            encoded = self._encoder.encode(self.learner.module.actor.state_dict(), sample)
        except Exception:
            self.learner.restore(before)
            raise
        self._sample = sample
        metrics = {
            "update_kl": encoded.update_kl,
            "replica_kl": encoded.replica_kl,
            "train_s": trained - started,
            "encode_s": time.perf_counter() - trained,
        }
        return Update(encoded.data, encoded.replica, losses | metrics)


def _check_size(spaces: Spaces, hidden: Sequence[int]) -> None:
    weights = sum((inputs + 1) * outputs for inputs, outputs in pairwise(layer_sizes(spaces, hidden)))
    weights += 2 * width(spaces.observation) + width(spaces.action)  # The normaliser, and at most a log-std.
    if weights > MAX_WEIGHTS:
        reason = f"these spaces need {weights:,} weights, past the limit of {MAX_WEIGHTS:,}"
        raise RefusedError("policy", f"{reason}: shrink the observation, or model.hidden on the server")
