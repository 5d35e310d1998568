"""CartPole is learned while the server is killed again and again, and its connections are cut."""

import argparse
import logging
import random
import tempfile
import threading
import time
from pathlib import Path

import gymnasium

from benchmarks import results
from benchmarks.learning import GOALS
from rl_client import Client
from rl_client.envs.play import play
from rl_server.cli.processes import Processes
from tests.support.proxy import Proxy, total
from tests.support.waiting import eventually

_GAME, _CLIENTS, _MAX_STEPS = "CartPole-v1", 2, 400_000


def _play(client: Client, seed: int, stop: threading.Event) -> None:
    for _ in play(gymnasium.make(_GAME), client.episode, lambda: client.wait_for_learner(0.1), seed):
        if stop.is_set():
            return


def run(kills: int, cuts_per_kill: int, checkpoint_s: float, seed: int) -> dict[str, object]:
    rng, stop, env = random.Random(seed), threading.Event(), gymnasium.make(_GAME)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    with Processes() as processes:
        processes.start_server(f"--seed={seed}", f"--set=checkpoint.every_s={checkpoint_s}")
        proxy = processes.enter_context(Proxy(processes.port))
        caches, link = (
            Path(processes.enter_context(tempfile.TemporaryDirectory())),
            f"ws://127.0.0.1:{proxy.port}",
        )
        clients = [
            processes.enter_context(Client(link, token=processes.token, cache_dir=caches / str(n), **spaces))
            for n in range(_CLIENTS)
        ]
        games = [threading.Thread(target=_play, args=(c, seed + n, stop)) for n, c in enumerate(clients)]
        processes.callback(stop.set)
        for game in games:
            game.start()

        def policy() -> dict:
            return processes.status()["policies"]["default"]

        def play_a_moment() -> None:
            eventually(lambda: len(processes.status()["clients"]) == _CLIENTS)
            time.sleep(rng.uniform(0, 0.3))

        joined_bytes, versions_lost = total(proxy.down), 0
        for _ in range(kills):
            for _ in range(cuts_per_kill):
                play_a_moment()
                before = proxy.connections
                proxy.cut()
                eventually(lambda: proxy.connections >= before + _CLIENTS)  # noqa: B023
            play_a_moment()
            last = policy()
            processes.children["server"].kill()
            processes.restart_server()
            versions_lost += max(0, last["version"] - policy()["version"])
            print(f"Killed at version {last['version']}, return {last['return_mean']}", flush=True)

        def solved(now: dict) -> bool:
            return now["episodes"] >= 100 and now["return_mean"] >= GOALS[_GAME]

        ended = eventually(
            lambda: (solved(now := policy()) or now["steps_trained"] > _MAX_STEPS) and now, 600
        )
        stop.set()
        for game, client in zip(games, clients, strict=True):
            game.join()
            client.close(10)
        eventually(lambda: not processes.status()["clients"])
        final = policy()
    dropped = ", ".join(f"{steps:,} {why}" for why, steps in final["steps_dropped"].items())
    return {
        "Kills; cuts of both connections": f"{kills}; {kills * cuts_per_kill}",
        "Mean return at the last kill; at the end": f"{last['return_mean']:.0f}; {ended['return_mean']:.0f}",
        "Versions; versions lost": f"{final['version']}; {versions_lost}",
        "Steps that the clients sent": f"{sum(client.status().steps_sent for client in clients):,}",
        "Steps that the server received": f"{final['steps_received']:,}",
        "Of those: trained; queued": f"{final['steps_trained']:,}; {final['steps_queued']:,}",
        "Of those: dropped": dropped,
        "Bytes down for each reconnect, deltas included": (
            f"{(total(proxy.down) - joined_bytes) / (_CLIENTS * kills * (cuts_per_kill + 1)):,.0f}"
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--cuts-per-kill", type=int, default=5)
    parser.add_argument(
        "--checkpoint-s", type=float, default=0.5, help="a server lives for about two seconds"
    )
    parser.add_argument("--seed", type=int, default=1)
    logging.getLogger("rl_client").setLevel(logging.ERROR)
    results.table("chaos", ("CartPole, 2 clients", ""), run(**vars(parser.parse_args())).items())


if __name__ == "__main__":
    main()
