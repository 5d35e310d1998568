"""Who may play, and who may look and change."""

import hmac
import logging
from typing import NamedTuple

from rl_server.storage.players import Players
from rl_shared.errors import Error

_log = logging.getLogger(__name__)


class Cookie(NamedTuple):
    name: str
    value: str


class Auth:
    def __init__(self, admin_token: str, players: Players) -> None:
        self._admin, self._players = admin_token.encode(), players
        self._stamp, self._tokens = players.stamp(), players.tokens()
        # Browsers send a cookie to every port of a host, so it is not the token, and each server has its own.
        derived = hmac.digest(self._admin, b"dashboard", "sha256").hex()
        self.cookie = Cookie(f"rl-{derived[:8]}", derived[8:40])

    def is_cookie(self, value: str) -> bool:
        return hmac.compare_digest(value.encode(), self.cookie.value.encode())

    def is_admin(self, token: bytes) -> bool:
        return hmac.compare_digest(token, self._admin)

    def may_play(self, token: bytes) -> bool:
        self._refresh()
        # All are compared, so that the time does not tell which one matched.
        matches = [hmac.compare_digest(token, each.encode()) for each in self._tokens.values()]
        return self.is_admin(token) or any(matches)

    def _refresh(self) -> None:
        """A revoked client never asks again, so only a file that can be read revokes anyone."""
        if (stamp := self._players.stamp()) in (None, self._stamp):
            return
        self._stamp = stamp
        try:
            self._tokens = self._players.tokens()
        except Error as error:
            _log.error("%s. The players stay as they were.", error)


def bearer(authorization: str) -> bytes:
    # HTTP servers hand over a header's bytes as Latin-1.
    scheme, _, token = authorization.encode("latin-1").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""
