"""The exceptions that the client and the server share."""


class Error(Exception):
    """The base class of every error that rl-client and rl-server raise on purpose."""


class InputError(Error, ValueError):
    """The caller passed an invalid argument. The call changed nothing."""

    index: int | None = None
    """In a batch, the place of the agent whose observation or mask is invalid."""


class ProtocolError(Error):
    """The peer sent something that the protocol does not allow."""


class RefusedError(Error):
    """The connection was refused, for example because of a wrong token, certificate or protocol version.

    `code` names the cause. docs/protocol.md lists the codes that a server sends.
    """

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.code = code
