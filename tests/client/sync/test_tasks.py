import asyncio
import contextlib

from rl_client.sync.tasks import first_of


def test_a_task_that_misses_its_cancellation_is_cancelled_again():
    reached = []

    async def connect():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(20)
        reached.append("handshake")
        await asyncio.sleep(20)
        reached.append("end")

    asyncio.run(first_of(connect(), asyncio.sleep(0)))
    assert reached == ["handshake"]
