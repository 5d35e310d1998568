"""Labels the indices along a tensor's axis with the fields and choices that they stand for, and matches them.

A field is known by its keys, and an element by its place within the field. Stacked frames and actions count
back from the newest, so that a deeper stack only adds inputs.
"""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from rl_server.training.model.preprocessor import Image
from rl_shared.packing import Array
from rl_shared.spaces.description import Path
from rl_shared.spaces.layout import Leaf, Spaces
from rl_shared.spaces.real_time import OBSERVATION_KEY


class Block(NamedTuple):
    """Some indices that belong together. Those of two blocks with the same key match by place."""

    key: Hashable
    places: Array
    """The indices, in the shape of the field. They count from the block's own start."""
    field: str = ""
    """Its name, for the log."""
    first_value: int = 0
    """For choices, the value of the first."""


class Match(NamedTuple):
    """The indices along an axis of the old tensor, and those of the new that mean the same."""

    old: Array
    new: Array

    @classmethod
    def by_place(cls, old_size: int, new_size: int) -> "Match":
        return cls(*[np.arange(min(old_size, new_size))] * 2)

    def then(self, other: "Match", old_start: int, new_start: int) -> "Match":
        """Appends the match of a later part of both axes."""
        return Match(np.append(self.old, other.old + old_start), np.append(self.new, other.new + new_start))


NOTHING = Match.by_place(0, 0)


def plain(key: Hashable, size: int, field: str = "") -> Block:
    return Block(key, np.arange(size), field)


def match(old: Iterable[Block], new: Iterable[Block]) -> Match:
    """Each axis is given as its blocks, in order."""
    old_blocks, pairs = {each.key: each for each in placed(old)}, [NOTHING]
    for block in placed(new):
        if (source := old_blocks.get(block.key)) is not None and source.places.ndim == block.places.ndim:
            first = max(source.first_value, block.first_value)
            both = [each.places[first - each.first_value :] for each in (source, block)]
            corner = tuple(map(slice, np.minimum(both[0].shape, both[1].shape)))
            pairs.append(Match(*(each[corner].ravel() for each in both)))
    return Match(*map(np.concatenate, zip(*pairs, strict=True)))


def placed(blocks: Iterable[Block]) -> Iterator[Block]:
    """Yields the blocks with indices that count from the start of the axis."""
    start = 0
    for block in blocks:
        yield block._replace(places=block.places + start)
        start += block.places.size


class Labels:
    """Makes the blocks for one policy's fields, to match with another's. The training thread owns it."""

    def __init__(self, spaces: Spaces, other: Spaces) -> None:
        self._spaces = spaces
        self._bare_paths = {
            False: _path_of_bare(spaces.game.observations.leaves, other.game.observations.leaves),
            True: _path_of_bare(spaces.actions.leaves, other.actions.leaves),
        }

    def numbers(self, leaves: Iterable[tuple[Leaf, int]]) -> list[Block]:
        return [Block(self.key(x), self._by_age(x, x.size, x.shape), x.name) for x, _ in leaves]

    def choices(self, leaves: Iterable[tuple[Leaf, int]]) -> list[Block]:
        """Returns a block for each discrete element, with an index for each of its values."""
        return [
            block
            for leaf, _ in leaves
            for block in _choice_blocks(leaf, self.key(leaf), self._by_age(leaf, leaf.size, leaf.shape))
        ]

    def channels(self, image: Image, cells: tuple[int, ...] = ()) -> Block:
        """With `cells`, each channel has that many indices."""
        leaf, count = image.leaf, image.shape[0]
        frames = leaf.shape[:1] if self._is_stacked(leaf) else ()
        places = self._by_age(leaf, count * int(np.prod(cells)), (*frames, -1, *cells))
        return Block((self.key(leaf), "channels"), places, leaf.name)

    def action_choices(self) -> list[Block]:
        return [
            block
            for leaf in self._spaces.actions.leaves
            if not leaf.is_box
            for block in _choice_blocks(
                leaf, self._action_key(leaf), np.arange(leaf.size).reshape(leaf.shape)
            )
        ]

    def action_numbers(self, role: Hashable = None) -> list[Block]:
        return [
            Block((self._action_key(x), role), np.arange(x.size).reshape(x.shape or 1), x.name)
            for x in self._spaces.actions.leaves
            if x.is_box
        ]

    def key(self, leaf: Leaf) -> Hashable:
        """That of a leaf of the model's observation."""
        is_action, source = self._spaces.source_of(leaf)
        return is_action, source.path or self._bare_paths[is_action]

    def _action_key(self, leaf: Leaf) -> Hashable:
        return leaf.path or self._bare_paths[True]

    def _is_stacked(self, leaf: Leaf) -> bool:
        return len(leaf.shape) > len(self._spaces.source_of(leaf)[1].shape)

    def _by_age(self, leaf: Leaf, size: int, shape: tuple[int, ...]) -> Array:
        """The first axis counts steps back in time, whether or not the leaf is stacked."""
        places = np.arange(size).reshape(shape)
        return places[::-1] if self._is_stacked(leaf) else places[None]


def _choice_blocks(leaf: Leaf, key: Hashable, places: Array) -> list[Block]:
    starts = np.broadcast_to(getattr(leaf.space, "start", 0), leaf.shape).ravel().tolist()
    values = {count: np.arange(count) for count in set(leaf.counts.tolist())}
    blocks = {
        index: Block((key, place), values[leaf.counts[index]], leaf.name, starts[index])
        for place, index in np.ndenumerate(places)
    }
    return [blocks[index] for index in range(leaf.size)]


def _path_of_bare(own: list[Leaf], others: list[Leaf]) -> Path:
    """A space that is a single field gets a key when others are added. This finds it among the others."""
    if own[0].path:
        return ()
    alike = [each for each in others if type(each.space) is type(own[0].space)]
    candidates = [each for each in alike if each.path == (OBSERVATION_KEY,)] or [
        each for each in alike if each.shape == own[0].shape
    ]
    return candidates[0].path if len(candidates) == 1 else ()
