"""One policy in training, as the event loop sees it.

part       what it holds                             who writes it
stream     the published versions                    the training loop
intake     waiting steps, cursors, demonstrations    connections put steps in, the training loop takes them
replay     stored play, and when to learn from it    the training loop, its thread and the replay writer
stats      scores, losses, the bottleneck            connections, the training loop and the exporter
league     past versions and their ratings           connections and the training loop
curriculum the lesson                                connections
progress   paused, finished, the warm start          the training loop
health     the present faults                        each background task, for its own work
"""

import logging
import math
import secrets
from dataclasses import replace

from rl_server import status
from rl_server.config.settings import Settings
from rl_server.replay.replay import Replay
from rl_server.replay.store import ReplayStore
from rl_server.runs import outliers
from rl_server.runs.bottleneck import Bottleneck
from rl_server.runs.curriculum import Curriculum
from rl_server.runs.health import HealthMonitor
from rl_server.runs.inbox import Inbox
from rl_server.runs.intake import Intake, UploadCursors
from rl_server.runs.league import League
from rl_server.runs.progress import Progress
from rl_server.runs.replay_writer import ReplayWriter
from rl_server.runs.scores import VersionSteps
from rl_server.runs.stats import Statistics
from rl_server.storage.backlog import Backlog
from rl_server.storage.counters import Counters, LessonChange
from rl_server.storage.demonstrations import Demonstrations
from rl_server.storage.journal import JournalState
from rl_server.stream.history import History
from rl_server.stream.weight_stream import WeightStream
from rl_server.training.interface import PolicyInfo, UpdateResult
from rl_shared.protocol.messages import MATCH, TRAINING, Outcome

_log = logging.getLogger(__name__)

_MAX_QUEUE_STEPS, _MAX_QUEUE_BYTES = 1 << 16, 128 << 20
"""The most late steps that the inbox holds, and the most that a batch grows to. Clients keep the rest."""


