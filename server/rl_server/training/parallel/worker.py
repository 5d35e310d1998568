"""One of several learner processes. It keeps nothing that matters: each job brings its whole state."""

import os
import socket
from collections.abc import Mapping, Sequence
from concurrent import futures
from typing import Any, NamedTuple
from uuid import UUID

import torch
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from torch import Tensor

from rl_server.config.settings import Settings
from rl_server.training.algo.learner import Learner
from rl_server.training.algo.rollout_batch import RolloutBatch
from rl_server.training.devices import limit_threads
from rl_server.training.model.actor_critic import DivergedError
from rl_server.training.model.bodies import Factory
from rl_shared.packing import Array
from rl_shared.rollouts.fragment import Fragment
from rl_shared.spaces.layout import Spaces

_POLL_S = 0.5


class Job(NamedTuple):
    policy: UUID
    """Tells one policy's jobs from another's."""
    spaces: Spaces
    settings: Settings
    factory: Factory | None
    seed: int
    state: dict[str, Array]
    fragments: Sequence[Fragment]
    steps_before: int
    demonstrations: Sequence[Fragment]
    imitation_weight: float


class Done(NamedTuple):
    figures: dict[str, float]
    state: dict[str, Array]
    rows: dict[str, Array]
    """This and `state` are the same on all ranks, so they are empty on all but the first."""


class Progress(NamedTuple):
    passes: int
    """Through a model, since the process began."""
    result: Done | DivergedError | None


class LearnerWorker(TorchLearner):
    """What the LearnerGroup starts. It holds an RLlib learner for each policy, so that they share its GPU."""

    def build(self) -> None:
        # Ray shows each process only its own GPU.
        self._device = torch.device("cuda", 0) if self.config.num_gpus_per_learner else torch.device("cpu")
        self.learners: dict[UUID, Learner] = {}
        self._passes = 0
        # Jobs run aside, so that this process can still say whether it is getting anywhere.
        self._thread = futures.ThreadPoolExecutor(1)

    def compute_loss_for_module(self, **_: Any) -> None:
        raise NotImplementedError("each policy's own learner does this")

    def whereabouts(self) -> dict[str, object]:
        name = torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else "cpu"
        return {"host": socket.gethostname(), "pid": os.getpid(), "device": name}

    def begin(self, job: Job) -> None:
        self._job = self._thread.submit(self._train, job)

    def progress(self) -> Progress:
        """Raises what the job raised."""
        done, _ = futures.wait([self._job], _POLL_S)
        return Progress(self._passes, self._job.result() if done else None)

    def _train(self, job: Job) -> Done | DivergedError:
        learner, rank = self._learner_for(job), self._learner_index
        learner.restore(to_tensors(job.state, torch.device("cpu")))
        slots = RolloutBatch(job.fragments, job.spaces, self._device)
        shown = RolloutBatch(job.demonstrations, job.spaces, self._device) if job.demonstrations else None
        try:
            figures = learner.update(slots, job.steps_before, shown, job.imitation_weight)
        except DivergedError as error:  # The batch is at fault, and the ranks are still in step.
            return error
        if rank:
            return Done(figures, {}, {})
        assert learner.rows is not None
        return Done(figures, to_arrays(learner.snapshot()), to_arrays(learner.rows._asdict()))

    def _learner_for(self, job: Job) -> Learner:
        if job.policy not in self.learners:
            limit_threads(job.settings.threads)
            place = self._learner_index, self.config.num_learners
            learner = Learner(job.spaces, job.settings, job.factory, self._device, job.seed, *place)
            learner.module.actor.network.register_forward_pre_hook(self._count_pass)
            self.learners[job.policy] = learner
        return self.learners[job.policy]

    def _count_pass(self, *_: object) -> None:
        self._passes += 1


def to_arrays(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    """A tensor would take its device along to a machine that may lack it."""
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def to_tensors(arrays: Mapping[str, Array], device: torch.device) -> dict[str, Tensor]:
    return {name: torch.tensor(array, device=device) for name, array in arrays.items()}
