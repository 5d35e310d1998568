"""Finds what limits a policy's training, by sampling what the learner and the clients are waiting for."""

from collections import Counter, deque
from typing import NamedTuple, Protocol

from rl_server.status import LimitedBy, Trouble

SAMPLE_EVERY_S = 0.5
_SAMPLES = 60
_GIVES_NO_STEPS = "silent", "rejected"


class Bottleneck(NamedTuple):
    """The limit on training, with a sentence for people. Any thread may read it."""

    limited_by: LimitedBy | None
    explanation: str


class MonitoredClient(Protocol):
    """A connected client, as the detector sees it on the event loop."""

    name: str

    def is_waiting_for_link(self) -> bool: ...

    def trouble(self) -> Trouble | None:
        """The client is sampled with each call, so call it regularly."""


class BottleneckDetector:
    """The last half minute of samples for one policy. The event loop owns it."""

    def __init__(self) -> None:
        self.clients: set[MonitoredClient] = set()
        """Each connection adds its client when it joins, and removes it when it leaves."""
        self._troubles: dict[MonitoredClient, Trouble] = {}
        self._samples: deque[LimitedBy] = deque(maxlen=_SAMPLES)
        self._replaying = self._is_behind = False

    def sample(
        self, *, learner_busy: bool, paused: bool, replaying: bool = False, behind: bool = False
    ) -> None:
        """`behind` says that replay has no time for all the reuse that the settings allow."""
        self._replaying, self._is_behind = replaying, behind
        self._troubles = {each: trouble for each in self.clients if (trouble := each.trouble())}
        if paused:
            return
        # Weights stay in flight to a frozen game, but that says nothing about its link.
        if not (working := self._working()):
            self._samples.clear()
        elif learner_busy:
            self._samples.append("learner")
        else:
            waiting = sum(each.is_waiting_for_link() for each in working)
            self._samples.append("link" if 2 * waiting >= len(working) else "steps")

    def bottleneck(self) -> Bottleneck:
        if not self.clients:
            return Bottleneck("steps", "Waiting for steps: no game is connected.")
        if not self._working():
            return Bottleneck("steps", f"No game sends usable steps.{self._example(*_GIVES_NO_STEPS)}")
        if not self._samples:
            return Bottleneck("steps", "Waiting for steps from the games that have just joined.")
        counts = Counter(self._samples)
        # Games play while the learner trains, so it is the limit only when it hardly ever waits.
        busy = counts["learner"] / len(self._samples)
        if busy >= 0.8 and (self._is_behind or not self._replaying):
            advice = "More compute would help" + (", and so would more play." if self._replaying else ".")
            return Bottleneck(
                "learner", f"The learner is the limit: it is busy {busy:.0%} of the time. {advice}"
            )
        idle = f"the learner is idle {1 - busy:.0%} of the time"
        if counts["link"] > counts["steps"]:
            cause = self._example("upload_cap", "slow_download")
            return Bottleneck(
                "link", f"The link is the limit: {idle}, while weights or steps are on their way.{cause}"
            )
        advice = "so more or faster games would help, and more compute would not"
        if self._replaying and not self._is_behind:
            return Bottleneck("steps", f"Play is the limit: replay keeps up, {advice}.")
        return Bottleneck("steps", f"Waiting for steps: {idle}, {advice}.")

    def _working(self) -> set[MonitoredClient]:
        return self.clients - {
            each for each, trouble in self._troubles.items() if trouble.kind in _GIVES_NO_STEPS
        }

    def _example(self, *kinds: str) -> str:
        """Returns a sentence to append about one client with such trouble, if there is any."""
        troubled = [(each, self._troubles[each]) for each in self.clients & self._troubles.keys()]
        sentences = (
            f" {each.name!r}: {trouble.explanation}" for each, trouble in troubled if trouble.kind in kinds
        )
        return min(sentences, default="")