class Run:
    """Holds a run's parts, and does the few things that span several of them. The event loop owns it."""

    def __init__(
        self,
        name: str,
        policy: PolicyInfo,
        settings: Settings,
        demonstrations: Demonstrations,
        earlier: JournalState | Counters | None = None,
        backlog: Backlog | None = None,
        store: ReplayStore | None = None,
    ) -> None:
        """Given a journal, that run goes on. Given only counters, a new run counts its steps on from them.

        Without a `store` there is no replay.
        """
        if not isinstance(earlier, JournalState):
            history = History(policy.replica, policy.model.seed, policy.keyframe)
            counters = replace(earlier or Counters(), steps_by_version={})  # Versions count from 0 again.
            earlier = JournalState(secrets.token_bytes(8), policy.model, history, counters, [])
        self.name, self.id, self.policy, self.settings = name, earlier.run, policy, settings

        self.health = HealthMonitor(name)
        fitting_steps = min(_MAX_QUEUE_STEPS, _MAX_QUEUE_BYTES // policy.step_bytes)
        self.replay, replay_writer, late_capacity = None, None, 0
        if store is not None:
            self.replay = Replay(store, settings, policy.spaces, policy.model.memory)
            replay_writer = ReplayWriter(store, self.health)
            late_capacity = fitting_steps
        train = settings.train
        max_batch_steps = 0 if "batch_size" in train.model_fields_set else fitting_steps
        inbox = Inbox(train.batch_size, train.max_lag, earlier.history, late_capacity, max_batch_steps)
        inbox.restore(earlier.counters, backlog or Backlog())
        self.stream = WeightStream(earlier.history)
        self.intake = Intake(inbox, UploadCursors(earlier.cursors), demonstrations, replay_writer)
        self.stats = Statistics(name, earlier.counters, settings.evaluation.episodes)
        self.version_steps = VersionSteps(
            earlier.counters.steps_by_version, self.stream.version, inbox.trained
        )
        self.progress = Progress(settings.stop, earlier.counters)
        self.league = League(settings.league, earlier.history)
        self.curriculum = Curriculum(name, settings.curriculum, earlier.counters)
        self._undone_steps, self.left_version = earlier.counters.undone, earlier.counters.left_version
        self._check_stop()
        self.journalled = self.counters()
        """The counters that a crash would leave. A disk thread replaces them after each journal entry."""

    def publish(self, update: UpdateResult, now: float) -> None:
        """Ends the update that is under way, and makes its result the newest version."""
        self.intake.inbox.finish(succeeded=True)
        self.stream.publish(update.encoded, now)
        self.version_steps.add(self.stream.version, self.intake.inbox.trained, self.stream.history.oldest)
        # JSON has no NaN, which is what a figure such as the explained variance is when it is undefined.
        self.stats.last_update = {key: value for key, value in update.metrics.items() if math.isfinite(value)}
        self.stats.replayed += update.replayed
        self.stats.outliers.add(update.metrics, now)
        self.league.note_version(self.intake.inbox.trained)
        self._check_stop()

    def publish_rollback(self, update: UpdateResult, now: float) -> None:
        self.league.note_rollback()
        self._judge_returns_anew()
        self.publish(update, now)

    def add_outcome(self, outcome: Outcome) -> None:
        if outcome.kind == MATCH:
            self.league.add_result(outcome.version, outcome.total)
            return
        self.stats.add_outcome(outcome, self.stream.version, self.curriculum.lesson)
        if outcome.kind == TRAINING and self.curriculum.is_passed(self.stats.training.latest):
            self.begin_lesson(self.curriculum.number + 1)

    def begin_lesson(self, number: int) -> None:
        """Raises `InputError` if there is no such lesson."""
        steps = self.intake.inbox.trained
        self.curriculum.go_to(LessonChange(number, steps, self.stats.play_s / 3600))
        self.stats.begin_lesson()
        self._judge_returns_anew()
        _log.info("Policy %r begins lesson %d, at %s steps.", self.name, number, f"{steps:,}")

    def sample_bottleneck(self) -> None:
        inbox = self.intake.inbox
        busy = inbox.training or not inbox.room
        self.stats.detector.sample(
            learner_busy=busy,
            paused=self.progress.paused,
            replaying=inbox.is_replaying,
            behind=bool(self.replay and self.replay.schedule.is_behind),
        )

    def counters(self) -> Counters:
        """Returns what the journal and a checkpoint store about this moment."""
        inbox = self.intake.inbox
        return Counters(
            received=inbox.received,
            trained=inbox.trained,
            undone=self._undone_steps,
            dropped=dict(inbox.dropped),
            cloned=self.progress.cloned_steps,
            scores=self.stats.counters(),
            reached=self.progress.reached_return,
            outliers=dict(self.stats.outliers.totals),
            steps_by_version=self.version_steps.counters(),
            replayed=self.stats.replayed,
            play_s=self.stats.play_s,
            left_version=self.left_version,
            lesson=self.curriculum.number,
            lesson_changes=self.curriculum.changes,
        )

    def counters_after(self, update: UpdateResult) -> Counters:
        """Returns the counters as they will be once the update that is under way is published."""
        counters = self.counters()
        trained = counters.trained + self.intake.inbox.training_steps
        return replace(
            counters,
            trained=trained,
            replayed=counters.replayed + update.replayed,
            outliers=dict(self.stats.outliers.totals_with(update.metrics)),
            steps_by_version=counters.steps_by_version | {str(self.stream.version + 1): trained},
        )

    def status(self) -> status.Policy:
        inbox, stats, lags = self.intake.inbox, self.stats, self.intake.inbox.lags
        demonstrations, (state, bottleneck) = self.intake.demonstrations, self._state()
        return status.Policy(
            version=self.stream.version,
            state=state,
            limited_by=bottleneck.limited_by,
            explanation=bottleneck.explanation,
            paused=self.progress.paused,
            error=self.health.error,
            device=self.policy.device,
            parameters=self.policy.parameters,
            weights_bytes=4 * self.policy.parameters,
            episodes=stats.training.episodes,
            return_mean=stats.training.return_mean,
            recent_return_mean=stats.training.recent_mean,
            play_hours=stats.play_s / 3600,
            metrics=stats.training.metric_means,
            evaluation_episodes=stats.evaluation.episodes,
            evaluation_return_mean=stats.evaluation.return_mean,
            evaluation_metrics=stats.evaluation.metric_means,
            evaluation_steps=stats.evaluation.steps,
            best=stats.best,
            rating=self.league.rating,
            lesson=self.curriculum.status(),
            run=self.id.hex(),
            demonstration_episodes=stats.demonstration.episodes,
            demonstration_return_mean=stats.demonstration.return_mean,
            demonstration_metrics=stats.demonstration.metric_means,
            demonstration_steps=demonstrations.steps,
            demonstration_steps_damaged=sum(demonstrations.damaged_rows.values()),
            demonstration_files_damaged=len(demonstrations.damaged_files),
            steps_received=inbox.received,
            steps_trained=inbox.trained,
            steps_queued=inbox.queued,
            steps_dropped=dict(inbox.dropped),
            steps_replayed=stats.replayed,
            reuse=stats.replayed / inbox.trained if inbox.trained else None,
            replaying=inbox.is_replaying,
            steps_stored=self.replay.store.steps if self.replay else 0,
            stored_bytes=self.replay.store.size if self.replay else 0,
            batch_size=inbox.batch_steps,
            steps_wanted=inbox.room,
            lag_mean=sum(lag * steps for lag, steps in lags.items()) / lags.total() if lags else None,
            lag_max=max(lags, default=None),
            update_bytes=self.stream.last_delta_bytes,
            update_bytes_mean=self.stream.mean_delta_bytes,
            last_update=stats.last_update,
            observation_outliers=stats.outliers.totals[outliers.OBSERVATIONS],
            reward_outliers=stats.outliers.totals[outliers.REWARDS],
        )

    def _state(self) -> tuple[str, Bottleneck]:
        inbox, finished = self.intake.inbox, self.progress.finished
        if finished:
            return f"finished: {finished}", Bottleneck(None, f"Finished: {finished}.")
        if self.progress.paused:
            return "paused", Bottleneck(None, "Training is paused.")
        state = "training" if inbox.training else f"waiting for {self._steps_awaited()}"
        if not self.health.state.can_train:
            return state, Bottleneck(None, "Training cannot go on; the error has the cause.")
        return state, self.stats.detector.bottleneck()

    def _steps_awaited(self) -> str:
        inbox = self.intake.inbox
        if self.replay and (lacking := self.replay.schedule.steps_lacking(inbox.queued)):
            return f"{min(lacking, inbox.room)} more steps"
        return "more steps" if inbox.is_replaying else f"{inbox.room} more steps"

    def _judge_returns_anew(self) -> None:
        """The returns so far no longer describe the policy, so neither does a stop that they have caused."""
        self.stats.training.latest.clear()
        self.progress.finished = self.progress.reached_return = None
        self.intake.inbox.closed = False
        self._check_stop()

    def _check_stop(self) -> None:
        trained, has_lessons_left = self.intake.inbox.trained, not self.curriculum.is_at_end
        self.progress.check_stop(trained, self.stats.training, has_lessons_left=has_lessons_left)
        if self.progress.finished:
            self.intake.inbox.close()
