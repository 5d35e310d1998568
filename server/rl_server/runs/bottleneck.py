"""What limits a policy's training, judged by where the last half minute went."""

from collections import Counter, deque
from collections.abc import Collection
from typing import Literal, NamedTuple

LOOK_EVERY_S = 0.5
_LOOKS = 60

Limit = Literal["learner", "link", "steps"]


class Verdict(NamedTuple):
    limited_by: Limit | None
    sentence: str


class Bottleneck:
    def __init__(self) -> None:
        self._looks: deque[Limit] = deque(maxlen=_LOOKS)

    def look(self, *, learner_busy: bool, held_up: Collection[bool]) -> None:
        """`held_up` says, for each client, whether it is waiting for its link."""
        if not held_up:
            self._looks.clear()
        elif learner_busy:
            self._looks.append("learner")
        else:
            self._looks.append("link" if 2 * sum(held_up) >= len(held_up) else "steps")

    def verdict(self, clients: int) -> Verdict:
        if not clients:
            return Verdict("steps", "Waiting for steps: no game is connected.")
        if not self._looks:
            return Verdict("steps", "Waiting for steps from the games that have just joined.")
        counts, looks = Counter(self._looks), len(self._looks)
        # Games play while the learner trains, so it is the limit only when it hardly ever waits.
        if (busy := counts["learner"] / looks) >= 0.8:
            return Verdict("learner", f"The learner is the limit: it is busy {busy:.0%} of the time.")
        waits = f"the learner is idle {1 - busy:.0%} of the time"
        if counts["link"] > counts["steps"]:
            return Verdict(
                "link", f"The link is the limit: {waits}, while weights or steps are on their way."
            )
        return Verdict("steps", f"Waiting for steps: {waits}, so more or faster games would help.")
