"""Runs each update on the worker processes of one RLlib LearnerGroup, which average their gradients.

The server's own `Learner` holds each policy's state between updates. So checkpoints do not depend on the
number of workers, and a lost worker costs only time: the group is replaced, and the update is done again.
"""

import contextlib
import logging
import math
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import Any
from uuid import UUID
from weakref import WeakValueDictionary

import ray
from ray.exceptions import RayError, RayTaskError
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.util.placement_group import placement_group, remove_placement_group

from rl_server import status
from rl_server.config.settings import Settings
from rl_server.training.algo.learner import Algorithm, Learner, TrainResult
from rl_server.training.algo.rollout_batch import RolloutBatch, Rows
from rl_server.training.model.actor_critic import DivergedError
from rl_server.training.parallel import cluster
from rl_server.training.parallel.worker import Job, JobResult, LearnerWorker, Progress, to_arrays, to_tensors
from rl_server.training.turns import Turns
from rl_shared.errors import Error

_log = logging.getLogger(__name__)

_START_S = 120.0
_HUNG_AFTER_S = 60.0

Heartbeat = Callable[[], None]
"""Called twice a second while the workers are busy. It may raise an `Error` to abandon the update."""


class LearnerGroupError(Error):
    """A learner process failed, hung or could not start."""


