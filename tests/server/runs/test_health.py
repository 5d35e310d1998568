import pytest

from rl_server.runs.health import Health, HealthMonitor
from rl_server.training.interface import OutOfMemoryError, StoppingError
from rl_shared.errors import Error


def attempt(monitor, fault, error=None):
    with monitor.attempt(fault):
        if error is not None:
            raise error


def test_health_is_the_worst_fault_and_each_fault_clears_when_its_work_succeeds():
    monitor = HealthMonitor("default")
    attempt(monitor, Health.CURVES_FAILED, Error("no room"))
    assert (monitor.state, monitor.state.can_train) == (Health.CURVES_FAILED, True)
    attempt(monitor, Health.JOURNAL_FAILED, Error("locked"))
    assert (monitor.state, monitor.state.can_train) == (Health.JOURNAL_FAILED, False)
    assert (
        monitor.error == "training waits until it can write: locked; the curves are not being kept: no room"
    )
    attempt(monitor, Health.JOURNAL_FAILED)
    assert monitor.state is Health.CURVES_FAILED
    attempt(monitor, Health.CURVES_FAILED)
    assert (monitor.state, monitor.error) == (Health.OK, None)


def test_three_failed_updates_in_a_row_mean_that_it_cannot_train():
    monitor, can_train = HealthMonitor("default"), []
    for error in (Error(), Error(), None, Error(), Error(), StoppingError(), Error(), StoppingError(), None):
        attempt(monitor, Health.UPDATE_FAILED, error)
        can_train.append(monitor.state.can_train)
    assert can_train == [True] * 6 + [False, False, True]


@pytest.mark.parametrize("fault", [Health.UPDATE_FAILED, Health.CHECKPOINT_FAILED])
@pytest.mark.parametrize("error", [MemoryError(), OutOfMemoryError("lower train.batch_size")])
def test_one_failed_allocation_is_red_until_that_work_succeeds(fault, error):
    monitor = HealthMonitor("default")
    attempt(monitor, fault, error)
    attempt(monitor, Health.EXPORT_FAILED)
    assert (monitor.state, monitor.state.can_train) == (Health.OUT_OF_MEMORY, False)
    assert monitor.error.count("train.batch_size") == 1
    attempt(monitor, fault)
    assert monitor.state is Health.OK


def test_a_crash_is_shown_for_a_while_and_is_red_if_it_recurs(caplog):
    now = 0
    monitor = HealthMonitor(clock=lambda: now)

    def can_train_after_crash(seconds_later):
        nonlocal now
        now += seconds_later
        monitor.report_crash("exporting", KeyError("size"))
        return monitor.state.can_train

    assert list(map(can_train_after_crash, (0, 1, 601, 100, 1))) == [True, True, True, True, False]
    assert monitor.error == "exporting failed: KeyError: 'size'"
    assert [bool(record.exc_info) for record in caplog.records] == [True] * 3
    now += 30
    assert (monitor.state, monitor.error) == (Health.OK, None)


def test_a_fault_is_logged_once_and_only_an_unexpected_one_with_its_traceback(caplog):
    monitor = HealthMonitor("default")
    for error in (Error("full"), Error("full"), MemoryError()):
        attempt(monitor, Health.CALLBACK_FAILED, error)
    assert [(record.getMessage(), bool(record.exc_info)) for record in caplog.records] == [
        ("Policy 'default': on_update failed: full", False),
        ("Policy 'default': on_update failed: MemoryError()", True),
    ]
