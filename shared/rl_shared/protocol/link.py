"""The join link: a URL with a server's address, token and certificate pin. It needs no shell quoting."""

import hashlib
import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

from rl_shared.errors import InputError

DEFAULT_PORT = 8765
_SCHEMES = {"ws": "ws", "http": "ws", "wss": "wss", "https": "wss"}
_PIN_DIGITS = 32


@dataclass(frozen=True)
class Link:
    """A parsed join link. It is immutable, so any thread may read it."""

    url: str
    """The WebSocket URL without the token and the pin, so it is safe to log."""
    token: str | None = field(repr=False)
    pin: str | None = None
    """The fingerprint of the only certificate to accept. If None, the system's authorities are trusted."""

    @classmethod
    def to(cls, host: str, port: int, token: str | None, *, secure: bool = False) -> "Link":
        """Builds a join link, without a pin, from its parts."""
        return cls(f"{'wss' if secure else 'ws'}://{_bracketed(host)}:{port}", token)

    @classmethod
    def parse(cls, text: str, like: "Link | None" = None) -> "Link":
        """Parses a join link, or raises `InputError`. A bare host takes its scheme and port from `like`."""
        if not isinstance(text, str):
            raise InputError(f"the link is a {type(text).__name__}, but must look like ws://TOKEN@host:port")
        text, like = text.strip().strip("\"'"), like or cls.to("host", DEFAULT_PORT, None)
        try:
            parts = urlsplit(text if "://" in text else f"{'wss' if like.secure else 'ws'}://{text}")
            scheme, host, port = _SCHEMES[parts.scheme], parts.hostname, parts.port
            if not host or " " in host:
                raise ValueError
        except (KeyError, ValueError):
            # The text may hold a token, so the error message does not quote it.
            raise InputError("the link must look like ws://TOKEN@host:port or ws://host:port") from None
        pin = parts.password.lower() if parts.password else None
        if pin and not re.fullmatch(f"[0-9a-f]{{{_PIN_DIGITS}}}", pin):
            raise InputError(
                f"the pin in wss://TOKEN:PIN@host:port has {_PIN_DIGITS} hex digits; copy the whole link"
            )
        if pin and scheme != "wss":
            raise InputError("a link with a pin must look like wss://TOKEN:PIN@host:port, with wss")
        port = port or (like.address[1] if "://" not in text else 443 if scheme == "wss" else DEFAULT_PORT)
        url = f"{scheme}://{_bracketed(host)}:{port}{parts.path.rstrip('/') and parts.path}"
        return cls(url, unquote(parts.username) if parts.username else None, pin)

    @property
    def secure(self) -> bool:
        return self.url.startswith("wss:")

    @property
    def address(self) -> tuple[str, int]:
        """The host and the port."""
        parts = urlsplit(self.url)
        return parts.hostname or "", parts.port or DEFAULT_PORT

    def at(self, address: str) -> "Link":
        """Returns a join link to the same server at another address: a host, `host:port` or a proxy's URL."""
        other = Link.parse(address, like=self)
        return Link(other.url, self.token, self.pin if other.secure else None)

    def with_secret(self) -> str:
        """Returns the whole join link as text, including the token and the pin. Do not log it."""
        credentials = quote(self.token or "", safe="") + (f":{self.pin}" if self.pin else "")
        return self.url.replace("://", f"://{credentials}@", 1) if credentials else self.url


def pin_of(certificate_der: bytes) -> str:
    """Returns a certificate's pin, which is the first 32 hex digits of its SHA-256."""
    return hashlib.sha256(certificate_der).hexdigest()[:_PIN_DIGITS]


def _bracketed(host: str) -> str:
    """Puts an IPv6 address in brackets, as a URL requires."""
    return f"[{host}]" if ":" in host else host
