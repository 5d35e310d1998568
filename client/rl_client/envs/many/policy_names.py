"""Decides which policy plays each agent of a game."""

import re
from collections.abc import Hashable, Mapping, Sequence

from rl_client.envs.many.events import Game
from rl_shared.errors import InputError
from rl_shared.protocol.messages import DEFAULT_POLICY
from rl_shared.spaces.layout import Spaces


class PolicyNames:
    """Agents whose spaces match share a policy, unless the user has named one. The game's thread owns it.

    If all of them match, the policy has the default name. Otherwise each is named after its first agent,
    without a number at the end: `hunter_0` and `hunter_1` share `hunter`.
    """

    def __init__(self, game: Game, default: str, chosen: Mapping[str, str], *, makes_up_names: bool) -> None:
        """`chosen` has a policy for some agents, by the agents' names as text."""
        self._game, self._default, self._chosen, self._makes_up_names = game, default, chosen, makes_up_names
        self.spaces: dict[str, Spaces] = {}
        """Those of each policy that has been named so far."""
        self._first_agents: dict[str, Hashable] = {}
        agents = {agent: game.spaces(agent) for agent in game.possible_agents}
        if agents and (unknown := chosen.keys() - set(map(str, agents))):
            known = ", ".join(map(str, agents))
            raise InputError(f"--policy-of names {min(unknown)!r}, but the game's agents are {known:.300}")
        leaders: list[Hashable] = []
        for agent, spaces in agents.items():
            if str(agent) not in chosen and not any(_match(spaces, agents[each]) for each in leaders):
                leaders.append(agent)
        self._groups = [(agents[each], self._group_name(each, leaders)) for each in leaders]
        """The policies that were not chosen by the user."""
        self._known = {agent: self._assign(agent, spaces) for agent, spaces in agents.items()}

    def of(self, agent: Hashable) -> str:
        """A game may invent agents without end, so only those that it has announced are remembered."""
        return self._known.get(agent) or self._assign(agent, self._game.spaces(agent))

    def _assign(self, agent: Hashable, spaces: Spaces) -> str:
        name = self._chosen.get(str(agent)) or next(
            (x for own, x in self._groups if _match(own, spaces)), None
        )
        if name is None:
            name = self._group_name(agent, [*self._first_agents.values(), agent])
            self._groups.append((spaces, name))
        first = self._first_agents.setdefault(name, agent)
        if found := self.spaces.setdefault(name, spaces).difference(spaces.observation, spaces.action):
            field, own, theirs = found
            raise InputError(
                f"{field} is {own!s} for {agent!r}, but {theirs!s} for {first!r}, "
                f"so they cannot share {name!r}. Give one of them another with --policy-of"
            )
        return name

    def _group_name(self, agent: Hashable, leaders: Sequence[Hashable]) -> str:
        """`leaders` has the first agent of each group."""
        if len(leaders) == 1 or not self._makes_up_names:
            return self._default
        stems = [stem(each) for each in leaders]
        name = stem(agent) if stems.count(stem(agent)) == 1 else str(agent)
        return name if self._default == DEFAULT_POLICY else f"{self._default}-{name}"


def stem(agent: Hashable) -> str:
    """Returns an agent's name without a number at its end."""
    return re.sub(r"[-_ ]*\d+$", "", str(agent)) or str(agent)


def _match(first: Spaces, second: Spaces) -> bool:
    return first.descriptions == second.descriptions or not first.difference(
        second.observation, second.action
    )
