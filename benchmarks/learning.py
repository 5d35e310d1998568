"""How many steps and bytes the default settings need to solve a game, through real processes and sockets.

Each run is one server and two `rl-client play` processes. One client's link goes through a proxy that
counts its bytes. The table holds the latest runs of each row, so rows can be measured one at a time.
"""

import argparse
import statistics
import time
from dataclasses import asdict, dataclass
from itertools import product

from benchmarks import results
from rl_server.cli.processes import Processes
from tests.support.proxy import Proxy, total

GOALS = {"CartPole-v1": 450, "Pendulum-v1": -300, "LunarLander-v3": 200}
_ALGOS = "ppo", "appo"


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
        extra = [f"--set={each}" for each in assignments]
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
            kl_left=results.kl_left(updates.values()),
            lag_max=max(update["lag"] for update in updates.values()),
            dropped_after_upload=sum(policy["steps_dropped"].values()) / policy["steps_received"],
        )


def row(game: str, algo: str, runs: list[Result]) -> list[str]:
    def mean(field: str) -> float:
        return statistics.fmean(getattr(each, field) for each in runs)

    steps = [each.steps for each in runs]
    return [
        f"{game} ({GOALS[game]})",
        algo.upper(),
        f"{sum(each.solved for each in runs)} of {len(runs)}",
        f"{statistics.median(steps):,.0f} ({min(steps):,} to {max(steps):,})",
        f"{statistics.median(each.seconds for each in runs):.0f}",
        f"{mean('wire_bytes'):,.0f} ({mean('weights_bytes') / mean('wire_bytes'):.0f}x)",
        f"{mean('kl_left'):.0%}",
        str(max(each.lag_max for each in runs)),
    ]


def report() -> None:
    saved = {case: results.load(f"learning-{'-'.join(case)}") for case in product(GOALS, _ALGOS)}
    rows = [row(*case, [Result(**each) for each in runs]) for case, runs in saved.items() if runs]
    headings = "Game (goal)", "Learner", "Solved", "Trained steps: median (range)", "Seconds"
    results.table("learning", (*headings, "Bytes down per update", "KL left", "Highest lag"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", choices=GOALS, default=list(GOALS))
    parser.add_argument("--algos", nargs="+", choices=_ALGOS, default=_ALGOS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3, 4, 5])
    parser.add_argument("--max-steps", type=int, default=600_000)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", dest="assignments")
    options = parser.parse_args()
    for game, algo in product(options.games, options.algos):
        runs = []
        for seed in options.seeds:
            runs.append(run(game, algo, seed, options.max_steps, ["train.replay=off", *options.assignments]))
            print(game, algo, seed, runs[-1], flush=True)
        results.save(f"learning-{game}-{algo}", [asdict(each) for each in runs])
    report()


if __name__ == "__main__":
    main()
