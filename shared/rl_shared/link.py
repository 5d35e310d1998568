"""The join link: where a server is and the token it wants, in one string that needs no shell quoting."""

from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

from rl_shared.errors import InputError

DEFAULT_PORT = 8765
_SCHEMES = {"ws": "ws", "http": "ws", "wss": "wss", "https": "wss"}


@dataclass(frozen=True)
class Link:
    url: str
    """Holds no secret, so it may be logged."""
    token: str | None = field(repr=False)

    @classmethod
    def to(cls, host: str, port: int, token: str | None) -> "Link":
        return cls(f"ws://{_bracketed(host)}:{port}", token)

    @classmethod
    def parse(cls, text: str) -> "Link":
        if not isinstance(text, str):
            raise InputError(f"the link is a {type(text).__name__}, but must look like ws://TOKEN@host:port")
        text = text.strip().strip("\"'")
        try:
            parts = urlsplit(text if "://" in text else f"ws://{text}")
            scheme, host, port = _SCHEMES[parts.scheme], parts.hostname, parts.port
            if not host or " " in host:
                raise ValueError
        except (KeyError, ValueError):
            # The text may hold a token, so it is not repeated.
            raise InputError("the link must look like ws://TOKEN@host:port or ws://host:port") from None
        port = port or (443 if scheme == "wss" else DEFAULT_PORT)
        url = f"{scheme}://{_bracketed(host)}:{port}{parts.path.rstrip('/') and parts.path}"
        return cls(url, unquote(parts.username) if parts.username else None)

    def with_secret(self) -> str:
        return self.url.replace("://", f"://{quote(self.token, safe='')}@", 1) if self.token else self.url


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
