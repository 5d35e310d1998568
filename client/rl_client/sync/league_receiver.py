"""Keeps the past versions that the server's league names, and asks for those that the client has missed."""

from collections.abc import Callable

from rl_client.acting.opponents import Opponents
from rl_client.acting.policy import Policy
from rl_client.sync.weight_receiver import VersionedReplica, WeightReceiver
from rl_shared.errors import ProtocolError
from rl_shared.protocol.messages import MAX_LEAGUE, MAX_LEAGUE_WEIGHTS, League, Opponent, SelfPlay

_MAX_BYTES_PER_WEIGHT, _SLACK_BYTES = 48, 1 << 20
"""These bound a download. A lossless stream has the longest chain, of about five keyframes."""


class LeagueReceiver:
    """The network thread owns it. Any thread may read `opponents`, and set `is_used`."""

    def __init__(self) -> None:
        self.opponents = Opponents()
        self.is_used = False
        """Whether the game has asked for an opponent. Until then, none is downloaded."""
        self.roster: League | None = None
        self.unsaved: list[VersionedReplica] = []
        """Members that have been kept, and are not in the cache yet."""
        self._held: dict[int, Policy] = {}
        self._download, self._download_version = bytearray(), -1
        self._request: SelfPlay | None = None
        """The last one of this connection."""

    def forget(self) -> None:
        """Call it for another run, or when the server has contradicted the weights of this one."""
        self.opponents, self.roster, self.unsaved, self._held = Opponents(), None, [], {}
        self._download, self._download_version = bytearray(), -1

    def disconnect(self) -> None:
        self._request = None

    def set_roster(self, roster: League, receiver: WeightReceiver) -> None:
        count = len(roster.versions)
        if count > MAX_LEAGUE or count * receiver.size > MAX_LEAGUE_WEIGHTS:
            raise ProtocolError(f"a league may have {MAX_LEAGUE} members and {MAX_LEAGUE_WEIGHTS:,} weights")
        if len(roster.shares) != count or 0 in roster.shares or not 0 <= roster.newest_share <= 1:
            raise ProtocolError(
                "a league needs a share above 0 for each member, and newest_share from 0 to 1"
            )
        self.roster = roster
        self._held = {version: each for version, each in self._held.items() if version in roster.versions}
        self._publish()
        self.note_weights(receiver)

    def lacks(self, version: int | None) -> bool:
        return self.roster is not None and version in self.roster.versions and version not in self._held

    def note_weights(self, receiver: WeightReceiver) -> None:
        """Keeps the shared stream's present version, if it is a member."""
        if self.lacks(receiver.holding.version):
            receiver.replay([])
            assert receiver.shared is not None
            self._keep(receiver.shared, receiver)

    def load(self, read: Callable[[int], VersionedReplica | None], receiver: WeightReceiver) -> None:
        """Keeps the missing members that `read` finds in the cache."""
        for version in filter(self.lacks, self.roster.versions if self.roster else ()):
            if (member := read(version)) is not None:
                self._held[version] = receiver.policy_of(member)
                self._publish()

    def add_chunk(self, chunk: Opponent, receiver: WeightReceiver) -> None:
        """Chunks of an earlier request may still be on their way, and are passed over."""
        if (chunk.version, chunk.offset) != (self._download_version, len(self._download)):
            return
        limit = min(chunk.size, _MAX_BYTES_PER_WEIGHT * receiver.size + _SLACK_BYTES)
        self._download += chunk.data
        if len(self._download) < limit:
            return
        data, self._download, self._download_version = bytes(self._download), bytearray(), -1
        if self.lacks(chunk.version):
            self._keep(receiver.rebuild(chunk.version, chunk.checksum, data), receiver)

    def next_request(self, receiver: WeightReceiver) -> SelfPlay | None:
        """Asks for the missing member that is played most, of those that the stream has left behind."""
        if not self.is_used:
            return None
        if not self.lacks(self._download_version):
            roster, passed = self.roster or League((), b"", 1), receiver.holding.version or 0
            pairs = zip(roster.shares, roster.versions, strict=True)
            missing = [
                (share, version) for share, version in pairs if version < passed and self.lacks(version)
            ]
            self._download, self._download_version = bytearray(), max(missing, default=(0, -1))[1]
        wanted = None if self._download_version < 0 else self._download_version
        if self._request is not None and self._request.wanted == wanted:
            return None
        self._request = SelfPlay(wanted, len(self._download))
        return self._request

    def _keep(self, member: VersionedReplica, receiver: WeightReceiver) -> None:
        self._held[member.version] = receiver.policy_of(member)
        self.unsaved.append(member)
        self._publish()

    def _publish(self) -> None:
        assert self.roster is not None
        shares = dict(zip(self.roster.versions, self.roster.shares, strict=True))
        self.opponents = Opponents(
            tuple(self._held.values()), tuple(shares[each] for each in self._held), self.roster.newest_share
        )
