"""The errors that only a client raises."""

from rl_shared.errors import Error, InputError

FORKED = (
    "this client was created before the process forked, and only the parent has its connection; "
    "create a new client in the child"
)


class UnreachableError(Error, TimeoutError):
    """No policy arrived within the client's timeout."""


class BatchInputError(InputError):
    """The observation or the mask of one agent in a batch is invalid."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(index, problem)
        self.index: int = index
        self.problem = problem

    def __str__(self) -> str:
        return f"at index {self.index}: {self.problem}"


class ClosedError(Error):
    """The episode has ended or was abandoned, or the client is closed or belongs to another process."""


class InstallationError(Error, ImportError):
    """A library that the client needs does not load on this machine."""
