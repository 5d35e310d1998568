import asyncio

import pytest

from rl_client.sync import download_lock
from rl_client.sync.download_lock import DownloadLock


@pytest.mark.parametrize("busy", ["holder", "bystander"])
def test_a_game_waits_only_while_the_one_with_the_turn_gets_on(busy, tmp_path, monkeypatch):
    monkeypatch.setattr(download_lock, "_STALL_TIMEOUT_S", 0.5)
    games = {
        name: DownloadLock(tmp_path / "cache.sqlite", None) for name in ("holder", "bystander", "waiter")
    }

    async def still_waits():
        await games["holder"].acquire()
        waiting = asyncio.create_task(games["waiter"].acquire())
        for _ in range(30):
            games[busy].write_progress()
            await asyncio.sleep(0.05)
        waits = not waiting.done()
        games["holder"].release()
        await waiting
        return waits

    assert asyncio.run(still_waits()) == (busy == "holder")
