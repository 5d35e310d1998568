"""How many steps and bytes the default settings need to solve a game, through real processes and sockets.

Each run is one server and two `rl-client play` processes. One client's link goes through a proxy that
counts its bytes. Prints a line for each run, then a Markdown table.
"""

import argparse
import statistics
import time
from dataclasses import dataclass

from rl_server.demo.processes import Processes
from tests.support.proxy import Proxy, total

GOALS = {"CartPole-v1": 450, "Pendulum-v1": -300, "LunarLander-v3": 200}


@dataclass(frozen=True)
class Result:
    solved: bool
    steps: int
    seconds: float
    delta_bytes: float
    wire_bytes: float
    """All that one client received for each update after joining: deltas, grants and WebSocket framing."""
    weights_bytes: int
    upload_bytes_per_step: float
    kl_left: float
    lag_max: int
    dropped_after_upload: float


def run(game: str, algo: str, seed: int, max_steps: int, assignments: list[str]) -> Result:
    with Processes() as processes:
        extra = [word for assignment in assignments for word in ("--set", assignment)]
        processes.start_server("--algo", algo, "--seed", str(seed), *extra)
        proxy = processes.enter_context(Proxy(processes.port))
        processes.start_client(game, "--seed", str(2 * seed), port=proxy.port)
        processes.start_client(game, "--seed", str(2 * seed + 1))
        updates, joined = {}, None
        while True:
            time.sleep(0.1)
            status = processes.status()
            policy = status["policies"].get("default")
            if policy is None or len(status["clients"]) < 2:
                continue
            if joined is None and policy["steps_received"]:
                joined = time.monotonic(), total(proxy.down), policy["version"]
            if policy["version"] == 0:
                continue
            updates[policy["version"]] = policy["last_update"] | {"lag": policy["lag_max"]}
            solved = policy["episodes"] >= 100 and policy["return_mean"] >= GOALS[game]
            if solved or policy["steps_trained"] >= max_steps:
                break
        (counted,) = (client for client in status["clients"] if client["name"] == "client-1")
        return Result(
            solved=solved,
            steps=policy["steps_trained"],
            seconds=time.monotonic() - joined[0],
            delta_bytes=policy["update_bytes_mean"],
            wire_bytes=(total(proxy.down) - joined[1]) / (policy["version"] - joined[2]),
            weights_bytes=policy["weights_bytes"],
            upload_bytes_per_step=total(proxy.up) / counted["steps_received"],
            kl_left=sum(u["replica_kl"] for u in updates.values())
            / sum(u["update_kl"] for u in updates.values()),
            lag_max=max(update["lag"] for update in updates.values()),
            dropped_after_upload=sum(policy["steps_dropped"].values()) / policy["steps_received"],
        )


def row(game: str, algo: str, results: list[Result]) -> str:
    def mean(field: str) -> float:
        return statistics.fmean(getattr(result, field) for result in results)

    steps = [result.steps for result in results]
    cells = [
        f"{game} ({GOALS[game]})",
        algo.upper(),
        f"{sum(result.solved for result in results)} of {len(results)}",
        f"{statistics.median(steps):,.0f} ({min(steps):,} to {max(steps):,})",
        f"{statistics.median(result.seconds for result in results):.0f}",
        f"{mean('delta_bytes'):,.0f}",
        f"{mean('wire_bytes'):,.0f} ({mean('weights_bytes') / mean('wire_bytes'):.0f}x)",
        f"{mean('kl_left'):.0%}",
        f"{mean('upload_bytes_per_step'):.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", choices=GOALS, default=list(GOALS))
    parser.add_argument("--algos", nargs="+", choices=("ppo", "appo"), default=["ppo", "appo"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3, 4, 5])
    parser.add_argument("--max-steps", type=int, default=600_000)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", dest="assignments")
    options = parser.parse_args()
    rows = []
    for game in options.games:
        for algo in options.algos:
            results = []
            for seed in options.seeds:
                results.append(run(game, algo, seed, options.max_steps, options.assignments))
                print(game, algo, seed, results[-1], flush=True)
            rows.append(row(game, algo, results))
    headings = ["Game (goal)", "Learner", "Solved", "Trained steps: median (range)", "Seconds", "Delta, B"]
    headings += ["Update on the wire, B", "KL left", "Upload per step, B"]
    print(f"\n| {' | '.join(headings)} |\n|{' --- |' * len(headings)}", *rows, sep="\n")


if __name__ == "__main__":
    main()
