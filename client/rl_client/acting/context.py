"""What all episodes of one client, or of one exported policy, share."""

from collections.abc import Callable
from numbers import Integral

import numpy as np

from rl_client.acting.distributions import Distribution
from rl_client.acting.inputs import Inputs
from rl_client.acting.invalid import InvalidValues
from rl_client.acting.masks import Masks
from rl_client.acting.recorder import Recorder
from rl_shared.errors import InputError
from rl_shared.spaces.description import MASK_KEY
from rl_shared.spaces.layout import Spaces
from rl_shared.spaces.resizing import ImageSize


class EpisodeContext:
    """The input checks, action distribution and random generator. Any of the game's threads may use it."""

    def __init__(
        self,
        spaces: Spaces,
        rng: np.random.Generator,
        invalid: InvalidValues | None = None,
        select: Callable[[object], object] | None = None,
    ) -> None:
        """`select` takes from each of the game's observations the fields that belong to `spaces`."""
        self.spaces, self.rng, self.select = spaces, rng, select
        self.invalid = invalid or InvalidValues()
        self.inputs = Inputs(spaces.game, self.invalid)
        self.masks = Masks(spaces.game, self.invalid)
        self._recorders: dict[tuple[ImageSize, ...], Recorder] = {(): Recorder(spaces)}
        self.distribution = Distribution(spaces)
        if spaces.mask_entries is not None and spaces.actions.choices and not spaces.has_mask_entry:
            size = f"it has {spaces.mask_entries} entries, but needs {spaces.actions.mask_needs}"
            self.invalid.warn_once(MASK_KEY, f"observation[{MASK_KEY!r}] is not used as a mask: {size}.")

    def recorder(self, image_sizes: tuple[ImageSize, ...]) -> Recorder:
        """Returns the recorder for a model that takes its images at these sizes."""
        if image_sizes not in self._recorders:
            self._recorders[image_sizes] = Recorder(self.spaces.shrunk(image_sizes))
        return self._recorders[image_sizes]

    def check(self, observation: object, mask: object = None, *action: object) -> None:
        """Raises `InputError` if an episode would refuse these values, or this optional recorded action."""
        allowed = self.masks.allowed(self.check_last(observation), mask)
        for each in action:
            self.distribution.to_sample(self.inputs.action(each), allowed)

    def check_last(self, observation: object) -> object:
        """Does the same for an observation that no action follows. Returns the fields that are used."""
        selected = observation if self.select is None else self.select(observation)
        self.inputs.observation(selected)
        return selected


def make_rng(seed: int | None) -> np.random.Generator:
    """Returns a random generator for sampling actions. Raises `InputError` for an invalid seed."""
    if seed is not None and not (isinstance(seed, Integral) and seed >= 0):
        raise InputError(f"seed is {seed!r}, but must be a whole number of 0 or more")
    return np.random.default_rng(seed)


def dry_run(spaces: Spaces, invalid: str, select: Callable[[object], object] | None = None) -> EpisodeContext:
    """Returns a context whose `check` has no effect: it neither warns nor adds to a client's count."""
    return EpisodeContext(spaces.game, make_rng(0), InvalidValues(invalid, silent=True), select)
