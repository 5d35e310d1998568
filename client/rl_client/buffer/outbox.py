"""The queue of steps that the game has played and the network thread has not uploaded yet.

Steps are uploaded in about the order they were played, and are passed over only for their age or version. So
the learner gets continuous stretches of play, which favour neither short episodes nor long ones.
Steps that are passed over are late. They move to a second queue if the server takes such steps, and are
otherwise dropped. Demonstrations have their own queue, because they never go stale.
"""

import bisect
import threading
from collections import Counter, deque
from collections.abc import Sequence

from rl_client.buffer.agents import AgentCount, group_by_episode
from rl_client.buffer.steps import (
    DEMONSTRATED,
    Source,
    Step,
    episode_of,
    observation_of,
    source_of,
    version_of,
)
from rl_shared.protocol.messages import Outcome

MAX_STEPS, _MAX_STEPS_PER_AGENT = 8192, 64
MAX_BYTES = 64 << 20
MAX_OUTCOMES = 1024
MAX_DEMONSTRATION_BYTES = 256 << 20
_STEP_OBJECT_BYTES = 500
"""An estimate of the memory that one step takes besides its observation."""

_REASONS = ("stale", "outbox_full", "no_policy", "unfinished", "closed", "unconfirmed", "cache_full")


class Outbox:
    """Bounded queues of steps, demonstrations and episode outcomes.

    The game's threads put items in, and the network thread takes them out. The lock guards only these
    containers, and is never held across I/O, encoding or inference.
    """

    def __init__(self) -> None:
        # The lock is reentrant because the garbage collector may finalise an episode at any moment, and that
        # counts the episode's last step here.
        self._lock = threading.RLock()
        self._steps: deque[Step] = deque()
        self._late: deque[Step] = deque()
        self._demonstrations: deque[Step] = deque()
        self._outcomes: deque[tuple[bytes | None, Outcome]] = deque()
        self._dropped = Counter(dict.fromkeys(_REASONS, 0))
        self._run: bytes | None = None
        self._min_version = 0
        self._step_bytes = 1
        self._capacity = MAX_STEPS
        """The capacity for few agents."""
        self.agents = AgentCount()
        self.keeps_late = False
        self.steps_put = 0
        """How many steps have entered the queue of fresh ones."""
        self.steps_played = 0
        """How many steps of any kind the game has handed over."""
        self.demonstrations_dropped = self.outcomes_dropped = 0
        self.is_inherited = False
        """Whether this is a forked child's copy, which no thread uploads from."""

    def __len__(self) -> int:
        with self._lock:  # While `take` regroups the queue, it is shorter for a moment.
            return len(self._steps)

    @property
    def capacity(self) -> int:
        """The most fresh steps, and the most late ones."""
        fitting = MAX_BYTES // (self._step_bytes + _STEP_OBJECT_BYTES)
        return max(self._capacity, min(_MAX_STEPS_PER_AGENT * self.agents.count, fitting))

    @property
    def late(self) -> int:
        """The number of late steps in memory."""
        return len(self._late)

    @property
    def demonstrations(self) -> int:
        """The number of queued demonstration steps."""
        return len(self._demonstrations)

    @property
    def outcomes(self) -> int:
        """The number of queued outcomes."""
        return len(self._outcomes)

    def put(self, step: Step) -> None:
        """Queues a step, or counts it as dropped if the learner cannot use it.

        In a full queue of steps the oldest one is late. A full queue of demonstrations drops the new one.
        """
        with self._lock:
            self.steps_played += 1
            if (source := source_of(step))[0] is DEMONSTRATED:
                queued_bytes = self.demonstrations * (len(observation_of(step)) + _STEP_OBJECT_BYTES)
                if queued_bytes < MAX_DEMONSTRATION_BYTES:
                    self._demonstrations.append(step)
                else:
                    self.demonstrations_dropped += 1
                return
            self.agents.add((episode_of(step),), 1)
            if self._is_fresh(source):
                self._queue((step,))
            else:
                self._pass_over(step, "stale" if source[0] else "no_policy")

    def put_all(self, steps: Sequence[Step]) -> None:
        """Does what `put` does for each."""
        with self._lock:
            if self._are_all_fresh(steps):
                self.steps_played += len(steps)
                self.agents.add(map(episode_of, steps), len(steps))
                self._queue(steps)
            else:
                for step in steps:
                    self.put(step)

    def end_episode(self, episode: int) -> None:
        """Call it when an episode will put no more steps."""
        with self._lock:
            self.agents.remove(episode)

    def put_outcome(self, run: bytes | None, outcome: Outcome) -> None:
        """Queues an episode's outcome. `run` is None for a demonstration, which belongs to no run."""
        with self._lock:
            self._outcomes.append((run, outcome))
            if len(self._outcomes) > MAX_OUTCOMES + self.agents.steps_to_group:
                self._outcomes.popleft()
                self.outcomes_dropped += 1

    def count_dropped(self, reason: str, steps: int = 1) -> None:
        with self._lock:
            self._dropped[reason] += steps

    def set_step_size(self, step_bytes: int) -> None:
        """Sets the capacity so that steps of this size take at most `MAX_BYTES`."""
        self._step_bytes, self._capacity = step_bytes, min(MAX_STEPS, MAX_BYTES // step_bytes)

    def set_filter(self, run: bytes, min_version: int) -> None:
        """Passes over all queued and future steps, except those of `run` with `min_version` or newer."""
        with self._lock:
            if (run, min_version) != (self._run, self._min_version):
                if run != self._run:
                    self.drop_late()
                self._run, self._min_version = run, min_version
                if not self._are_all_fresh(self._steps):
                    stale = [step for step in self._steps if not self._is_fresh(source_of(step))]
                    self._steps = deque(step for step in self._steps if self._is_fresh(source_of(step)))
                    self._pass_over_all(stale)

    def keep_fresh(self, count: int) -> None:
        """Makes all but the newest `count` steps late, if late steps are kept."""
        with self._lock:
            if self.keeps_late:
                self._pass_over_all([self._steps.popleft() for _ in range(len(self._steps) - count)])

    def take_late(self, count: int) -> list[Step]:
        with self._lock:
            return self._take_from(self._late, count)

    def drop_late(self) -> None:
        with self._lock:
            self._dropped["stale"] += len(self._late)
            self._late.clear()

    def take(self, count: int, *, demonstrations: bool = False, newest_first: bool = False) -> list[Step]:
        """Removes and returns up to `count` of the oldest steps, or of the oldest demonstrations.

        `newest_first` is for a link that cannot carry all steps. It passes over older versions, which might
        go stale on the way, if the newest has `count` steps.
        """
        with self._lock:
            queue, start = self._demonstrations if demonstrations else self._steps, 0
            if newest_first and queue:
                start = bisect.bisect_left(queue, version_of(queue[-1]), key=version_of)
                start = start if len(queue) - start >= count else 0
            queue.rotate(-start)
            taken = self._take_from(queue, count, skipped=start)
            queue.rotate(start)
            return taken

    def take_outcomes(self, count: int) -> list[Outcome]:
        """Removes up to `count` outcomes and returns them, except those that belong to another run."""
        with self._lock:
            taken = [self._outcomes.popleft() for _ in range(min(count, len(self._outcomes)))]
            kept = [outcome for run, outcome in taken if run in (None, self._run)]
            self.outcomes_dropped += len(taken) - len(kept)
            return kept

    def close(self, unacknowledged_demonstrations: int = 0) -> None:
        """Counts everything that is queued as dropped, and discards it."""
        with self._lock:
            self._dropped["closed"] += len(self._steps) + len(self._late)
            self._late.clear()
            self.demonstrations_dropped += len(self._demonstrations) + unacknowledged_demonstrations
            self.outcomes_dropped += len(self._outcomes)
            self._outcomes.clear()
            self._steps.clear()
            self._demonstrations.clear()

    def mark_inherited(self) -> None:
        """Call it in a forked child, where a thread that no longer exists may hold the lock."""
        self._lock, self.is_inherited = threading.RLock(), True

    def dropped(self) -> dict[str, int]:
        """Returns the number of dropped steps for each reason that has occurred."""
        with self._lock:
            return dict(+self._dropped)

    def _queue(self, steps: Sequence[Step]) -> None:
        self._steps += steps
        self.steps_put += len(steps)
        if len(self._steps) > self._capacity:
            for _ in range(len(self._steps) - self.capacity):
                self._pass_over(self._steps.popleft(), "outbox_full")

    def _take_from(self, queue: deque[Step], count: int, skipped: int = 0) -> list[Step]:
        """The last `skipped` steps of the queue keep their order."""
        group_by_episode(queue, count, min(self.agents.steps_to_group, len(queue) - skipped))
        return [queue.popleft() for _ in range(min(count, len(queue)))]

    def _pass_over(self, step: Step, reason: str) -> None:
        if not (self.keeps_late and self._run is not None and source_of(step)[0] == self._run):
            self._dropped[reason] += 1
        elif len(self._late) < self.capacity:
            self._late.append(step)
        else:
            self._dropped["outbox_full"] += 1

    def _pass_over_all(self, steps: list[Step]) -> None:
        """For steps from the fresh queue. They are all of one run, and moving them takes no more memory."""
        if self.keeps_late and steps and source_of(steps[0])[0] == self._run:
            self._late.extend(steps)
        else:
            self._dropped["stale"] += len(steps)

    def _are_all_fresh(self, steps: Sequence[Step]) -> bool:
        return all(map(self._is_fresh, set(map(source_of, steps))))

    def _is_fresh(self, source: Source) -> bool:
        run, version, _ = source
        return run is not None and run == self._run and version >= self._min_version
