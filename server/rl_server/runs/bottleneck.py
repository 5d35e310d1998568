"""Finds what limits a policy's training, by sampling what the learner and the clients are waiting for."""

from collections import Counter, deque
from typing import NamedTuple, Protocol

from rl_server.status import LimitedBy

SAMPLE_EVERY_S = 0.5
_SAMPLES = 60


class Bottleneck(NamedTuple):
    """The limit on training, with a sentence for people. Any thread may read it."""

    limited_by: LimitedBy | None
    explanation: str


class ClientSession(Protocol):
    """A connected client, as the detector sees it on the event loop."""

    def is_waiting_for_link(self) -> bool: ...


class BottleneckDetector:
    """The last half minute of samples for one policy. The event loop owns it."""

    def __init__(self) -> None:
        self.clients: set[ClientSession] = set()
        """Each session adds itself when it opens, and removes itself when it closes."""
        self._samples: deque[LimitedBy] = deque(maxlen=_SAMPLES)

    def sample(self, *, learner_busy: bool) -> None:
        if not self.clients:
            self._samples.clear()
        elif learner_busy:
            self._samples.append("learner")
        else:
            waiting = sum(each.is_waiting_for_link() for each in self.clients)
            self._samples.append("link" if 2 * waiting >= len(self.clients) else "steps")

    def bottleneck(self) -> Bottleneck:
        if not self.clients:
            return Bottleneck("steps", "Waiting for steps: no game is connected.")
        if not self._samples:
            return Bottleneck("steps", "Waiting for steps from the games that have just joined.")
        counts = Counter(self._samples)
        # Games play while the learner trains, so it is the limit only when it hardly ever waits.
        if (busy := counts["learner"] / len(self._samples)) >= 0.8:
            return Bottleneck("learner", f"The learner is the limit: it is busy {busy:.0%} of the time.")
        idle = f"the learner is idle {1 - busy:.0%} of the time"
        if counts["link"] > counts["steps"]:
            return Bottleneck(
                "link", f"The link is the limit: {idle}, while weights or steps are on their way."
            )
        return Bottleneck("steps", f"Waiting for steps: {idle}, so more or faster games would help.")
