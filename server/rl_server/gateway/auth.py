"""Checks tokens: a player's lets a game play, and the admin's also opens the API and the dashboard."""

import hmac
import logging
import secrets
import time

from rl_server.storage.players import Players
from rl_server.storage.sign_outs import SignOuts
from rl_shared.errors import Error, RefusedError

_log = logging.getLogger(__name__)

SIGNED_IN_S = 7 * 86_400


class Auth:
    """The valid tokens, and the dashboard's signed cookie. The event loop owns it."""

    def __init__(self, admin_token: str, players: Players) -> None:
        self._admin, self._players = admin_token.encode(), players
        self._file_signature, self._access = players.file_signature(), players.access()
        self._sign_outs = SignOuts(players.folder, int(time.time()) + SIGNED_IN_S - 1)
        self.cookie_name = f"rl-{self._signed('name')[:8]}"
        """It differs between servers, because browsers share cookies between the ports of one host."""

    def cookie(self, until: int) -> str:
        """Returns a cookie value that counts as the admin's token until that Unix time."""
        # The random part lets one browser sign out without another that signed in during the same second.
        claim = f"{until}-{secrets.token_hex(8)}"
        return f"{claim}.{self._signed(claim)}"

    def is_cookie(self, value: str, now: float) -> bool:
        signature, until = self._verified(value)
        return now < until and not self._sign_outs.includes(signature, until)

    def sign_out(self, value: str, now: float) -> None:
        """Refuses this cookie from now on. A disk thread calls it. Raises if it cannot be stored."""
        if self.is_cookie(value, now):
            self._sign_outs.add(*self._verified(value), now)

    def is_admin(self, token: bytes) -> bool:
        return hmac.compare_digest(token, self._admin)

    def may_play(self, token: bytes) -> bool:
        return self.player(token) is not None or self.is_admin(token)

    def player(self, token: bytes) -> str | None:
        """Returns the name of the player whose token this is."""
        self._refresh()
        # Every token is compared, so that the time taken does not reveal which one matched.
        tokens = self._access.tokens
        names = [name for name, each in tokens.items() if hmac.compare_digest(token, each.encode())]
        return names[0] if names else None

    def require_policy(self, token: bytes, policy: str) -> None:
        """Raises `RefusedError` if the token is a player's who is limited to other policies."""
        player = self.player(token)
        if player and (allowed := self._access.policies.get(player)) and policy not in allowed:
            names = ", ".join(map(repr, allowed))
            raise RefusedError("policy", f"this token may play only {names}, and not {policy!r:.80}")

    def _verified(self, cookie: str) -> tuple[str, int]:
        """Returns a cookie's signature and its expiry, which is 0 if this server did not make it."""
        claim, _, signature = cookie.partition(".")
        until = claim.partition("-")[0]
        is_genuine = hmac.compare_digest(signature.encode(), self._signed(claim).encode())
        return signature, int(until) if is_genuine else 0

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
            self._access = self._players.access()
        except Error as error:
            _log.error("%s. The players stay as they were.", error)


def bearer(authorization: str) -> bytes:
    """Returns the token in an `Authorization: Bearer` header, or empty bytes."""
    # HTTP servers hand over a header's bytes as Latin-1.
    scheme, _, token = authorization.encode("latin-1").partition(b" ")
    return token.strip() if scheme.lower() == b"bearer" else b""
