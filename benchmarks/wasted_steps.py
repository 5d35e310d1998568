"""How much play is learned from when it cannot be used at once, and what a growing store costs in memory.

Each case has a real server and real clients, and runs with the default settings and with `train.replay=off`.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from gymnasium.spaces import Box, Discrete

from benchmarks import results
from rl_client import Client
from rl_server.cli.processes import Processes
from rl_server.replay.buffer import ReplayBuffer
from rl_server.replay.store import Record, ReplayStore
from rl_shared.rollouts import fragment
from rl_shared.spaces.layout import Spaces
from tests.support import games
from tests.support.proxy import Proxy

_SPACES = {"observation_space": Box(0, 5, (8,)), "action_space": Discrete(2)}
_BATCH, _QUIET_S = 1536, 15
_rng = np.random.default_rng(1)


def _play(client, steps):
    episode = client.episode()
    for observation in _rng.uniform(0, 5, (steps, 8)):
        episode.reward(float(episode.act(observation) == (observation[0] > 2.5)))
    episode.end()
    return steps


def _play_batches(client, batches):
    """Plays as fast as the learner takes the steps."""
    for _ in range(batches * _BATCH // 32):
        client.wait_for_learner(30)
        _play(client, 32)
    return batches * _BATCH


def outage(game, _, proxy):
    proxy.stall()
    played = sum(_play(game, 100) for _ in range(180))
    proxy.resume()
    return played, 0


def slow_learner(game, *_):
    played = 0
    for _ in range(300):
        played += _play(game, 100)
        time.sleep(0.1)
    return played, 0


def slow_game(game, fast, _):
    """The fast game fills four batches between two of the slow game's moves, in each of its 256 episodes."""
    episodes, fast_steps = [game.episode() for _ in range(256)], 0
    for _ in range(8):
        for episode in episodes:
            episode.reward(float(episode.act(_rng.uniform(0, 5, 8))))
        fast_steps += _play_batches(fast, 4)
    for episode in episodes:
        episode.end()
    return 8 * len(episodes), fast_steps


_CASES = {
    "An outage of 18,000 steps": (outage, ()),
    "A slow learner": (slow_learner, ("model.hidden=1024,1024", "threads=1")),
    "A slow game beside a fast one": (slow_game, ()),
}


def learned_share(case, assignments):
    """Returns the share of the game's steps that were trained on, and the seconds from its end to the last.

    Every step that is lost counts against the game, even the fast game's. A batch that is still filling up at
    the end is not lost.
    """
    with Processes() as processes, tempfile.TemporaryDirectory() as folder:
        processes.start_server("--seed=1", *(f"--set={each}" for each in assignments))
        proxy = processes.enter_context(Proxy(processes.port))
        link, options = f"ws://{processes.token}@127.0.0.1:{proxy.port}", _SPACES | {"cache_dir": folder}
        with Client(link, **options) as game, Client(link, **options) as fast:
            played, fast_steps = case(game, fast, proxy)
            trained, ended = 0, (changed := time.monotonic())
            while time.monotonic() - changed < _QUIET_S:
                time.sleep(0.25)
                policy = processes.status()["policies"]["default"]
                if policy["steps_trained"] != trained or policy["steps_queued"] >= _BATCH:
                    trained, changed = policy["steps_trained"], time.monotonic()
            lost = played + fast_steps - trained - policy["steps_queued"]
    return max(1 - lost / played, 0), changed - ended


def memory_by_stored_steps():
    """The store and the buffer alone, in this process, with a batch drawn for each 10,000 new steps."""
    spaces, rows = Spaces(*_SPACES.values()), []
    upload = fragment.encode([games.fragment(250, spaces)], spaces)
    with tempfile.TemporaryDirectory() as folder:
        store = ReplayStore(Path(folder), 2 * 10**9, spaces.observations.dtype.itemsize)
        buffer, before = ReplayBuffer(store, spaces, 0), psutil.Process().memory_info().rss
        while store.steps < 10**7:
            store.append(40 * [Record(bytes(16), 250, upload)])
            buffer.add([(bytes(16), fragment.decode(upload, spaces, 0)[0]) for _ in range(40)])
            buffer.draw(1024, _rng)
            if store.steps in (10**6, 3 * 10**6, 10**7):
                grown = psutil.Process().memory_info().rss - before
                rows.append([f"{store.steps:,}", round(store.size / 1e6), round(grown / 1e6)])
    return rows


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    results.table("stored_steps", ("Stored steps", "Disk, MB", "Memory, MB"), memory_by_stored_steps())
    rows = []
    for name, (case, assignments) in _CASES.items():
        share, seconds = learned_share(case, assignments)
        share_without, _ = learned_share(case, (*assignments, "train.replay=off"))
        rows.append([name, f"{share:.0%}", f"{seconds:.0f}", f"{share_without:.0%}"])
    results.table("wasted_steps", ("Case", "Learned from", "Seconds to catch up", "With replay off"), rows)


if __name__ == "__main__":
    main()
