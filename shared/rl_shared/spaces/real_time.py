"""What a real-time game adds to its observations: earlier frames, and the previous actions.

One frame shows no speeds, and an action may not have taken effect by the next. The client stacks both into
the observation, so the wire and the learner see an ordinary space.
"""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete, Space, Tuple

from rl_shared.errors import InputError
from rl_shared.spaces.description import MASK_KEY, Description, Key, children

MAX_STACK = 64
OBSERVATION_KEY, ACTIONS_KEY = "observation", "previous_actions"


@dataclass(frozen=True)
class RealTime:
    """How a game is played in real time. It is immutable, so any thread may read it.

    The field names appear on the wire, in checkpoints and in exports.
    """

    frame_stack: int = 1
    """How many of the latest observations the model sees."""
    previous_actions: int = 0
    """How many of the latest actions it sees."""
    fps: float | None = None
    """The steps per second that the policy's first client played at."""
    observation_space: Description | None = None
    """The space of the game's own observations, if the model's is another."""

    @classmethod
    def of(cls, frame_stack: Any = 1, previous_actions: Any = 0, fps: Any = None) -> "RealTime | None":
        """Validates a user's arguments, or raises `InputError`. Returns None if they ask for nothing."""
        for name, count, least in ("frame_stack", frame_stack, 1), ("previous_actions", previous_actions, 0):
            if not (isinstance(count, Integral) and least <= int(count) <= MAX_STACK):
                raise InputError(
                    f"{name} is {count!r}, but must be a whole number from {least} to {MAX_STACK}"
                )
        if fps is not None and not (isinstance(fps, Real) and 0 < float(fps) < math.inf):
            raise InputError(f"fps is {fps!r}, but must be a number above 0")
        asked = cls(int(frame_stack), int(previous_actions), None if fps is None else float(fps))
        return None if asked == cls() else asked

    @property
    def stacks(self) -> bool:
        return self.frame_stack > 1 or self.previous_actions > 0

    def __str__(self) -> str:
        return f"frame_stack={self.frame_stack} and previous_actions={self.previous_actions}"

    def is_met_by(self, policy: "RealTime | None") -> bool:
        """Whether a policy stacks what this asks for. One that asks for no stack takes the policy's."""
        stacked = policy and (policy.frame_stack, policy.previous_actions)
        return not self.stacks or stacked == (self.frame_stack, self.previous_actions)

    def actions_key(self, observation: Space[Any]) -> Key | None:
        """Returns the key of the previous actions in the model's space, given the game's `observation`."""
        if not self.previous_actions:
            return None
        return len(observation.spaces) if isinstance(observation, Tuple) else ACTIONS_KEY

    def stacked_space(self, observation: Space[Any], action: Space[Any]) -> Space[Any]:
        """Returns the space that the model sees. Every stacked leaf has a new first axis, oldest first.

        A Dict or a Tuple gets the actions as one more part, so that the game's fields keep their names.
        """
        frames = observation if self.frame_stack == 1 else _stacked(observation, self.frame_stack)
        if isinstance(observation, Dict) and MASK_KEY in observation.spaces:  # Only the newest mask applies.
            assert isinstance(frames, Dict)
            frames = Dict([*(dict(frames.spaces) | {MASK_KEY: observation[MASK_KEY]}).items()])
        if not self.previous_actions:
            return frames
        actions = _stacked(action, self.previous_actions)
        if isinstance(frames, Tuple):
            return Tuple([*frames.spaces, actions])
        parts = frames.spaces if isinstance(frames, Dict) else {OBSERVATION_KEY: frames}
        if ACTIONS_KEY in parts:
            raise InputError(f"the observation has a field {ACTIONS_KEY!r} already, so none can be added")
        return Dict([*parts.items(), (ACTIONS_KEY, actions)])


def _stacked(space: Any, count: int) -> Space[Any]:
    def repeated(values: Any) -> Any:
        return np.stack([np.asarray(values)] * count)

    if isinstance(space, Dict | Tuple):
        parts: list[Any] = [(key, _stacked(part, count)) for key, part, _ in children(space, "")]
        return Dict(parts) if isinstance(space, Dict) else Tuple(part for _, part in parts)
    if isinstance(space, Box):
        return Box(repeated(space.low), repeated(space.high), (count, *space.shape), space.low.dtype.type)
    if isinstance(space, MultiBinary):
        return MultiBinary((count, *space.shape))
    counts = space.nvec if isinstance(space, MultiDiscrete) else space.n
    return MultiDiscrete(repeated(counts), space.dtype, start=repeated(space.start))
