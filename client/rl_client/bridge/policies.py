"""The policies of one bridge. They outlast each game, so a game that restarts does not join again."""

import contextlib
import dataclasses
import threading
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from rl_client.acting import batches
from rl_client.acting.context import dry_run
from rl_client.acting.invalid import Mode
from rl_client.bridge.values import make_decoder
from rl_client.client import Client
from rl_client.errors import BatchInputError
from rl_client.exported import ExportedPolicy
from rl_client.shrink import Shrink
from rl_shared.errors import Error, InputError
from rl_shared.spaces.layout import Spaces

_WAIT_SLICE_S = 0.1


class Source(Protocol):
    """Where policies come from: a server, or exported files."""

    def join_one(self, name: str, spaces: Spaces | None, /) -> Client | ExportedPolicy: ...

    def next_explores(self) -> bool: ...

    def set_caps(self, caps: Mapping[str, str | None], /) -> None: ...


class Options(NamedTuple):
    """The flags that the bridge itself acts on."""

    unnamed: str
    """The name of the policy for a game that names none."""
    file: str | None
    """Without a server, the file for every name that is not `renamed`."""
    renamed: Mapping[str, str]
    """The server's policy, or the file, for a name that a game uses."""
    invalid: Mode = "raise"
    downscale: int = 1
    bits: int = 8
    waits_for_learner: bool = False


class Player:
    """One policy, with the checks that come before its episodes' calls. Any game's thread may use it."""

    def __init__(
        self, name: str, policy: Client | ExportedPolicy, spaces: Spaces, shrink: Shrink | None, invalid: Mode
    ) -> None:
        """`spaces` are the game's, whose observations go through `shrink`."""
        self.name, self.policy, self.spaces, self._shrink = name, policy, spaces, shrink
        self.context = policy._context
        self.dry_run = dry_run(self.context.spaces, invalid, self.context.select)
        self._decode_observation = make_decoder(spaces.observation, "observation")
        self.action = make_decoder(spaces.action, "action")

    def observation(self, given: object) -> object:
        """Converts a value from JSON to the one that an episode takes."""
        observation = self._decode_observation(given)
        return observation if self._shrink is None else self._shrink(observation)

    def check_batch(self, given: Sequence[object], masks: list[object]) -> batches.CheckedBatch:
        """Raises `BatchInputError` for the first agent whose observation or mask is invalid."""
        observations = []
        for index, each in enumerate(given):
            try:
                observations.append(self.observation(each))
            except InputError as error:
                raise BatchInputError(index, str(error)) from None
        return batches.check(self.context, observations, masks, len(masks))

    def can_play(self, spaces: Spaces | None) -> bool:
        """A client that the server has refused, as after its policy was deleted, would never train again."""
        if isinstance(self.policy, Client) and self.policy._network.has_failed:
            return False
        return spaces is None or not self.spaces.difference(spaces.observation, spaces.action)

    def status(self) -> dict[str, Any]:
        if isinstance(self.policy, Client):
            return dataclasses.asdict(self.policy.status())
        return {"version": self.policy._policy.version}

    def wait_for_learner(self) -> None:
        """Returns at once if there is no learner to wait for, so that the game plays on through an outage."""
        if isinstance(client := self.policy, Client):
            session = client._session
            with contextlib.suppress(Error):  # The client has logged its refusal, and its status shows it.
                while session.connected and not (client.wait_for_learner(_WAIT_SLICE_S) or session.finished):
                    pass


class Policies:
    """Any game's thread may use it."""

    def __init__(self, source: Source, options: Options) -> None:
        self.source, self.options = source, options
        self._players: dict[str, Player] = {}
        self._joining: dict[str, threading.Lock] = {}
        self.is_closing = False
        self._returns: dict[str, deque[float]] = defaultdict(partial(deque, maxlen=100))

    def join(self, name: str, spaces: Spaces | None) -> Player:
        """Waits for the policy, unless a game has joined it with these spaces before."""
        name = self.options.renamed.get(name, self.options.file or name)
        with self._joining.setdefault(name, threading.Lock()):
            if not (name in self._players and self._players[name].can_play(spaces)):
                self._players[name] = self._new_player(name, spaces)
            return self._players[name]

    def note_return(self, player: Player, total: float) -> None:
        self._returns[player.name].append(total)

    def latest_returns(self) -> dict[str, list[float]]:
        """Those of each policy's last 100 episodes."""
        return {name: copied for name, each in self._returns.copy().items() if (copied := list(each.copy()))}

    def _new_player(self, name: str, spaces: Spaces | None) -> Player:
        options, shrink, joined = self.options, None, spaces
        if (options.downscale, options.bits) != (1, 8):
            if spaces is None:
                raise InputError("with --downscale or --bits, the game must give its spaces")
            coarser = {"downscale": options.downscale, "bits": options.bits}
            shrink = Shrink(spaces.observation, invalid=options.invalid, **coarser)
            joined = Spaces(shrink.space, spaces.action)
        policy = self.source.join_one(name, joined)
        spaces = spaces or Spaces(policy.observation_space, policy.action_space)
        return Player(name, policy, spaces, shrink, options.invalid)
