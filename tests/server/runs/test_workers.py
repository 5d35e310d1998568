import asyncio
import concurrent.futures
import weakref

import numpy as np
import pytest

from rl_server.runs.workers import Workers


@pytest.mark.parametrize(
    "kind",
    [StopIteration, SystemExit, KeyboardInterrupt, asyncio.CancelledError, concurrent.futures.CancelledError],
)
def test_whatever_a_job_raises_reaches_its_task_as_an_ordinary_error(kind):
    def job():
        raise kind

    async def wait(workers):
        with pytest.raises(Exception, match=f"sys.exit|{kind.__name__}"):
            await asyncio.wait_for(asyncio.wrap_future(workers.submit(job)), 30)

    with Workers("test") as workers:
        asyncio.run(wait(workers))
        assert workers.busy_since is None


def test_a_failed_jobs_arrays_are_freed_while_its_error_is_still_held():
    made = []

    def allocate():
        made.append(weakref.ref(array := np.zeros(8)))
        raise MemoryError(array.size)

    def job():
        try:
            allocate()
        except MemoryError as error:
            raise RuntimeError from error

    with Workers("test") as workers:
        error = workers.submit(job).exception()
    assert (type(error), made[0]()) == (RuntimeError, None)
