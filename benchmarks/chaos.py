"""A game is learned while the server is killed again and again, and its connections are cut."""

import argparse
import json
import logging
import random
import time

from benchmarks import duel, results
from rl_server.cli.processes import Processes
from tests.support.proxy import Proxy, total
from tests.support.waiting import eventually

_CLIENTS, _UPLINK_BPS, _LONGEST_PLAY_S = 2, 512_000, 1.5
_SETTINGS = "threads=1", "model.image_size=32"
"""A server lives for some seconds, in which a larger model would hardly finish an update."""


def run(kills: int, cuts_per_kill: int, checkpoint_s: float, seed: int) -> dict[str, object]:
    rng = random.Random(seed)
    with Processes() as processes:
        settings = *_SETTINGS, f"seed={seed}", f"checkpoint.every_s={checkpoint_s}"
        processes.start_server(*(f"--set={each}" for each in settings))
        proxy = processes.enter_context(Proxy(processes.port, up_bps=_UPLINK_BPS))
        link, caches = f"ws://{processes.token}@127.0.0.1:{proxy.port}", processes.data_dir.parent / "caches"
        players = processes.enter_context(duel.Players(link, caches, _CLIENTS, seed))

        def policy() -> dict:
            return processes.status()["policies"][duel.POLICY]

        def play_a_moment() -> None:
            eventually(lambda: len(processes.status()["clients"]) == _CLIENTS)
            time.sleep(rng.uniform(0, _LONGEST_PLAY_S))

        eventually(lambda: policy()["version"] >= 1, 300)  # So that the first kill has something to lose.
        joined_bytes, versions_lost = total(proxy.down), 0
        for kill in range(1, kills + 1):
            first_version = policy()["version"]
            for _ in range(cuts_per_kill):
                play_a_moment()
                before = proxy.connections
                proxy.cut()
                eventually(lambda: proxy.connections >= before + _CLIENTS)  # noqa: B023
            if kill % 2:  # Otherwise nearly every kill would come before a life's first update is over.
                eventually(lambda: policy()["version"] > first_version, 300)  # noqa: B023
            play_a_moment()
            last = policy()
            processes.children["server"].kill()
            processes.restart_server()
            versions_lost += max(0, last["version"] - policy()["version"])
            print(f"Kill {kill} at version {last['version']}, return {last['return_mean']}", flush=True)
        reconnect_bytes = (total(proxy.down) - joined_bytes) / (_CLIENTS * kills * (cuts_per_kill + 1))
        players.finish(1800)
        eventually(lambda: not processes.status()["clients"])
        final, league = policy(), json.loads(processes.get(f"/api/league?policy={duel.POLICY}"))
        return {
            "Kills; cuts of both connections": f"{kills:,}; {kills * cuts_per_kill:,}",
            "Mean score at the last kill": f"{last['return_mean']:.1f}",
            "Versions; versions lost": f"{final['version']:,}; {versions_lost}",
            "The league's members; rated games": f"{len(league['members'])}; {league['games']:,}",
            **players.account(final),
            "Bytes down for each reconnect, deltas included": f"{reconnect_bytes:,.0f}",
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--cuts-per-kill", type=int, default=5)
    parser.add_argument("--checkpoint-s", type=float, default=1)
    parser.add_argument("--seed", type=int, default=1)
    logging.getLogger("rl_client").setLevel(logging.ERROR)
    results.table("chaos", ("The duel, 2 clients", ""), run(**vars(parser.parse_args())).items())


if __name__ == "__main__":
    main()
