"""One learner process. Each job brings the whole state with it, so a worker can be replaced at any time."""

import os
import socket
from collections.abc import Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple
from uuid import UUID

import torch
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from torch import Tensor

from rl_server import status
from rl_server.config.settings import Settings
from rl_server.training.algo.imitation import demonstration_batch
from rl_server.training.algo.learner import Algorithm, Learner
from rl_server.training.algo.rollout_batch import RolloutBatch
from rl_server.training.devices import limit_threads
from rl_server.training.model.actor_critic import DivergedError, check_on_device
from rl_server.training.model.custom import Factory
from rl_shared.packing import Array
from rl_shared.rollouts.fragment import Fragment
from rl_shared.spaces.layout import Spaces

_POLL_S = 0.5


class Job(NamedTuple):
    """One update with all that it needs, which the training thread sends to every worker."""

    learner_id: UUID
    """Identifies the policy, so that a worker builds its networks only once."""
    spaces: Spaces
    settings: Settings
    factory: Factory | None
    seed: int
    algorithm: Algorithm
    state: dict[str, Array]
    fragments: Sequence[Fragment]
    steps_before: int
    demonstrations: Sequence[Fragment]
    imitation_weight: float
    live_ids: frozenset[UUID]
    """The policies that still exist. A worker frees the networks of any other."""


class JobResult(NamedTuple):
    """A worker's answer to the training thread. Only rank 0 fills in `state` and `rows`, which all share."""

    metrics: dict[str, float]
    state: dict[str, Array]
    rows: dict[str, Array]


class Progress(NamedTuple):
    """A worker's answer when the training thread polls it."""

    forward_passes: int
    """Counted since the process began. It stands still if the worker hangs."""
    result: JobResult | DivergedError | None
    """None while the job is running."""


class LearnerWorker(TorchLearner):
    """The Ray actor that RLlib's LearnerGroup starts. It has a `Learner` for each policy, all on its device.

    Jobs run on a second thread, so that the actor's main thread can answer `progress` meanwhile.
    """

    def build(self) -> None:
        # Ray shows each process only its own GPU.
        self._device = torch.device("cuda", 0) if self.config.num_gpus_per_learner else torch.device("cpu")
        self.learners: dict[UUID, Learner] = {}
        self._forward_passes = 0
        self._thread = futures.ThreadPoolExecutor(1)

    def compute_loss_for_module(self, **_: Any) -> None:
        raise NotImplementedError("each policy's own learner does this")

    def describe(self) -> status.Learner:
        name = torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else "cpu"
        return status.Learner(host=socket.gethostname(), pid=os.getpid(), device=name)

    def begin(self, job: Job) -> None:
        self._job = self._thread.submit(self._train, job)

    def progress(self) -> Progress:
        """Waits briefly for the job to end, and raises whatever it raised."""
        done, _ = futures.wait([self._job], _POLL_S)
        return Progress(self._forward_passes, self._job.result() if done else None)

    def _train(self, job: Job) -> JobResult | DivergedError:
        learner = self._learner_for(job)
        learner.restore(to_tensors(job.state, torch.device("cpu")))
        rollout = RolloutBatch(job.fragments, job.spaces, self._device)
        demonstrations = demonstration_batch(job.demonstrations, learner) if job.demonstrations else None
        try:
            result = job.algorithm(learner, rollout, job.steps_before, demonstrations, job.imitation_weight)
        except DivergedError as error:  # The batch is at fault, so the workers need not be replaced.
            return error
        if learner.rank:
            return JobResult(result.metrics, {}, {})
        return JobResult(result.metrics, to_arrays(learner.snapshot()), to_arrays(result.rows._asdict()))

    def _learner_for(self, job: Job) -> Learner:
        self.learners = {key: each for key, each in self.learners.items() if key in job.live_ids}
        if job.learner_id not in self.learners:
            limit_threads(job.settings.threads)
            place = self._learner_index, self.config.num_learners
            learner = Learner(job.spaces, job.settings, job.factory, self._device, job.seed, *place)
            actor = learner.module.actor
            check_on_device(actor, learner.module.critic)  # The server itself may have no GPU to check on.
            actor.network.register_forward_pre_hook(self._count_pass)
            self.learners[job.learner_id] = learner
        return self.learners[job.learner_id]

    def _count_pass(self, *_: object) -> None:
        self._forward_passes += 1


def to_arrays(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    """State travels as arrays, because a tensor would need its device to exist on the receiving machine."""
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def to_tensors(arrays: Mapping[str, Array], device: torch.device) -> dict[str, Tensor]:
    return {name: torch.tensor(array, device=device) for name, array in arrays.items()}
