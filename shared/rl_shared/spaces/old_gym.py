"""Converts the spaces of the older `gym` package to Gymnasium's, without importing `gym`."""

from typing import Any

from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rl_shared.errors import InputError


def to_gymnasium(space: Any) -> Any:
    """Returns the Gymnasium space that equals one of `gym`'s. Anything else is returned as it is."""
    kinds = {each.__name__ for each in type(space).__mro__ if each.__module__.startswith("gym.spaces.")}
    if "Dict" in kinds:
        return Dict([(key, to_gymnasium(part)) for key, part in space.spaces.items()])
    if "Tuple" in kinds:
        return Tuple(map(to_gymnasium, space.spaces))
    if "Box" in kinds:
        if not (space.low <= space.high).all():  # gym allows it, and Gymnasium does not.
            raise InputError(f"{space!s:.200} has a low bound above its high one")
        return Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return Discrete(int(space.n), start=int(getattr(space, "start", 0)))  # gym 0.22 added `start`.
    if "MultiDiscrete" in kinds:
        return MultiDiscrete(space.nvec, space.dtype)
    if "MultiBinary" in kinds:
        return MultiBinary(space.n)
    return space
