"""Tells one client who is in the league, and sends it the weights of members that it lacks."""

from rl_server.runs.league import League
from rl_shared.protocol import messages
from rl_shared.protocol.messages import Opponent, SelfPlay

_CHUNK_BYTES = 4096


class LeagueSender:
    """One connection's view of a run's league. The event loop owns it."""

    def __init__(self, league: League) -> None:
        self._league = league
        self._told: messages.League | None = None
        self._wanted: int | None = None
        self._offset = 0

    def receive(self, request: SelfPlay) -> None:
        """Each request replaces the last."""
        self._wanted, self._offset = request.wanted, request.offset

    def next_roster(self) -> messages.League | None:
        told, self._told = self._told, self._league.message
        return None if told is self._told else self._told

    def next_chunk(self) -> Opponent | None:
        """A member that has left is not sent. The client learns of that from the next roster."""
        if self._wanted is None or self._offset >= len(chain := self._league.chains.get(self._wanted, b"")):
            return None
        start, self._offset = self._offset, self._offset + _CHUNK_BYTES
        checksum = bytes.fromhex(self._league.members[self._wanted].checksum)
        return Opponent(self._wanted, checksum, len(chain), chain[start : self._offset], start)
