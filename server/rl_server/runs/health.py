"""Whether a run can train, and what is wrong with it."""

import contextlib
import enum
import logging
from collections.abc import Iterator

from rl_server.training.interface import StoppingError
from rl_shared.errors import Error

_log = logging.getLogger(__name__)

_MAX_FAILED_UPDATES = 3


class Health(enum.IntEnum):
    """A run's health, from best to worst. With several faults at once, it is the worst of them."""

    OK = enum.auto()
    # Training goes on with these.
    CURVES_FAILED = enum.auto()
    CALLBACK_FAILED = enum.auto()
    EXPORT_FAILED = enum.auto()
    CHECKPOINT_FAILED = enum.auto()
    UPDATE_FAILED = enum.auto()
    # With these the policy cannot learn, and /healthz answers 503.
    UPDATES_KEEP_FAILING = enum.auto()
    JOURNAL_FAILED = enum.auto()
    HUNG = enum.auto()
    DEAD = enum.auto()

    @property
    def can_train(self) -> bool:
        """Waiting for steps, however long, counts as being able to train."""
        return self < Health.UPDATES_KEEP_FAILING


_MESSAGES = {
    Health.CURVES_FAILED: "the curves are not being kept",
    Health.CALLBACK_FAILED: "on_update failed",
    Health.EXPORT_FAILED: "the exported policy is out of date, and is written again later",
    Health.CHECKPOINT_FAILED: "the last checkpoint failed, and is tried again at the next interval",
    Health.UPDATE_FAILED: "the last update failed and was undone",
    Health.JOURNAL_FAILED: "training waits until it can write",
    Health.HUNG: "the training thread has hung",
    Health.DEAD: "training has stopped until the server is restarted",
}


class HealthMonitor:
    """A run's present faults. Each background task reports and clears its own. The event loop owns it."""

    def __init__(self, policy_name: str) -> None:
        self.faults: dict[Health, str] = {}
        """The message of each fault whose work has not succeeded since."""
        self._policy_name = policy_name
        self._failed_updates = 0

    @property
    def state(self) -> Health:
        floor = Health.UPDATES_KEEP_FAILING if self._failed_updates >= _MAX_FAILED_UPDATES else Health.OK
        return max([floor, *self.faults])

    @property
    def error(self) -> str | None:
        """The messages of all present faults, worst first."""
        return "; ".join(self.faults[fault] for fault in sorted(self.faults, reverse=True)) or None

    def report(self, fault: Health, cause: Exception | None = None) -> None:
        """Records a fault, and logs it unless it is only a repeat. An unexpected cause gets its traceback."""
        message = _MESSAGES[fault] if cause is None else f"{_MESSAGES[fault]}: {str(cause) or repr(cause)}"
        if self.faults.get(fault) != message:
            traceback = None if isinstance(cause, Error) else cause
            _log.error("Policy %r: %s", self._policy_name, message, exc_info=traceback)
        self.faults[fault] = message
        if fault is Health.UPDATE_FAILED:
            self._failed_updates += 1

    def clear(self, fault: Health) -> None:
        self.faults.pop(fault, None)
        if fault is Health.UPDATE_FAILED:
            self._failed_updates = 0

    @contextlib.contextmanager
    def attempt(self, fault: Health) -> Iterator[None]:
        """Reports `fault` if the block raises, and clears it if the block succeeds. Nothing is raised."""
        try:
            yield
        except StoppingError:
            pass  # Work that a stop has interrupted neither failed nor succeeded.
        except Exception as error:
            self.report(fault, error)
        else:
            self.clear(fault)
