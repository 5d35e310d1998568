"""Many clients on one server: the board game's eight behind one slow link, and a hundred on a small model."""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import gymnasium

from benchmarks import results
from benchmarks.games import GAMES, Board
from rl_client import Client
from rl_client.envs.play import paced, play
from rl_server.cli.processes import Processes
from tests.support.proxy import Proxy, total

_CLIENTS, _DOWN_BPS, _FPS = 8, 256_000, 10
_POLL_S = 0.1


def _join(env: gymnasium.Env, port: int, token: str, cache: Path) -> Client:
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    return Client(f"ws://127.0.0.1:{port}", token=token, cache_dir=cache, timeout=600, **spaces)


def _play_board(seed: int, port: int, token: str, cache: Path, arrivals) -> None:
    """Reports when it first plays each version. Linux shares `time.monotonic()` between processes."""
    env, held = Board(), None
    with _join(env, port, token, cache) as client:
        for _ in play(env, client.episode, paced(_FPS), seed):
            if (version := client.status().version) != held:
                arrivals.put((seed, held := version, time.monotonic()))


def board(updates: int, caches: Path) -> None:
    """No flag tells the server of the link."""
    context = multiprocessing.get_context("spawn")
    arrivals, published, lags, figures, detoured = context.Queue(), {}, [], {}, set()
    with Processes() as processes:
        settings = "train.replay=off", *GAMES["board"].settings
        processes.start_server("--seed=1", *(f"--set={each}" for each in settings))
        proxy = processes.enter_context(Proxy(processes.port, down_bps=_DOWN_BPS))
        for seed in range(_CLIENTS):
            arguments = seed, proxy.port, processes.token, caches / f"board-{seed}", arrivals
            game = context.Process(target=_play_board, args=arguments, daemon=True)
            game.start()
            processes.callback(game.kill)
        played = defaultdict(list)
        while len(played) < _CLIENTS or min(each[-1][0] for each in played.values()) < updates:
            asked, status = time.monotonic(), processes.status()
            time.sleep(_POLL_S)
            while not arrivals.empty():
                seed, version, at = arrivals.get()
                played[seed].append((version, at))
            if policy := status["policies"].get("default"):
                # The last time that it was known not to be out yet, so that a delay is never understated.
                published[policy["version"] + 1] = asked
                figures[policy["version"]] = policy
                lags.append(policy["lag_max"] or 0)
                detoured |= {client["name"] for client in status["clients"] if client["stream"] == "detour"}
    delays = [
        max(next(at for held, at in each if held >= version) for each in played.values()) - published[version]
        for version in range(1, updates + 1)
    ]
    policies = [figures[version] for version in range(1, updates + 1)]
    sizes = [policy["update_bytes"] for policy in policies]
    results.save("fleet", list(zip(sizes, delays, strict=True)))
    joined = max(each[0][1] for each in played.values())
    join_bytes = total(entry for entry in proxy.down if entry[0] <= joined) / _CLIENTS
    rows = {
        "Updates": updates,
        "First join, bytes for each client": f"{join_bytes:,.0f}",
        "Bytes per update: mean, largest": f"{statistics.fmean(sizes):,.0f}, {max(sizes):,}",
        "Seconds until all play a version: median": f"{statistics.median(delays):.1f}",
        "Seconds until all play a version: longest": f"{max(delays):.1f}",
        "KL left": f"{results.kl_left([policy['last_update'] for policy in policies]):.0%}",
        "Highest lag": max(lags),
        "Clients that needed a detour": len(detoured),
    }
    results.table("fleet", (f"Board game, {_CLIENTS} clients at {_FPS} Hz, 256 kbit/s", ""), rows.items())


def encoding(clients: int, caches: Path, updates: int = 20) -> list[object]:
    """Medians, while one client plays CartPole and the others only follow the stream."""
    env, figures, cores = gymnasium.make("CartPole-v1"), {}, os.sched_getaffinity(0)
    with Processes() as processes, contextlib.ExitStack() as stack:
        # The server gets a core that the clients stay off, as if they had machines of their own.
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, {min(cores)})
        processes.start_server("--seed=1", "--set=threads=1", "--set=train.replay=off")
        os.sched_setaffinity(0, cores - {min(cores)})
        for number in range(clients - 1):
            stack.enter_context(_join(env, processes.port, processes.token, caches / f"{clients}-{number}"))
        processes.start_client("CartPole-v1", "--seed=1")
        while len(figures) < updates:
            time.sleep(_POLL_S)
            if (policy := processes.status()["policies"].get("default")) and policy["version"]:
                figures[policy["version"]] = policy["last_update"]
    encode_s, train_s = (
        statistics.median(f[key] for f in figures.values()) for key in ("encode_s", "train_s")
    )
    return [clients, f"{1000 * encode_s:.0f}", f"{encode_s / train_s:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=40, help="of the board game")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as caches:
        rows = [encoding(count, Path(caches)) for count in (1, 100)]
        results.table(
            "encoding", ("Clients", "Encoding a CartPole update, ms", "Share of training time"), rows
        )
        board(options.updates, Path(caches))


if __name__ == "__main__":
    main()
