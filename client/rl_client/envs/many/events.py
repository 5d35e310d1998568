"""What a game of many agents reports after each step, whichever library it comes from."""

import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from rl_client.acting import inputs
from rl_client.match import SCORES, Result
from rl_shared.errors import InputError
from rl_shared.spaces.layout import Spaces

ONLY_AGENT = "agent"
"""The name of the agent in an environment that has one."""

Options = Callable[[Sequence[int]], dict[str, Any] | None]
"""A game calls it with the numbers of environments that it is about to reset. It returns their options."""


class Kind(enum.Enum):
    """What has become of an agent, or of a whole environment."""

    ACTS = enum.auto()
    WAITS = enum.auto()
    TERMINATED = enum.auto()
    TRUNCATED = enum.auto()
    GAME_OVER = enum.auto()
    """The environment's episode is over. Its later events belong to the next."""


class Event(NamedTuple):
    """News of one agent."""

    kind: Kind
    env: int
    """The number of the environment, among those that are played side by side."""
    agent: Hashable = ONLY_AGENT
    reward: object = 0.0
    """What the agent has earned since its last event."""
    observation: object = None
    mask: object = None
    metrics: Mapping[str, object] | None = None
    result: Result | None = None


class Game(Protocol):
    """One or more environments, which reset themselves. The thread that made them owns it."""

    possible_agents: Sequence[Hashable]
    """The agents that are known before the first reset. Others may come."""

    def spaces(self, agent: Hashable) -> Spaces: ...
    def reset(self, seed: int | None, options: Options) -> list[Event]:
        """`options` serves for the later resets too."""

    def step(self, actions: Sequence[Any]) -> list[Event]:
        """Takes an action for each of the last events whose kind is `ACTS`, in their order."""

    def close(self) -> None: ...


def ending(
    env: int, agent: Hashable, terminated: object, reward: object, observation: object, info: object
) -> Event:
    """Returns the event for an agent whose episode is over. `info` is the agent's last."""
    metrics, stated = (info.get("metrics"), info.get("result")) if isinstance(info, Mapping) else (None, None)
    metrics = dict(metrics) if isinstance(metrics, Mapping) else None
    result: Any = stated if isinstance(stated, str) and stated in SCORES else None
    if terminated:
        return Event(Kind.TERMINATED, env, agent, reward, metrics=metrics, result=result)
    # The game is reset before the event is read, and may then reuse the observation's buffers.
    return Event(Kind.TRUNCATED, env, agent, reward, _copied(observation), metrics=metrics, result=result)


def _copied(value: object) -> object:
    """Unlike `copy.deepcopy`, it cannot fail on an object that belongs to the game, such as a COM array."""
    if isinstance(value, Mapping):
        return {key: _copied(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_copied, value))
    try:
        return inputs.numbers("observation", value).copy()
    except InputError:  # The episode reports it.
        return value
