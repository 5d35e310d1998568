"""rl-client beside RLlib's RLlink and classic PolicyClient, one at a time, through real processes (Linux).

The first run installs each client into an environment of its own, under .venv/peers. Prints a Markdown
table, and writes it and a plot as peers.md and peers.png.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.peers import environments, report, scenarios, terms
from benchmarks.peers.scenarios import Contender

CONTENDERS = {
    "rl-client": Contender("rl-client", "ours"),
    "rllink": Contender("RLlink", "rllink"),
    "classic-fair": Contender(
        "PolicyClient, a refresh per update", "classic", {"refresh_steps": terms.REFRESH_STEPS}
    ),
    "classic-default": Contender("PolicyClient, default refresh", "classic"),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--seconds", type=float, default=120, help="of real-time play on the slow link")
    parser.add_argument("--flat-out-seconds", type=float, default=30, help="of play with no limits")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"), metavar="FOLDER")
    options = parser.parse_args()
    if min(options.seconds, options.flat_out_seconds) < 1:
        parser.error("each scenario needs at least a second")
    options.out.mkdir(parents=True, exist_ok=True)
    contenders = [CONTENDERS[name] for name in options.only]
    folders = [environments.prepare(contender.client) for contender in contenders]
    results = []
    for contender, folder in zip(contenders, folders, strict=True):
        print(f"Measuring {contender.label}", file=sys.stderr)
        real_time = scenarios.real_time(contender, folder, options.seconds)
        rate = scenarios.flat_out(contender, folder, options.flat_out_seconds)
        results.append(report.Result(contender.label, real_time, rate, environments.size_bytes(folder)))
    table = report.table(results, options.seconds, options.flat_out_seconds)
    print(table, end="")
    (options.out / "peers.md").write_text(table)
    report.plot(results, options.seconds, options.out / "peers.png")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
