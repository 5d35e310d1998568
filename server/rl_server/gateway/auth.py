"""Who may play, and who may look and change."""

import hmac
import logging

from rl_server.storage.data_folder import StorageError
from rl_server.storage.players import Players

_log = logging.getLogger(__name__)


class Auth:
    def __init__(self, admin_token: str, players: Players) -> None:
        self._admin, self._players = admin_token.encode(), players
        self._tokens = players.tokens()
        self._complaint = ""

    def is_admin(self, token: bytes) -> bool:
        return hmac.compare_digest(token, self._admin)

    def may_play(self, token: bytes) -> bool:
        """By the players' file as it is now, so that a change needs no restart."""
        try:
            self._tokens, self._complaint = self._players.tokens(), ""
        except StorageError as error:
            if self._complaint != str(error):
                _log.error("%s. The players stay as they were.", error)
            self._complaint = str(error)
        # All are compared, so that the time does not tell which one matched.
        return sum(
            hmac.compare_digest(token, each.encode()) for each in self._tokens.values()
        ) > 0 or self.is_admin(token)


def bearer(authorization: str) -> bytes:
    # HTTP servers hand over a header's bytes as Latin-1.
    scheme, _, token = authorization.encode("latin-1").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""
