"""Maps each part of a nested space to its place in the flat arrays that the wire and the model use.

No object here changes after it is constructed, so any thread may read one.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgpack
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Space, Tuple

from rl_shared.errors import InputError, ProtocolError
from rl_shared.packing import Array
from rl_shared.spaces.description import Description, Key, build, children, describe, difference

MAX_OBSERVATION_BYTES = 8_000_000
"""The limit on one observation. A one-step fragment holds two observations, and must fit in one upload."""
MAX_DESCRIPTION_BYTES = 1_500_000
"""The limit on both descriptions, which must fit in a `Hello`. Only per-element bounds come near it."""
MAX_CHOICES = 1 << 20
MAX_OUTPUTS = 1 << 17
MASK_KEY = "action_mask"

Path = tuple[Key, ...]
"""The keys that lead from the top of a nested space to one of its parts."""


class Leaf:
    """A Box, Discrete, MultiDiscrete or MultiBinary within a space."""

    def __init__(self, space: Any, path: Path, name: str) -> None:
        self.space, self.path, self.name = space, path, name
        self.shape: tuple[int, ...] = space.shape
        self.size = math.prod(self.shape)
        self.is_box, self.is_binary = isinstance(space, Box), isinstance(space, MultiBinary)
        self.counts = _counts(space).astype(np.int64).ravel()
        """[size]: how many values each element can take. It is empty for a Box."""
        self.dtype = np.dtype(space.dtype if self.is_box else "u1" if (self.counts <= 256).all() else "i4")
        """The dtype for storage and upload. A Box keeps its own, and other leaves hold indices from 0."""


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


class ObservationLayout:
    """The layout of an observation as a numpy record, with one field for each leaf.

    The model's input is the same values as one row of `width` float32 elements.
    """

    def __init__(self, space: Space[Any]) -> None:
        self.leaves = list(leaves(space, "observation"))
        self.width = sum(leaf.size for leaf in self.leaves)
        self.dtype = np.dtype([(f"f{i}", leaf.dtype, (leaf.size,)) for i, leaf in enumerate(self.leaves)])
        self.fields: tuple[str, ...] = self.dtype.names or ()

    def flatten(self, records: Array) -> Array:
        """Converts records [n] to float32 rows [n, width]. The records must already have been validated."""
        return np.concatenate([records[name] for name in self.fields], axis=1, dtype=np.float32)


class ActionLayout:
    """The layout of an action as discrete branches and continuous numbers.

    Each element of a Box is a number. Each element of any other leaf is a branch, which has several choices.
    A sample is [branches + numbers]: the index chosen in each branch, then the Gaussian draws. The model's
    output is [choices + 2 * numbers]: the logits of each branch, then means, then log standard deviations.
    """

    def __init__(self, space: Space[Any]) -> None:
        self.leaves = list(leaves(space, "action"))
        self.counts = np.concatenate([np.zeros(0, np.int64), *(leaf.counts for leaf in self.leaves)])
        """[branches]: the number of choices in each branch."""
        self.offsets = self.counts.cumsum() - self.counts
        """[branches]: the index of each branch's first logit."""
        self.branches, self.choices = len(self.counts), sum(self.counts.tolist())
        self.numbers = sum(leaf.size for leaf in self.leaves if leaf.is_box)
        self.outputs = self.choices + 2 * self.numbers
        self.maskable = sum(int(leaf.counts.sum()) for leaf in self.leaves if not leaf.is_binary)
        """How many entries a game's mask has: one for each choice, except those of a MultiBinary."""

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
    action: Space[Any]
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
    def described(cls, observation: Description, action: Description) -> "Spaces":
        """Builds both spaces from their descriptions."""
        return cls(build(observation), build(action))

    @property
    def has_mask_entry(self) -> bool:
        """Whether each observation has an `action_mask` entry that marks the legal choices."""
        space = self.observation
        return isinstance(space, Dict) and MASK_KEY in space.spaces and self.actions.maskable > 0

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
        choices = sum(sum(leaf.counts.tolist()) for leaf in observations.leaves if not leaf.is_binary)
        padded = actions.branches * int(actions.counts.max(initial=0))
        for what, size, minimum, maximum in (
            ("an observation's bytes", observations.dtype.itemsize, 1, MAX_OBSERVATION_BYTES),
            (
                "the bytes that describe the spaces",
                len(msgpack.packb(self.descriptions)),
                0,
                MAX_DESCRIPTION_BYTES,
            ),
            ("the choices in observation_space", choices, 0, MAX_CHOICES),
            ("the model's outputs for action_space", actions.outputs, 1, MAX_OUTPUTS),
            ("action_space's branches times its widest", padded, 0, MAX_CHOICES),
        ):
            if not minimum <= size <= maximum:
                raise InputError(f"{what} come to {size:,}, but must be {minimum} to {maximum:,}")
        entries = sum(leaf.size for leaf in observations.leaves if leaf.path[:1] == (MASK_KEY,))
        if self.has_mask_entry and entries != actions.maskable:
            needed = f"one for each of the {actions.maskable} choices in action_space"
            raise InputError(f"observation_space[{MASK_KEY!r}] has {entries} entries, but needs {needed}")
