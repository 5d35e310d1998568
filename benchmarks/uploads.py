"""What a step costs to upload, on the wire, early in training."""

import argparse
import time

from benchmarks import results
from benchmarks.games import GAMES
from rl_server.cli.processes import Processes
from tests.support.proxy import Proxy, total

_BOARD = "benchmarks.games:Board", GAMES["board"].settings
CASES = {
    "CartPole": ("CartPole-v1", (), None, 20_000),
    "CartPole at 60 Hz": ("CartPole-v1", (), 60, 1200),
    "Pong, 4 stacked frames of 84 x 84": ("benchmarks.games:pong", GAMES["atari"].settings, None, 3000),
    "Pong at 60 Hz": ("benchmarks.games:pong", GAMES["atari"].settings, 60, 1200),
    "Board game": (*_BOARD, None, 3000),
    "Board game at 10 Hz": (*_BOARD, 10, 760),
    "Board game at 1 Hz": (*_BOARD, 1, 60),
    "Board game at 1 Hz, `train.fragment_s = 60`": (_BOARD[0], (*_BOARD[1], "train.fragment_s=60"), 1, 100),
}
"""The game, its settings, its pace, and the steps to count."""


def bytes_per_step(game: str, settings: tuple[str, ...], fps: int | None, steps: int) -> float:
    with Processes() as processes:
        processes.start_server("--seed=1", *(f"--set={each}" for each in settings))
        proxy = processes.enter_context(Proxy(processes.port))
        processes.start_client(game, "--seed=1", *([f"--fps={fps}"] if fps else []), port=proxy.port)

        def counts_at(least: int) -> tuple[int, int]:
            while True:
                time.sleep(0.1)
                # Only a reading with no upload on its way pairs bytes with their steps.
                before, clients = total(proxy.up), processes.status()["clients"]
                if clients and clients[0]["steps_received"] >= least and total(proxy.up) == before:
                    return before, clients[0]["steps_received"]

        joined = counts_at(1)
        last = counts_at(joined[1] + steps)
    return (last[0] - joined[0]) / (last[1] - joined[1])


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = [(name, f"{bytes_per_step(*case):.0f}") for name, case in CASES.items()]
    results.table("uploads", ("Game", "Bytes up per step"), rows)


if __name__ == "__main__":
    main()
