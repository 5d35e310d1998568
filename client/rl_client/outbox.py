"""The one thing that the game's threads and the link thread both write to.

Steps leave in the order they were made, and are skipped by age and version alone. What the learner gets is
thus a stretch of time, which favours neither short episodes nor long ones.

The lock guards only these few containers. It is never held across I/O, encoding or inference.
"""

import threading
from collections import Counter, deque

from rl_client.recorder import Step

MAX_STEPS = 8192
MAX_BYTES = 64 << 20
MAX_RETURNS = 1024


class Outbox:
    def __init__(self) -> None:
        # Reentrant, because an abandoned episode may be collected, and count its last step, at any moment.
        self._lock = threading.RLock()
        self._steps: deque[Step] = deque()
        self._returns: deque[tuple[bytes | None, float, bool]] = deque(maxlen=MAX_RETURNS)
        self._dropped = Counter(
            dict.fromkeys(("stale", "outbox_full", "no_policy", "unfinished", "closed"), 0)
        )
        self._run: bytes | None = None
        self._min_version = 0
        self.capacity = MAX_STEPS

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def has_returns(self) -> bool:
        return bool(self._returns)

    def put(self, step: Step) -> None:
        with self._lock:
            if not self._usable(step):
                self._dropped["stale" if step.choice.run else "no_policy"] += 1
                return
            self._steps.append(step)
            if len(self._steps) > self.capacity:
                self._steps.popleft()
                self._dropped["outbox_full"] += 1

    def put_return(self, run: bytes | None, total: float, *, training: bool) -> None:
        self._returns.append((run, total, training))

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

    def take(self, count: int) -> list[Step]:
        with self._lock:
            return [self._steps.popleft() for _ in range(min(count, len(self._steps)))]

    def take_returns(self, count: int) -> list[tuple[float, bool]]:
        """Without those of another run, which say nothing about this one."""
        taken = [self._returns.popleft() for _ in range(min(count, len(self._returns)))]
        return [(total, training) for run, total, training in taken if run == self._run]

    def close(self) -> None:
        with self._lock:
            self._dropped["closed"] += len(self._steps)
            self._steps.clear()

    def dropped(self) -> dict[str, int]:
        with self._lock:
            return dict(+self._dropped)

    def _usable(self, step: Step) -> bool:
        run = step.choice.run
        return run is not None and run == self._run and step.choice.version >= self._min_version
