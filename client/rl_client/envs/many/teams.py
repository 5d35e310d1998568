"""Divides a game's agents into the two sides of self-play."""

from collections.abc import Hashable, Sequence

from rl_client.envs.many.policy_names import PolicyNames, stem
from rl_shared.errors import InputError


class Teams:
    """Two agents oppose each other, and more go by their names: `red_0` and `red_1` against `blue_0`.

    It is immutable, so any thread may read it.
    """

    def __init__(self, agents: Sequence[Hashable], names: PolicyNames, chosen: Sequence[str]) -> None:
        """`chosen` has the agents of one side, if the user has named them. Raises `InputError` if unclear."""
        known, stems = list(map(str, agents)), list(dict.fromkeys(map(stem, agents)))
        listed = f"{', '.join(known) or 'not announced':.300}"
        if known and (unknown := set(chosen) - set(known)):
            raise InputError(f"--team names {min(unknown)!r}, but the game's agents are {listed}")
        self._first_stem = stems[0] if len(stems) == 2 and not chosen else None
        self._first = frozenset(chosen or known[:1])
        if not (chosen or self._first_stem or len(known) == 2) or self._first == set(known):
            raise InputError(
                f"--self-play needs two sides, and the agents are {listed}. Name one with --team"
            )
        if len(names.spaces) > 1:
            policies = ", ".join(map(repr, names.spaces))
            raise InputError(f"--self-play needs one policy for all agents, but they have {policies}")

    def side_of(self, agent: Hashable) -> int:
        is_first = str(agent) in self._first if self._first_stem is None else stem(agent) == self._first_stem
        return 0 if is_first else 1
