"""Stacks a game's latest observations and actions into the record that the model sees."""

from typing import NamedTuple

from rl_shared.spaces.layout import Leaf, Spaces


class _Field(NamedTuple):
    """One leaf of the stacked record."""

    is_action: bool
    newest: slice
    """The bytes of its newest entry, within the game's observation or action."""
    kept: slice
    """The bytes of the previous stacked record that move up by one entry."""
    entries: int


class Stacker:
    """Builds each stacked record from the one before. It is immutable, so any thread may use it.

    An episode begins with its first observation repeated, and with actions that are as near to 0 as their
    space allows, or else its first choice.
    """

    def __init__(self, spaces: Spaces) -> None:
        places = _byte_ranges(spaces.game.observations.leaves), _byte_ranges(spaces.actions.leaves)
        self._fields = []
        for leaf, whole in _byte_ranges(spaces.observations.leaves).items():
            is_action, source = spaces.source_of(leaf)
            newest = places[is_action][source]
            kept = slice(whole.start + newest.stop - newest.start, whole.stop)
            self._fields.append(_Field(is_action, newest, kept, leaf.size // max(source.size, 1)))
        self._no_action = b"".join(leaf.neutral().tobytes() for leaf in spaces.actions.leaves)

    def first(self, observation: bytes) -> bytes:
        sources = observation, self._no_action
        return b"".join(sources[each.is_action][each.newest] * each.entries for each in self._fields)

    def next(self, previous: bytes, action: bytes, observation: bytes) -> bytes:
        """Returns the record after `previous`, given the action chosen there and the next observation."""
        sources = observation, action
        return b"".join(previous[each.kept] + sources[each.is_action][each.newest] for each in self._fields)


def _byte_ranges(leaves: list[Leaf]) -> dict[Leaf, slice]:
    """Returns where each leaf lies in a record of them all."""
    ranges, start = {}, 0
    for leaf in leaves:
        ranges[leaf] = slice(start, start := start + leaf.size * leaf.dtype.itemsize)
    return ranges
