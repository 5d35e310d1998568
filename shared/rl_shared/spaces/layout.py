"""Maps each part of a nested space to its place in the flat arrays that the wire and the model use.

No object here changes after it is constructed, so any thread may read one.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import msgpack
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Space, Tuple

from rl_shared.errors import InputError, ProtocolError
from rl_shared.packing import Array
from rl_shared.spaces.description import (
    MASK_KEY,
    Description,
    Path,
    build,
    children,
    describe,
    difference,
    listed_values,
)
from rl_shared.spaces.real_time import RealTime
from rl_shared.spaces.resizing import ImageSize

MAX_OBSERVATION_BYTES = 8_000_000
"""The limit on one observation. A one-step fragment holds two observations, and must fit in one upload."""
MAX_DESCRIPTION_BYTES = 1_500_000
"""The limit on both descriptions, which must fit in a `Hello`. Only per-element bounds come near it."""
MAX_VOCABULARY = 1 << 24
"""The most values of one discrete element of an observation. A float32 holds each index exactly."""
MIN_IMAGE_ELEMENTS = 256
"""A Box with fewer elements than this is never shrunk, and is uploaded as a plain column."""
MAX_CHOICES = 1 << 20
MAX_OUTPUTS = 1 << 17
UNBOUNDED = 1e9
"""A bound of this magnitude or more counts as none, since games often write "unbounded" as a huge number."""


class Leaf:
    """A Box, Discrete, MultiDiscrete or MultiBinary within a space."""

    def __init__(self, space: Any, path: Path, name: str) -> None:
        self.space, self.path, self.name = space, path, name
        self.shape: tuple[int, ...] = space.shape
        self.size = math.prod(self.shape)
        self.frame_shape = self.shape
        """The shape that the game hands over, before any stacking or shrinking."""
        self.full_shape = self.shape
        """The shape before any shrinking."""
        self.shrunk_to: ImageSize | None = None
        self.is_box, self.is_binary = isinstance(space, Box), isinstance(space, MultiBinary)
        self.counts = _counts(space).astype(np.int64).ravel()
        """[size]: how many values each element can take. It is empty for a Box."""
        self.dtype = np.dtype(space.dtype if self.is_box else "u1" if (self.counts <= 256).all() else "i4")
        """The dtype for storage and upload. A Box keeps its own, and other leaves hold indices from 0."""

    def neutral(self) -> Array:
        """Returns [size] in the stored form: a Box's values nearest to 0, or else the first choices."""
        values = np.clip(0, self.space.low, self.space.high) if self.is_box else 0 * self.counts
        return np.asarray(values, self.dtype).ravel()

    @cached_property
    def printed(self) -> str:
        """The space as short text. Printing one takes longer than a step."""
        return f"{self.space!s:.200}"


def _counts(space: Any) -> Array:
    if isinstance(space, Box):
        return np.zeros(0)
    if isinstance(space, MultiBinary):
        return np.full(space.shape, 2)
    return np.asarray(space.n if isinstance(space, Discrete) else space.nvec)


def leaves(space: Space[Any], name: str, path: Path = ()) -> Iterator[Leaf]:
    """Yields the leaves of a space depth first, with each Dict's keys sorted."""
    if not isinstance(space, Dict | Tuple):
        yield Leaf(space, path, name)
    for key, part, part_name in children(space, name):
        yield from leaves(part, part_name, (*path, key))


