"""The errors that only a client raises."""

from rl_shared.errors import Error


class UnreachableError(Error, TimeoutError):
    """No policy arrived within the client's timeout."""


class ClosedError(Error):
    """The episode has ended or was abandoned, or the client is closed."""
