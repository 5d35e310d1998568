"""Data-parallel training, by the processes of one RLlib LearnerGroup.

The server's own `Learner` holds each policy's state between updates, so checkpoints know nothing of the team,
and a lost rank costs only time: the group is replaced, and the update is done again.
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

import ray
from ray.exceptions import RayError, RayTaskError
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.learner.learner_group import LearnerGroup
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.util.placement_group import placement_group, remove_placement_group

from rl_server.config.settings import Settings
from rl_server.training.algo.learner import Learner
from rl_server.training.algo.rollout_batch import RolloutBatch, Rows
from rl_server.training.model.actor_critic import DivergedError
from rl_server.training.parallel.cluster import Cluster, connected
from rl_server.training.parallel.worker import Done, Job, LearnerWorker, Progress, to_arrays, to_tensors
from rl_shared.errors import Error

_log = logging.getLogger(__name__)

_START_S = 120.0
_HUNG_AFTER_S = 60.0

Stir = Callable[[], None]
"""Called about once a second while the team is at work. It may raise, to give up."""


class LearnerGroupError(Error):
    """A learner process failed, hung or could not start."""


class DistributedLearner:
    def __init__(self, size: int, cluster: Cluster) -> None:
        self.members: list[dict[str, object]] = []
        """Where each rank runs. Any thread may read it."""
        self._size, self._cluster = size, cluster
        self._group: Any = None
        self._places: Any = None

    def update(
        self,
        learner: Learner,
        stir: Stir,
        slots: RolloutBatch,
        steps_before: int,
        demonstrations: RolloutBatch | None = None,
        imitation_weight: float = 0.0,
    ) -> dict[str, float]:
        """In place of `learner.update`."""
        public = learner.settings.model_copy(update={"token": None})
        spec = learner.spaces, public, learner.factory, learner.seed
        imitation = demonstrations.sources if demonstrations else (), imitation_weight
        job = Job(learner.id, *spec, to_arrays(learner.snapshot()), slots.sources, steps_before, *imitation)
        try:
            results = self._attempt(job, stir)
        except LearnerGroupError as error:
            _log.warning("Replacing the learners, and doing the update again: %s", error)
            results = self._attempt(job, stir)
        first = results[0]
        learner.restore(to_tensors(first.state, learner.device))
        learner.rows = Rows(**to_tensors(first.rows, learner.device))
        return {name: statistics.fmean(each.figures[name] for each in results) for name in first.figures}

    def ask(self, question: Callable[[LearnerWorker], Any]) -> list[Any]:
        """Each rank's answer, in their order."""
        answers = list(self._group.foreach_learner(question, timeout_seconds=_HUNG_AFTER_S))
        for answer in answers:
            if not answer.ok:
                raise LearnerGroupError(f"a learner failed: {_cause(answer.get())}")
        if len(answers) < self._size:
            raise LearnerGroupError(f"a learner has not answered for {_HUNG_AFTER_S:.0f} s")
        return [answer.get() for answer in sorted(answers, key=lambda each: each.actor_id)]

    def assemble(self, stir: Stir = lambda: None) -> None:
        resource = {"GPU": 1} if self._cluster.on_gpus else {"CPU": 1}
        config = AlgorithmConfig().learners(
            learner_class=LearnerWorker,
            num_learners=self._size,
            num_cpus_per_learner=resource.get("CPU", 0),
            num_gpus_per_learner=resource.get("GPU", 0),
        )
        self._places = placement_group(self._size * [resource])
        try:
            with self._watched(stir, _START_S), self._cluster.meeting():
                ray.get(self._places.ready())
                self._group = LearnerGroup(
                    config=config, module_spec=RLModuleSpec(), placement_group=self._places
                )
        except (RayError, ValueError) as error:
            advice = "Ray may have no room for them, or a node may lack this package"
            raise LearnerGroupError(f"the learners did not start. {advice}: {_cause(error)}") from error
        self.members = self.ask(LearnerWorker.whereabouts)

    def dismiss(self) -> None:
        """Kills the ranks. RLlib would ask them politely, and wait for a hung one."""
        if self._group is not None:
            self._group._is_shut_down = True
        if self._places is not None:
            remove_placement_group(self._places)
        self._group, self._places, self.members = None, None, []

    def _attempt(self, job: Job, stir: Stir) -> list[Done]:
        try:
            if self._group is None:
                self.assemble(stir)
            with self._watched(stir):
                stored = ray.put(job)
                self.ask(lambda rank: rank.begin(ray.get(stored)))
                results = self._await()
        except BaseException:
            self.dismiss()  # The others may be waiting for the one that failed.
            stir()
            raise
        for each in results:
            if isinstance(each, DivergedError):
                raise each
        return [each for each in results if isinstance(each, Done)]

    def _await(self) -> list[Done | DivergedError]:
        passes, moved_at = -1, time.monotonic()
        while True:
            progress: list[Progress] = self.ask(methodcaller("progress"))
            if len(results := [each.result for each in progress if each.result is not None]) == self._size:
                return results
            # Ranks meet at every minibatch, so one that hangs soon stops them all.
            if passes != (passes := sum(each.passes for each in progress)):
                moved_at = time.monotonic()
            elif time.monotonic() - moved_at > _HUNG_AFTER_S:
                raise LearnerGroupError(f"the learners have stood still for {_HUNG_AFTER_S:.0f} s")

    @contextlib.contextmanager
    def _watched(self, stir: Stir, limit_s: float = math.inf) -> Iterator[None]:
        """Nothing can interrupt a wait for Ray, but taking the group's places away makes it raise."""
        over, places, deadline = threading.Event(), self._places, time.monotonic() + limit_s

        def watch() -> None:
            with contextlib.suppress(Error):
                while not over.wait(0.5) and time.monotonic() < deadline:
                    stir()
            if not over.is_set():
                remove_placement_group(places)

        threading.Thread(target=watch, name="team watch", daemon=True).start()
        try:
            yield
        finally:
            over.set()


@contextlib.contextmanager
def hired(settings: Settings, *, has_gpu: bool) -> Iterator[DistributedLearner]:
    with connected(settings, has_gpu=has_gpu) as cluster:
        group = DistributedLearner(settings.learners, cluster)
        try:
            group.assemble()
            yield group
        finally:
            group.dismiss()


def _cause(error: BaseException) -> str:
    inner = error.cause if isinstance(error, RayTaskError) else error
    return f"{type(inner).__name__}: {str(inner).strip().partition(chr(10))[0]}"
