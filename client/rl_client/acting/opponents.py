"""Chooses who plays the other side in self-play."""

from typing import NamedTuple

import numpy as np

from rl_client.acting.policy import Policy


class Opponents(NamedTuple):
    """The league's members that a client holds. It is immutable, so any thread may read it."""

    policies: tuple[Policy, ...] = ()
    shares: tuple[int, ...] = ()
    newest_share: float = 1.0

    def choose(self, newest: Policy | None, rng: np.random.Generator) -> Policy | None:
        """Returns a past version, or None if the newest should play."""
        if not self.policies or newest is None or rng.random() < self.newest_share:
            return None
        chosen = self.policies[rng.choice(len(self.shares), p=np.divide(self.shares, sum(self.shares)))]
        # A member that has only just joined is the newest, whose steps are worth keeping.
        return chosen if chosen.run == newest.run and chosen.version < newest.version else None
