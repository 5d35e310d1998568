"""Keeps fragments long when one client plays many agents.

The game makes one step of each agent in turn, so a few hundred consecutive steps may hold a single step of
each. Such a fragment costs two observations and a memory on the wire. So an upload waits until every agent
has a few steps, and takes all the steps of some agents where it cannot take those of all.
"""

import operator
import random
from collections import deque
from collections.abc import Iterable
from itertools import islice

from rl_client.buffer.steps import Step, episode_of, version_of

FRAGMENT_STEPS = 8
"""How many steps of each agent an upload should hold."""
_FEW_AGENTS = 32
"""With no more than these, an upload of the usual 256 steps has such fragments anyway."""
_ROUNDS, _MIN_COUNTED_STEPS = 4, 256
"""The count starts afresh after this many steps for each agent, so that idle episodes drop out of it."""
_RANDOM = random.Random(0)


class AgentCount:
    """Estimates how many episodes are being played side by side. The outbox's lock guards its changes."""

    def __init__(self) -> None:
        self._playing: set[int] = set()
        self._steps = self._most = 0
        self.count = 1
        """The most episodes that have been open at once, of those that have lately made a step."""

    @property
    def steps_to_group(self) -> int:
        """How many consecutive steps hold a whole fragment of each agent, or 0 if there are few agents."""
        return FRAGMENT_STEPS * self.count if self.count > _FEW_AGENTS else 0

    def add(self, episodes: Iterable[int], steps: int) -> None:
        self._playing.update(episodes)
        self._steps += steps
        if len(self._playing) > self._most:
            self._most = len(self._playing)
            self.count = max(self.count, self._most)
        if self._steps > _MIN_COUNTED_STEPS and self._steps > _ROUNDS * self._most:
            self.count, self._playing, self._steps, self._most = self._most, set(), 0, 0

    def remove(self, episode: int) -> None:
        self._playing.discard(episode)


def group_by_episode(queue: deque[Step], wanted: int, window: int) -> None:
    """Sorts the first `window` steps by episode, if the first `wanted` would make short fragments.

    The steps stay in the order of their versions. The episodes come in a random order, so that no agent
    is always the one whose steps are left behind.
    """
    if not 0 < wanted < (window := min(window, len(queue))):
        return
    first = list(map(episode_of, islice(queue, wanted)))
    is_sorted = sum(map(operator.eq, first, first[1:])) >= 0.4 * wanted
    if is_sorted or wanted / len(set(first)) >= 0.75 * FRAGMENT_STEPS:
        return
    steps = [queue.popleft() for _ in range(window)]
    episodes = list(set(map(episode_of, steps)))
    places = {episode: place for place, episode in enumerate(_RANDOM.sample(episodes, len(episodes)))}
    steps.sort(key=lambda step: places[episode_of(step)])
    steps.sort(key=version_of)
    queue.extendleft(reversed(steps))
