"""Whether memory stays flat and the data folder bounded over hours of play in real time.

Two clients in this process play the duel through a slow link. Stored play gets little disk space, so that its
limit is reached early.
"""

import argparse
import contextlib
import logging
import os
import time
from collections import Counter
from pathlib import Path

from benchmarks import duel, results
from benchmarks.footprint import footprint
from rl_server.cli.processes import Processes
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

_CLIENTS, _UPLINK_BPS, _DOWNLINK_BPS, _ROWS = 2, 512_000, 256_000, 12
_FOLDERS = "replay", "checkpoints", "snapshots"
_HEADINGS = (
    "Minutes",
    "Version",
    "Score",
    "Server: MB; threads; sockets",
    "The clients' process",
    "Data folder, MB: stored play; checkpoints; snapshots; the rest",
    "Caches, MB",
)


def _megabytes_by_folder(root: Path) -> Counter:
    sizes = Counter()
    for folder, _, names in os.walk(root):
        kind = Path(folder).name if Path(folder).name in _FOLDERS else None
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                sizes[kind] += Path(folder, name).stat().st_size / 1e6
    return sizes


def run(minutes: float, replay_size: str, seed: int) -> None:
    with Processes() as processes:
        processes.start_server(f"--seed={seed}", "--set=threads=1", f"--set=replay.max_size={replay_size}")
        proxy = processes.enter_context(Proxy(processes.port, _DOWNLINK_BPS, _UPLINK_BPS))
        link, caches = f"ws://{processes.token}@127.0.0.1:{proxy.port}", processes.data_dir.parent / "caches"
        players = processes.enter_context(duel.Players(link, caches, _CLIENTS, seed))
        rows, started = [], time.monotonic()
        for minute in (minutes * row / _ROWS for row in range(1, _ROWS + 1)):
            while time.monotonic() < started + 60 * minute:
                time.sleep(1)
                # The proxy's own record would be taken for growth of the clients.
                proxy.up.clear()
                proxy.down.clear()
            policy, sizes = (
                processes.status()["policies"][duel.POLICY],
                _megabytes_by_folder(processes.data_dir),
            )
            rows.append(
                [
                    f"{minute:g}",
                    f"{policy['version']:,}",
                    f"{policy['return_mean']:.1f}",
                    *map(footprint, (processes.children["server"].pid, os.getpid())),
                    "; ".join(f"{sizes[kind]:.0f}" for kind in (*_FOLDERS, None)),
                    f"{_megabytes_by_folder(caches).total():.0f}",
                ]
            )
            print(*rows[-1], policy["error"] or "", sep=" | ", flush=True)
        results.table("soak", _HEADINGS, rows)
        players.finish(600)
        eventually(lambda: not processes.status()["clients"])
        account = players.account(processes.status()["policies"][duel.POLICY])
        results.table("soak_steps", ("The duel, 2 clients", ""), account.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=120)
    parser.add_argument("--replay-size", default="100MB")
    parser.add_argument("--seed", type=int, default=1)
    logging.getLogger("rl_client").setLevel(logging.ERROR)
    run(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
