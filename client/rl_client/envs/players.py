"""What the loops that play environments need from the policies behind them."""

from collections.abc import Callable, Mapping
from typing import Protocol

from rl_client.client import Client
from rl_client.exported import ExportedPolicy
from rl_shared.spaces.layout import Spaces

Returns = Mapping[str, float]
"""The mean return of each policy's agents, in one episode of an environment."""


class Players(Protocol):
    """The policies of one `rl-client play`: clients of a server, or exported files."""

    def join(self, policies: Mapping[str, Spaces]) -> list[Client | ExportedPolicy]:
        """Returns a player for each of these names, or raises if its spaces do not fit."""

    def next_explores(self) -> bool:
        """Whether the next episode of an environment samples its actions. If not, it is an evaluation."""

    def make_ready(self) -> Callable[[], bool]:
        """Makes one environment's function that may wait, and then returns whether to take a step."""
