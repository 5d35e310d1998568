import asyncio
import os
from types import SimpleNamespace

import pytest

from rl_client.sync import download_lock
from rl_client.sync.download_lock import DownloadLock


@pytest.mark.parametrize("busy", ["holder", "bystander"])
def test_a_game_waits_only_while_the_locks_holder_makes_progress(busy, tmp_path, monkeypatch):
    """Time is simulated, so a busy machine changes nothing. Each poll takes a third of the stall timeout."""
    games = {
        name: DownloadLock(tmp_path / "cache.sqlite", None) for name in ("holder", "bystander", "waiter")
    }
    polls = 0

    async def sleep(_):
        nonlocal polls
        polls += 1
        games[busy].write_progress()
        for written in tmp_path.glob("*.pulse"):
            os.utime(written, (polls, polls))
        if polls == 30:
            games["holder"].release()

    clock = SimpleNamespace(monotonic=lambda: polls * download_lock._STALL_TIMEOUT_S / 2.9)
    monkeypatch.setattr(download_lock, "time", clock)
    monkeypatch.setattr(download_lock, "asyncio", SimpleNamespace(sleep=sleep))
    for name in ("holder", "waiter"):
        asyncio.run(games[name].acquire())
    for game in games.values():
        game.release()
    assert polls == (30 if busy == "holder" else 3)
