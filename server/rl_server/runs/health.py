"""Whether a run can train, and what is wrong with it or with the server."""

import asyncio
import contextlib
import enum
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from rl_server.runs.waiting import wait_at_most
from rl_server.training.interface import OutOfMemoryError, StoppingError
from rl_shared.errors import Error

_log = logging.getLogger(__name__)

_MAX_FAILURES = 3
_RESTART_S = 1.0
_CRASH_SHOWN_S = 30.0
"""This is longer than a client waits to reconnect, so a crash that each connection repeats stays shown."""
_CRASH_COUNTED_S = 600.0
"""Crashes count as in a row if they are less than this far apart."""


class Health(enum.IntEnum):
    """A run's health, from best to worst. With several faults at once, it is the worst of them."""

    OK = enum.auto()
    # Training goes on with these.
    CURVES_FAILED = enum.auto()
    CALLBACK_FAILED = enum.auto()
    PLAY_NOT_STORED = enum.auto()
    DEMONSTRATIONS_SKIPPED = enum.auto()
    DEMONSTRATIONS_NOT_STORED = enum.auto()
    EXPORT_FAILED = enum.auto()
    CHECKPOINT_FAILED = enum.auto()
    CRASHED = enum.auto()
    UPDATE_FAILED = enum.auto()
    # With these the policy cannot be relied on to learn, and /healthz answers 503.
    KEEPS_CRASHING = enum.auto()
    UPDATES_KEEP_FAILING = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    JOURNAL_FAILED = enum.auto()
    WORKER_HUNG = enum.auto()
    HUNG = enum.auto()
    DEAD = enum.auto()

    @property
    def can_train(self) -> bool:
        """Waiting for steps, however long, counts as being able to train."""
        return self < Health.KEEPS_CRASHING


_MESSAGES = {
    Health.CURVES_FAILED: "the curves are not being kept",
    Health.CALLBACK_FAILED: "on_update failed",
    Health.PLAY_NOT_STORED: "new play is learned from, but is not being stored",
    Health.DEMONSTRATIONS_SKIPPED: "training goes on without some demonstrations",
    Health.DEMONSTRATIONS_NOT_STORED: "new demonstrations are not being stored",
    Health.EXPORT_FAILED: "the exported policy is out of date, and is written again later",
    Health.CHECKPOINT_FAILED: "the last checkpoint failed, and is tried again at the next interval",
    Health.UPDATE_FAILED: "the last update failed and was undone",
    Health.JOURNAL_FAILED: "training waits until it can write",
    Health.WORKER_HUNG: "a worker thread has hung",
    Health.HUNG: "the training thread has hung",
    Health.DEAD: "training has stopped until the server is restarted",
}


class _Crash(NamedTuple):
    """The latest unexpected error of one kind of work."""

    message: str
    at: float
    in_a_row: int
    is_out_of_memory: bool


class HealthMonitor:
    """The present faults of a run, or of the server itself. The event loop owns it.

    A failure that is foreseen is a fault, which its task reports, and clears when the work next succeeds. Any
    other error is a crash. The work is begun again, and the crash is shown until it stops recurring.
    """

    def __init__(self, policy_name: str | None = None, clock: Callable[[], float] = time.monotonic) -> None:
        self.faults: dict[Health, str] = {}
        """The message of each fault whose work has not succeeded since."""
        self._subject = "Server" if policy_name is None else f"Policy {policy_name!r}"
        self._clock = clock
        self._failed_updates = 0
        self._lacking_memory: set[Health] = set()
        self._crashes: dict[str, _Crash] = {}

    @property
    def state(self) -> Health:
        states = [Health.OK, *self.faults, *(state for state, _ in self._recent_crashes())]
        if self._failed_updates >= _MAX_FAILURES:
            states.append(Health.UPDATES_KEEP_FAILING)
        return max([*states, Health.OUT_OF_MEMORY] if self._lacking_memory else states)

    @property
    def error(self) -> str | None:
        """The messages of all present faults and recent crashes, worst first."""
        present = sorted([*self.faults.items(), *self._recent_crashes()], reverse=True)
        return "; ".join(message for _, message in present) or None

    def report(self, fault: Health, cause: Exception | None = None) -> None:
        """Records a fault, and logs it unless it is only a repeat."""
        message = _MESSAGES[fault] if cause is None else f"{_MESSAGES[fault]}: {_describe(cause)}"
        # What the user's own callback allocates says nothing about training.
        if _is_out_of_memory(cause) and fault is not Health.CALLBACK_FAILED:
            self._lacking_memory.add(fault)
            message += _memory_advice(cause)
        if self.faults.get(fault) != message:
            self._log(message, cause)
        self.faults[fault] = message
        if fault is Health.UPDATE_FAILED:
            self._failed_updates += 1

    def clear(self, fault: Health) -> None:
        self.faults.pop(fault, None)
        self._lacking_memory.discard(fault)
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

    def report_crash(self, work: str, error: Exception) -> None:
        """Records an error in work that will be tried again. `work` is its fixed name."""
        message = f"{work} failed: {_describe(error)}{_memory_advice(error)}"
        now, last = self._clock(), self._crashes.get(work)
        if last is None or last.message != message or now - last.at >= _CRASH_SHOWN_S:
            self._log(message, error)
        earlier = last.in_a_row if last is not None and now - last.at < _CRASH_COUNTED_S else 0
        self._crashes[work] = _Crash(message, now, earlier + 1, _is_out_of_memory(error))

    async def supervise(
        self, work: str, task: Callable[[], Awaitable[None]], stop: asyncio.Event | None = None
    ) -> None:
        """Runs the task to its end. After each crash it starts the task again, unless `stop` is set."""
        while True:
            try:
                return await task()
            except Exception as error:
                self.report_crash(work, error)
            if await wait_at_most(stop or asyncio.Event(), _RESTART_S):
                return None

    def _recent_crashes(self) -> Iterator[tuple[Health, str]]:
        for crash in self._crashes.values():
            if self._clock() - crash.at < _CRASH_SHOWN_S:
                state = Health.KEEPS_CRASHING if crash.in_a_row >= _MAX_FAILURES else Health.CRASHED
                yield Health.OUT_OF_MEMORY if crash.is_out_of_memory else state, crash.message

    def _log(self, message: str, cause: Exception | None) -> None:
        """An unexpected cause gets its traceback."""
        _log.error("%s: %s", self._subject, message, exc_info=None if isinstance(cause, Error) else cause)


def _is_out_of_memory(error: Exception | None) -> bool:
    return isinstance(error, MemoryError | OutOfMemoryError)


def _memory_advice(error: Exception | None) -> str:
    """An `OutOfMemoryError` brings advice of its own."""
    advice = ". The server is out of memory: lower train.batch_size, or give it more"
    return advice if isinstance(error, MemoryError) else ""


def _describe(error: Exception) -> str:
    if not (text := str(error)):
        return repr(error)
    # The text of an unexpected error, such as a KeyError's, may mean nothing without its type.
    return text if isinstance(error, Error) else f"{type(error).__name__}: {text}"
