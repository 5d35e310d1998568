"""The one thing that the game's threads and the link thread both write to.

Steps leave in the order they were made, and are skipped by age and version alone. What the learner gets is
thus a stretch of time, which favours neither short episodes nor long ones. Demonstrations wait apart, since
they never go stale.

The lock guards only these few containers. It is never held across I/O, encoding or inference.
"""

import threading
from collections import Counter, deque

from rl_client.buffer.steps import Step
from rl_shared.protocol.messages import Outcome

MAX_STEPS = 8192
MAX_BYTES = 64 << 20
MAX_OUTCOMES = 1024
MAX_DEMONSTRATION_BYTES = 256 << 20
_STEP_OBJECT_BYTES = 500

_REASONS = ("stale", "outbox_full", "no_policy", "unfinished", "closed")


class Outbox:
    def __init__(self) -> None:
        # Reentrant, because an abandoned episode may be collected, and count its last step, at any moment.
        self._lock = threading.RLock()
        self._steps: deque[Step] = deque()
        self._demonstrations: deque[Step] = deque()
        self._outcomes: deque[tuple[bytes | None, Outcome]] = deque(maxlen=MAX_OUTCOMES)
        self._dropped = Counter(dict.fromkeys(_REASONS, 0))
        self._run: bytes | None = None
        self._min_version = 0
        self.capacity = MAX_STEPS
        self.demonstrations_dropped = 0

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def demonstrations(self) -> int:
        return len(self._demonstrations)

    @property
    def has_outcomes(self) -> bool:
        return bool(self._outcomes)

    def put(self, step: Step) -> None:
        with self._lock:
            if step.choice.demonstrated:
                held = self.demonstrations * (len(step.next_observation) + _STEP_OBJECT_BYTES)
                if held < MAX_DEMONSTRATION_BYTES:
                    self._demonstrations.append(step)
                else:
                    self.demonstrations_dropped += 1
            elif not self._usable(step):
                self._dropped["stale" if step.choice.run else "no_policy"] += 1
            else:
                self._steps.append(step)
                if len(self._steps) > self.capacity:
                    self._steps.popleft()
                    self._dropped["outbox_full"] += 1

    def put_outcome(self, run: bytes | None, outcome: Outcome) -> None:
        """`run` is None for an outcome that is no policy's doing."""
        self._outcomes.append((run, outcome))

    def count_dropped(self, reason: str, steps: int = 1) -> None:
        with self._lock:
            self._dropped[reason] += steps

    def fit(self, step_bytes: int) -> None:
        self.capacity = min(MAX_STEPS, MAX_BYTES // step_bytes)

    def want(self, run: bytes, min_version: int) -> None:
        """Drops the steps that the learner can no longer use, now and as they come."""
        with self._lock:
            if (run, min_version) != (self._run, self._min_version):
                self._run, self._min_version = run, min_version
                usable = deque(filter(self._usable, self._steps))
                self._dropped["stale"] += len(self._steps) - len(usable)
                self._steps = usable

    def take(self, count: int, *, demonstrations: bool = False) -> list[Step]:
        with self._lock:
            queue = self._demonstrations if demonstrations else self._steps
            return [queue.popleft() for _ in range(min(count, len(queue)))]

    def take_outcomes(self, count: int) -> list[Outcome]:
        """Without those of another run, which say nothing about this one."""
        taken = [self._outcomes.popleft() for _ in range(min(count, len(self._outcomes)))]
        return [outcome for run, outcome in taken if run in (None, self._run)]

    def close(self, unacknowledged_demonstrations: int = 0) -> None:
        with self._lock:
            self._dropped["closed"] += len(self._steps)
            self.demonstrations_dropped += len(self._demonstrations) + unacknowledged_demonstrations
            self._steps.clear()
            self._demonstrations.clear()

    def dropped(self) -> dict[str, int]:
        with self._lock:
            return dict(+self._dropped)

    def _usable(self, step: Step) -> bool:
        run = step.choice.run
        return run is not None and run == self._run and step.choice.version >= self._min_version