class DistributedLearner:
    """Starts, watches and replaces the workers, which run one update of any policy at a time."""

    def __init__(self, size: int, *, on_gpus: bool) -> None:
        self.workers: list[status.Learner] = []
        """Where each worker runs, by rank. Any thread may read it."""
        self._size, self._on_gpus = size, on_gpus
        self._group: Any = None
        self._placement: Any = None
        self._turns = Turns()
        self._learners: WeakValueDictionary[UUID, Learner] = WeakValueDictionary()

    def update(
        self,
        heartbeat: Heartbeat,
        algorithm: Algorithm,
        learner: Learner,
        rollout: RolloutBatch,
        steps_before: int,
        demonstrations: RolloutBatch | None = None,
        imitation_weight: float = 0.0,
    ) -> TrainResult:
        """Runs the algorithm on the workers, and copies the new state into `learner`."""
        self._learners[learner.id] = learner
        job = Job(
            learner_id=learner.id,
            spaces=learner.spaces,
            settings=learner.settings.model_copy(update={"token": None}),
            factory=learner.factory,
            seed=learner.seed,
            algorithm=algorithm,
            state=to_arrays(learner.snapshot()),
            fragments=rollout.fragments,
            steps_before=steps_before,
            demonstrations=demonstrations.fragments if demonstrations else (),
            imitation_weight=imitation_weight,
            live_ids=frozenset(self._learners.copy()),
        )
        with self._turns.taken():
            heartbeat()  # The server may have begun to stop while this update waited.
            try:
                results = self._run(job, heartbeat)
            except LearnerGroupError as error:
                _log.warning("Replacing the learners, and doing the update again: %s", error)
                results = self._run(job, heartbeat)
        first = results[0]
        learner.restore(to_tensors(first.state, learner.device))
        metrics = {name: statistics.fmean(each.metrics[name] for each in results) for name in first.metrics}
        return TrainResult(metrics, Rows(**to_tensors(first.rows, learner.device)))

    def call_workers(self, function: Callable[[LearnerWorker], Any]) -> list[Any]:
        """Calls the function in every worker, and returns the results by rank."""
        answers = list(self._group.foreach_learner(function, timeout_seconds=_HUNG_AFTER_S))
        for answer in answers:
            if not answer.ok:
                raise LearnerGroupError(f"a learner failed: {_cause(answer.get())}")
        if len(answers) < self._size:
            raise LearnerGroupError(f"a learner has not answered for {_HUNG_AFTER_S:.0f} s")
        return [answer.get() for answer in sorted(answers, key=lambda each: each.actor_id)]

    def start_workers(self, heartbeat: Heartbeat = lambda: None) -> None:
        resource = {"GPU": 1} if self._on_gpus else {"CPU": 1}
        config = AlgorithmConfig().learners(
            learner_class=LearnerWorker,
            num_learners=self._size,
            num_cpus_per_learner=resource.get("CPU", 0),
            num_gpus_per_learner=resource.get("GPU", 0),
        )
        self._placement = placement_group(self._size * [resource])
        try:
            with self._watchdog(heartbeat, _START_S):
                ray.get(self._placement.ready())
                self._group = LearnerGroup(
                    config=config, module_spec=RLModuleSpec(), placement_group=self._placement
                )
        except (RayError, ValueError) as error:
            advice = "Ray may have no room for them, or a node may lack this package"
            raise LearnerGroupError(f"the learners did not start. {advice}: {_cause(error)}") from error
        self.workers = self.call_workers(LearnerWorker.describe)

    def kill_workers(self) -> None:
        """Removes the workers' placement group. RLlib's own shutdown would wait for a hung worker."""
        if self._group is not None:
            self._group._is_shut_down = True
        if self._placement is not None:
            remove_placement_group(self._placement)
        self._group, self._placement, self.workers = None, None, []

    def _run(self, job: Job, heartbeat: Heartbeat) -> list[JobResult]:
        try:
            if self._group is None:
                self.start_workers(heartbeat)
            with self._watchdog(heartbeat):
                stored = ray.put(job)
                self.call_workers(lambda worker: worker.begin(ray.get(stored)))
                results = self._wait_for_results()
        except BaseException:
            self.kill_workers()  # The others may be waiting for the gradients of the one that failed.
            heartbeat()  # If the server is stopping, this raises that in place of Ray's error.
            raise
        for each in results:
            if isinstance(each, DivergedError):
                raise each
        return [each for each in results if isinstance(each, JobResult)]

    def _wait_for_results(self) -> list[JobResult | DivergedError]:
        passes, progressed_at = -1, time.monotonic()
        while True:
            progress: list[Progress] = self.call_workers(methodcaller("progress"))
            if len(results := [each.result for each in progress if each.result is not None]) == self._size:
                return results
            # The workers exchange gradients at every minibatch, so one that hangs soon stops them all.
            if passes != (passes := sum(each.forward_passes for each in progress)):
                progressed_at = time.monotonic()
            elif time.monotonic() - progressed_at > _HUNG_AFTER_S:
                raise LearnerGroupError(f"the learners have stood still for {_HUNG_AFTER_S:.0f} s")

    @contextlib.contextmanager
    def _watchdog(self, heartbeat: Heartbeat, timeout_s: float = math.inf) -> Iterator[None]:
        """Ends a wait for Ray when the heartbeat raises or the time is up.

        Such a wait cannot be interrupted, but it raises once the workers' placement group is removed.
        """
        finished, placement, deadline = threading.Event(), self._placement, time.monotonic() + timeout_s

        def watch() -> None:
            with contextlib.suppress(Error):
                while not finished.wait(0.5) and time.monotonic() < deadline:
                    heartbeat()
            if not finished.is_set():
                remove_placement_group(placement)

        threading.Thread(target=watch, name="learner watchdog", daemon=True).start()
        try:
            yield
        finally:
            finished.set()


@contextlib.contextmanager
def start_learners(settings: Settings, *, has_gpu: bool) -> Iterator[DistributedLearner]:
    """Connects to Ray and starts the workers. Leaving the context ends both."""
    with cluster.connect(settings, has_gpu=has_gpu) as on_gpus:
        learners = DistributedLearner(settings.learners, on_gpus=on_gpus)
        try:
            learners.start_workers()
            yield learners
        finally:
            learners.kill_workers()


def _cause(error: BaseException) -> str:
    inner = error.cause if isinstance(error, RayTaskError) else error
    return f"{type(inner).__name__}: {str(inner).strip().partition(chr(10))[0]}"
