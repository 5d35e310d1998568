"""Which lesson a policy is in, and whether it has passed it."""

import logging
from collections.abc import Sequence
from statistics import fmean

from rl_server import status
from rl_server.config.lessons import Lesson
from rl_server.storage.counters import Counters, LessonChange
from rl_shared.errors import InputError
from rl_shared.protocol import messages
from rl_shared.protocol.messages import Outcome

_log = logging.getLogger(__name__)

_MAX_CHANGES = 256


class Curriculum:
    """One run's place among its lessons, of which there may be none. The event loop owns it."""

    def __init__(self, policy_name: str, lessons: Sequence[Lesson], stored: Counters) -> None:
        self._policy_name, self._lessons = policy_name, lessons
        self._missing_metrics: set[str] = set()
        self.number = min(stored.lesson, len(lessons) or stored.lesson)
        """From 1. A start without lessons leaves it as it was."""
        self.changes = stored.lesson_changes
        self.message = self._message()
        """What games are told, or None if there are no lessons."""

    @property
    def lesson(self) -> int | None:
        return self.number if self._lessons else None

    @property
    def is_at_end(self) -> bool:
        return self.number >= len(self._lessons)

    def is_passed(self, latest: Sequence[Outcome]) -> bool:
        """Whether another lesson should begin, given the latest training episodes."""
        if self.is_at_end:
            return False
        lesson = self._lessons[self.number - 1]
        played = [each for each in latest if each.lesson == self.number][-lesson.episodes :]
        if len(played) < lesson.episodes:
            return False
        for name, (low, high) in lesson.metrics.items():
            values = [each.metrics[name] for each in played if name in each.metrics]
            if not values and name not in self._missing_metrics:
                self._missing_metrics.add(name)
                given = ", ".join(map(repr, played[-1].metrics)) or "none"
                message = "Policy %r: lesson %d waits for the metric %r, but the game reports %s."
                _log.warning(message, self._policy_name, self.number, name, given)
            if not (values and low <= fmean(values) <= high):
                return False
        return lesson.return_mean is None or fmean(each.total for each in played) >= lesson.return_mean

    def go_to(self, change: LessonChange) -> None:
        if not 1 <= change.lesson <= len(self._lessons):
            have = f"lessons 1 to {len(self._lessons)}" if self._lessons else "no curriculum in its settings"
            raise InputError(f"there is no lesson {change.lesson}: the policy has {have}")
        self.number, self.changes = change.lesson, (*self.changes, change)[-_MAX_CHANGES:]
        self.message = self._message()

    def status(self) -> status.Lesson | None:
        if not self._lessons:
            return None
        parameters = self._lessons[self.number - 1].parameters
        return status.Lesson(number=self.number, lessons=len(self._lessons), parameters=parameters)

    def _message(self) -> messages.Lesson | None:
        return self._lessons[self.number - 1].message(self.number) if self._lessons else None