def assemble(space: Space[Any], value_at: Callable[[Path], Any], path: Path = ()) -> Any:
    """Builds dicts and tuples nested like `space`, with `value_at(path)` at each leaf."""
    if isinstance(space, Dict):
        return {key: assemble(part, value_at, (*path, key)) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(assemble(part, value_at, (*path, i)) for i, part in enumerate(space.spaces))
    return value_at(path)


def with_parts(space: Space[Any], replacements: Mapping[Path, Space[Any]], path: Path = ()) -> Space[Any]:
    """Returns the space with other leaves at these paths."""
    if not isinstance(space, Dict | Tuple):
        return replacements.get(path, space)
    parts: list[Any] = [
        (key, with_parts(part, replacements, (*path, key))) for key, part, _ in children(space, "")
    ]
    return Dict(parts) if isinstance(space, Dict) else Tuple(part for _, part in parts)


class ObservationLayout:
    """The layout of an observation as a numpy record, with one field for each leaf.

    The model's input is the same values as one row of `width` float32 elements.
    """

    def __init__(self, space: Space[Any]) -> None:
        self.leaves = list(leaves(space, "observation"))
        self.by_path = {leaf.path: leaf for leaf in self.leaves}
        self.width = sum(leaf.size for leaf in self.leaves)
        self.dtype = np.dtype([(f"f{i}", leaf.dtype, (leaf.size,)) for i, leaf in enumerate(self.leaves)])
        self.fields: tuple[str, ...] = self.dtype.names or ()
        self._is_all_float32 = all(leaf.dtype == np.float32 for leaf in self.leaves)

    def starts(self) -> list[tuple[Leaf, int]]:
        """Lists each leaf with the index of its first element in the model's input."""
        return list(
            zip(self.leaves, accumulate((leaf.size for leaf in self.leaves), initial=0), strict=False)
        )

    def flatten(self, records: Array) -> Array:
        """Converts records [n] to float32 rows [n, width]. The records must already have been validated."""
        return np.concatenate([records[name] for name in self.fields], axis=1, dtype=np.float32)

    def flatten_bytes(self, records: bytes) -> bytes:
        """Does the same from the bytes of records to the bytes of rows."""
        return records if self._is_all_float32 else self.flatten(np.frombuffer(records, self.dtype)).tobytes()


class ActionLayout:
    """The layout of an action as discrete branches and continuous numbers.

    Each element of a Box is a number. Each element of any other leaf is a branch, which has several choices.
    A sample is [branches + numbers]: the index chosen in each branch, then the Gaussian draws. The model's
    output is [choices + 2 * numbers]: the logits of each branch, then means, then log standard deviations.
    """

    def __init__(self, space: Space[Any]) -> None:
        self.leaves = list(leaves(space, "action"))
        self.by_path = {leaf.path: leaf for leaf in self.leaves}
        self.counts = np.concatenate([np.zeros(0, np.int64), *(leaf.counts for leaf in self.leaves)])
        """[branches]: the number of choices in each branch."""
        self.offsets = self.counts.cumsum() - self.counts
        """[branches]: the index of each branch's first logit."""
        self.branches, self.choices = len(self.counts), sum(self.counts.tolist())
        self.numbers = sum(leaf.size for leaf in self.leaves if leaf.is_box)
        self.outputs = self.choices + 2 * self.numbers
        bits = sum(leaf.size for leaf in self.leaves if leaf.is_binary)
        self.mask_sizes = {self.choices - skipped * bits: 2 - skipped for skipped in (2, 1, 0)}
        """The lengths that a flat mask may have, each with its entries for one bit of a MultiBinary."""

    @cached_property
    def is_bit(self) -> Array:
        """[choices]: true for the two choices of each bit of a MultiBinary."""
        return np.concatenate([np.full(leaf.counts.sum(), leaf.is_binary) for leaf in self.leaves])

    @property
    def mask_needs(self) -> str:
        """Says how long a flat mask must be, for an error message."""
        needs = f"one entry for each choice, {self.choices} in all"
        return needs if len(self.mask_sizes) == 1 else f"{needs}, which is two for each bit of a MultiBinary"

    def grid(self) -> Array:
        """Returns the index of each logit as [branches, largest count], padded with the value `choices`."""
        steps = np.arange(self.counts.max(initial=1))
        return np.where(steps < self.counts[:, None], self.offsets[:, None] + steps, self.choices)


@dataclass(frozen=True)
class Spaces:
    """A policy's observation and action spaces, with their layouts.

    The constructor raises `InputError` if either space is unsupported or too large.
    """

    observation: Space[Any]
    """What the model sees, with the frames and actions that `real_time` stacks, and with shrunk images."""
    action: Space[Any]
    real_time: RealTime | None = None
    _game: "Spaces | None" = field(default=None, repr=False, compare=False)
    image_sizes: tuple[ImageSize, ...] = ()
    """The images that have been shrunk."""
    _full: "Spaces | None" = field(default=None, repr=False, compare=False)
    descriptions: tuple[Description, Description] = field(init=False, repr=False, compare=False)
    observations: ObservationLayout = field(init=False, repr=False, compare=False)
    actions: ActionLayout = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        both = describe(self.observation, "observation_space"), describe(self.action, "action_space")
        try:
            for description in both:
                build(description)
        except ProtocolError as error:
            raise InputError(str(error)) from None
        object.__setattr__(self, "descriptions", both)
        object.__setattr__(self, "observations", ObservationLayout(self.observation))
        object.__setattr__(self, "actions", ActionLayout(self.action))
        self._check_sizes()

    @classmethod
    def described(
        cls, observation: Description, action: Description, real_time: RealTime | None = None
    ) -> "Spaces":
        """Builds both spaces from their descriptions, which must agree with `real_time`."""
        own = (real_time and real_time.observation_space) or observation
        spaces = cls(build(own), build(action)).with_real_time(real_time)
        if (own is not observation or spaces._game) and spaces.difference(build(observation), None):
            raise ProtocolError("observation_space is not the stack that real_time describes")
        return spaces

    def with_real_time(self, real_time: RealTime | None) -> "Spaces":
        """Given a game's own spaces, returns those of a policy that plays it as `real_time` says."""
        real_time = real_time and RealTime.of(
            real_time.frame_stack, real_time.previous_actions, real_time.fps
        )
        if real_time is None:
            return self
        if not real_time.stacks:
            return replace(self, real_time=real_time)
        size = real_time.frame_stack * self.observations.dtype.itemsize
        size += real_time.previous_actions * sum(x.size * x.dtype.itemsize for x in self.actions.leaves)
        _require_size("the stacked observation's bytes", size, 1, MAX_OBSERVATION_BYTES)
        # The stack's description is checked later too, but building one that is far too long takes seconds.
        listed = real_time.frame_stack * listed_values(self.descriptions[0])
        listed += real_time.previous_actions * listed_values(self.descriptions[1])
        _require_size("the stacked bounds that differ by element", listed, 0, MAX_DESCRIPTION_BYTES // 4)
        real_time = replace(real_time, observation_space=self.descriptions[0])
        stacked = Spaces(real_time.stacked_space(self.observation, self.action), self.action, real_time, self)
        for leaf in stacked.observations.leaves:
            leaf.frame_shape = stacked.source_of(leaf)[1].shape
        return stacked

    def shrunk(self, sizes: Sequence[ImageSize]) -> "Spaces":
        """Returns the spaces of a model that sees these images smaller. Raises if the sizes do not fit."""
        if not sizes:
            return self
        boxes, own = {}, self.observations.leaves
        for size in sizes:
            if not (size.leaf < len(own) and can_shrink(own[size.leaf], size)):
                raise ProtocolError(f"the observation has no image that can be shrunk to {size}")
            is_action, leaf = self.source_of(own[size.leaf])
            if is_action or len(leaf.shape) < -size.axes[0] or leaf.path in boxes:
                raise ProtocolError(f"{own[size.leaf].name} cannot be shrunk to {size}")
            shape, box = size.applied_to(leaf.shape), leaf.space
            boxes[leaf.path] = Box(
                np.full(shape, box.low.min()), np.full(shape, box.high.max()), shape, box.dtype
            )
        small = Spaces(with_parts(self.game.observation, boxes), self.action).with_real_time(self.real_time)
        small = replace(small, image_sizes=tuple(sizes), _full=self)
        for leaf, full in zip(small.observations.leaves, own, strict=True):
            leaf.frame_shape, leaf.full_shape = full.frame_shape, full.shape
        for size in sizes:
            leaf = small.observations.leaves[size.leaf]
            leaf.shrunk_to = small.source_of(leaf)[1].shrunk_to = size
        return small

    @property
    def image_size(self) -> int:
        """The longer side of the images that have been shrunk, or 0 if there are none."""
        return max((max(each.height, each.width) for each in self.image_sizes), default=0)

    @property
    def full(self) -> "Spaces":
        """The spaces before any shrinking, which are those that clients join with."""
        return self._full or self

    @property
    def game(self) -> "Spaces":
        """The spaces of what the game hands over, before any stacking."""
        return self._game or self

    def source_of(self, leaf: Leaf) -> tuple[bool, Leaf]:
        """For a leaf of the observation, returns whether it stacks actions, and the game's leaf."""
        if self.real_time is None or self._game is None:
            return False, leaf
        own = self.game.observation
        if leaf.path[:1] == (self.real_time.actions_key(own),):
            return True, self.actions.by_path[leaf.path[1:]]
        return False, self.game.observations.by_path[leaf.path if isinstance(own, Dict | Tuple) else ()]

    @property
    def has_mask_entry(self) -> bool:
        """Whether each observation has an `action_mask` entry that marks the legal choices."""
        if (entries := self.mask_entries) is None or not self.actions.choices:
            return False
        # If the only choices are a MultiBinary's, an entry of the wrong size is an ordinary field.
        return 0 not in self.actions.mask_sizes or (entries > 0 and entries in self.actions.mask_sizes)

    @property
    def mask_entries(self) -> int | None:
        """The size of the observation's `action_mask` entry, or None if it has none."""
        if not (isinstance(self.observation, Dict) and MASK_KEY in self.observation.spaces):
            return None
        return sum(leaf.size for leaf in self.observations.leaves if leaf.path[0] == MASK_KEY)

    def difference(
        self, observation: Space[Any] | None, action: Space[Any] | None
    ) -> tuple[str, object, object] | None:
        """Compares the given spaces with these, skipping one that is None.

        Returns the name of the first field that differs, the given value and the value here, or None if all
        match.
        """
        pairs = ("observation_space", observation, self.observation), ("action_space", action, self.action)
        found = (difference(name, given, own) for name, given, own in pairs if given is not None)
        return next(filter(None, found), None)

    def _check_sizes(self) -> None:
        observations, actions = self.observations, self.actions
        _require_size("an observation's bytes", observations.dtype.itemsize, 1, MAX_OBSERVATION_BYTES)
        descriptions = [*self.descriptions, *([self._game.descriptions[0]] if self._game else [])]
        size = len(msgpack.packb(descriptions))
        _require_size("the bytes that describe the spaces", size, 0, MAX_DESCRIPTION_BYTES)
        for leaf in observations.leaves:
            widest = int(_counts(leaf.space).max(initial=0))
            _require_size(f"the choices of {leaf.name}", widest, 0, MAX_VOCABULARY)
        _require_size("the model's outputs for action_space", actions.outputs, 1, MAX_OUTPUTS)
        padded = actions.branches * int(actions.counts.max(initial=0))
        _require_size("action_space's branches times its widest", padded, 0, MAX_CHOICES)
        if self.has_mask_entry and (entries := self.mask_entries) not in actions.mask_sizes:
            raise InputError(
                f"observation_space[{MASK_KEY!r}] has {entries} entries, but needs {actions.mask_needs}"
            )


def can_shrink(leaf: Leaf, size: ImageSize) -> bool:
    """Whether the leaf is a Box that uploads treat as an image, and is at least this high and wide."""
    if not leaf.is_box or math.prod(leaf.full_shape) < MIN_IMAGE_ELEMENTS or len(leaf.shape) < -size.axes[0]:
        return False
    sides = zip(size.axes, (size.height, size.width), strict=True)
    return all(0 < side <= leaf.full_shape[axis] for axis, side in sides)


def _require_size(what: str, size: int, minimum: int, maximum: int) -> None:
    if not minimum <= size <= maximum:
        raise InputError(f"{what} come to {size:,}, but must be {minimum} to {maximum:,}")
