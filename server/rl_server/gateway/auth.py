"""Checks tokens: a player's lets a game play, and the admin's also opens the API and the dashboard."""

import hmac
import logging

from rl_server.storage.players import Players
from rl_shared.errors import Error

_log = logging.getLogger(__name__)


class Auth:
    """The valid tokens, and the dashboard's signed cookie. The event loop owns it."""

    def __init__(self, admin_token: str, players: Players) -> None:
        self._admin, self._players = admin_token.encode(), players
        self._file_signature, self._tokens = players.file_signature(), players.tokens()
        self.cookie_name = f"rl-{self._signed('name')[:8]}"
        """It differs between servers, because browsers share cookies between the ports of one host."""

    def cookie(self, until: int) -> str:
        """Returns a cookie value that counts as the admin's token until that Unix time."""
        return f"{until}.{self._signed(str(until))}"

    def is_cookie(self, value: str, now: float) -> bool:
        until, _, signature = value.partition(".")
        return hmac.compare_digest(signature.encode(), self._signed(until).encode()) and now < int(until)

    def is_admin(self, token: bytes) -> bool:
        return hmac.compare_digest(token, self._admin)

    def may_play(self, token: bytes) -> bool:
        self._refresh()
        # Every token is compared, so that the time taken does not reveal which one matched.
        matches = [hmac.compare_digest(token, each.encode()) for each in self._tokens.values()]
        return self.is_admin(token) or any(matches)

    def _signed(self, text: str) -> str:
        return hmac.digest(self._admin, text.encode(), "sha256").hex()[:32]

    def _refresh(self) -> None:
        """Reloads the players' file if it has changed.

        A refused client never retries, so a file that is missing or unreadable must not revoke anyone.
        """
        if (signature := self._players.file_signature()) in (None, self._file_signature):
            return
        self._file_signature = signature
        try:
            self._tokens = self._players.tokens()
        except Error as error:
            _log.error("%s. The players stay as they were.", error)


def bearer(authorization: str) -> bytes:
    """Returns the token in an `Authorization: Bearer` header, or empty bytes."""
    # HTTP servers hand over a header's bytes as Latin-1.
    scheme, _, token = authorization.encode("latin-1").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""
