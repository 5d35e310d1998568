"""Keeps fragments long when one client plays many agents.

The game makes one step of each agent in turn, so a few hundred consecutive steps may hold a single step of
each. Such a fragment costs two observations and a memory on the wire. So an upload waits until every agent
has a few steps, and takes all the steps of some agents where it cannot take those of all.
"""

from collections import deque
from collections.abc import Iterable
from itertools import islice

from rl_client.buffer.steps import Step, episode_of

FRAGMENT_STEPS = 8
"""How many steps of each agent an upload should hold."""
_FEW_AGENTS = 32
"""With no more than these, an upload of the usual 256 steps has such fragments anyway."""
_ROUNDS, _MIN_COUNTED_STEPS = 4, 256
"""The count starts afresh after this many steps for each agent, so that idle episodes drop out of it."""


class AgentCount:
    """Estimates how many episodes are being played side by side. The outbox's lock guards its changes."""

    def __init__(self) -> None:
        self._playing: set[int] = set()
        self._steps = self._last_count = 0

    @property
    def count(self) -> int:
        return max(len(self._playing), self._last_count, 1)

    @property
    def steps_to_group(self) -> int:
        """How many consecutive steps hold a whole fragment of each agent, or 0 if there are few agents."""
        return FRAGMENT_STEPS * count if (count := self.count) > _FEW_AGENTS else 0

    def add(self, episodes: Iterable[int], steps: int) -> None:
        self._playing.update(episodes)
        self._steps += steps
        if self._steps > _MIN_COUNTED_STEPS and self._steps > _ROUNDS * len(self._playing):
            self._last_count, self._playing, self._steps = len(self._playing), set(), 0

    def remove(self, episode: int) -> None:
        self._playing.discard(episode)


def group_by_episode(queue: deque[Step], wanted: int, window: int) -> None:
    """Sorts the first `window` steps by episode, if the first `wanted` would make short fragments.

    The steps stay in the order of their versions. The episodes come in an order that looks random, so that no
    agent is always the one whose steps are left behind.
    """
    if wanted >= (window := min(window, len(queue))):
        return
    if len(set(map(episode_of, islice(queue, wanted)))) * FRAGMENT_STEPS <= 2 * wanted:
        return
    steps = [queue.popleft() for _ in range(window)]
    salt = steps[-1].position
    steps.sort(key=lambda step: (step.decision.version, hash((salt, step.episode))))
    queue.extendleft(reversed(steps))
