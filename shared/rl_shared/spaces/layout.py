"""Where each part of a nested space lies in the flat arrays that the wire and the model use."""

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
"""One step holds two observations, and must fit in one upload."""
MAX_DESCRIPTION_BYTES = 1_500_000
"""Both spaces must fit in a hello. Only bounds that differ from element to element can come near it."""
MAX_CHOICES = 1 << 20
MAX_OUTPUTS = 1 << 17
MASK_KEY = "action_mask"

Path = tuple[Key, ...]


class Leaf:
    """A Box, Discrete, MultiDiscrete or MultiBinary within a space."""

    def __init__(self, space: Any, path: Path, name: str) -> None:
        self.space, self.path, self.name = space, path, name
        self.shape: tuple[int, ...] = space.shape
        self.size = math.prod(self.shape)
        self.is_box, self.is_binary = isinstance(space, Box), isinstance(space, MultiBinary)
        self.counts = _counts(space).astype(np.int64).ravel()
        """How many values each element can take. Empty for a Box."""
        self.dtype = np.dtype(space.dtype if self.is_box else "u1" if (self.counts <= 256).all() else "i4")
        """As it is stored and sent: a Box in its own, and anything else as an index from 0."""


def _counts(space: Any) -> Array:
    if isinstance(space, Box):
        return np.zeros(0)
    if isinstance(space, MultiBinary):
        return np.full(space.shape, 2)
    return np.asarray(space.n if isinstance(space, Discrete) else space.nvec)


def leaves(space: Space[Any], name: str, path: Path = ()) -> Iterator[Leaf]:
    if not isinstance(space, Dict | Tuple):
        yield Leaf(space, path, name)
    for key, part, inner in children(space, name):
        yield from leaves(part, inner, (*path, key))


def assemble(space: Space[Any], value_at: Callable[[Path], Any], path: Path = ()) -> Any:
    """Dicts and tuples in the form of `space`, with `value_at(path)` at each leaf."""
    if isinstance(space, Dict):
        return {key: assemble(part, value_at, (*path, key)) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(assemble(part, value_at, (*path, i)) for i, part in enumerate(space.spaces))
    return value_at(path)


class ObservationLayout:
    """An observation is a record with a field for each leaf. The model sees it as one row of float32."""

    def __init__(self, space: Space[Any]) -> None:
        self.leaves = list(leaves(space, "observation"))
        self.width = sum(leaf.size for leaf in self.leaves)
        self.dtype = np.dtype([(f"f{i}", leaf.dtype, (leaf.size,)) for i, leaf in enumerate(self.leaves)])
        self.fields: tuple[str, ...] = self.dtype.names or ()

    def flatten(self, records: Array) -> Array:
        """[n] -> [n, width]. The records have been checked, so their numbers fit."""
        return np.concatenate([records[name] for name in self.fields], axis=1, dtype=np.float32)


class ActionLayout:
    """An action is a choice in each of some branches, and some numbers.

    A sample is [branches + numbers]: the index chosen in each branch, then the Gaussian draws. The model's
    output is [choices + 2 * numbers]: the logits of each branch, then means, then log deviations.
    """

    def __init__(self, space: Space[Any]) -> None:
        self.leaves = list(leaves(space, "action"))
        self.counts = np.concatenate([np.zeros(0, np.int64), *(leaf.counts for leaf in self.leaves)])
        self.offsets = self.counts.cumsum() - self.counts
        """Where each branch's logits start."""
        self.branches, self.choices = len(self.counts), sum(self.counts.tolist())
        self.numbers = sum(leaf.size for leaf in self.leaves if leaf.is_box)
        self.outputs = self.choices + 2 * self.numbers
        self.maskable = sum(int(leaf.counts.sum()) for leaf in self.leaves if not leaf.is_binary)

    def grid(self) -> Array:
        """[branches, widest]: the index of each logit, and `choices` where a branch is narrower."""
        steps = np.arange(self.counts.max(initial=1))
        return np.where(steps < self.counts[:, None], self.offsets[:, None] + steps, self.choices)


@dataclass(frozen=True)
class Spaces:
    """What a policy sees and what it may do. Making one checks that both are supported."""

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
        return cls(build(observation), build(action))

    @property
    def has_mask_entry(self) -> bool:
        """Whether each observation says which actions are legal."""
        space = self.observation
        return isinstance(space, Dict) and MASK_KEY in space.spaces and self.actions.maskable > 0

    def difference(
        self, observation: Space[Any] | None, action: Space[Any] | None
    ) -> tuple[str, object, object] | None:
        """The first field in which a given space differs: its name, the given value, and the value here."""
        pairs = ("observation_space", observation, self.observation), ("action_space", action, self.action)
        found = (difference(name, given, own) for name, given, own in pairs if given is not None)
        return next(filter(None, found), None)

    def _check_sizes(self) -> None:
        seen, done = self.observations, self.actions
        choices = sum(sum(leaf.counts.tolist()) for leaf in seen.leaves if not leaf.is_binary)
        padded = done.branches * int(done.counts.max(initial=0))
        for what, size, least, most in (
            ("an observation's bytes", seen.dtype.itemsize, 1, MAX_OBSERVATION_BYTES),
            (
                "the bytes that describe the spaces",
                len(msgpack.packb(self.descriptions)),
                0,
                MAX_DESCRIPTION_BYTES,
            ),
            ("the choices in observation_space", choices, 0, MAX_CHOICES),
            ("the model's outputs for action_space", done.outputs, 1, MAX_OUTPUTS),
            ("action_space's branches times its widest", padded, 0, MAX_CHOICES),
        ):
            if not least <= size <= most:
                raise InputError(f"{what} come to {size:,}, but must be {least} to {most:,}")
        entries = sum(leaf.size for leaf in seen.leaves if leaf.path[:1] == (MASK_KEY,))
        if self.has_mask_entry and entries != done.maskable:
            needed = f"one for each of the {done.maskable} choices in action_space"
            raise InputError(f"observation_space[{MASK_KEY!r}] has {entries} entries, but needs {needed}")
