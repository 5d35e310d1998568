"""The one error tree of both sides."""


class Error(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(Error, ValueError):
    """The caller passed something unusable. Nothing was changed."""


class ProtocolError(Error):
    """The other side sent something that the protocol does not allow."""


class RefusedError(Error):
    """The server will not serve this connection. docs/protocol.md lists the codes."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.code = code
