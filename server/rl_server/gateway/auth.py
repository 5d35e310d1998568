"""Who may join, and who may look."""

import hmac


class Auth:
    def __init__(self, token: str) -> None:
        self._token = token.encode()

    def accepts(self, token: str) -> bool:
        return hmac.compare_digest(token.encode(), self._token)

    def accepts_header(self, authorization: str) -> bool:
        # HTTP servers hand over a header's bytes as Latin-1.
        scheme, _, token = authorization.encode("latin-1").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token)
