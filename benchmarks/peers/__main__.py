"""rl-client beside RLlib's RLlink and classic PolicyClient, one at a time, through real processes (Linux).

The first run installs each client into an environment of its own, under .venv/peers.
"""

import argparse
import sys

from benchmarks import results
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
    options = parser.parse_args()
    if min(options.seconds, options.flat_out_seconds) < 1:
        parser.error("each scenario needs at least a second")
    contenders = [CONTENDERS[name] for name in options.only]
    folders = [environments.prepare(contender.client) for contender in contenders]
    measured = []
    for contender, folder in zip(contenders, folders, strict=True):
        print(f"Measuring {contender.label}", file=sys.stderr)
        real_time = scenarios.real_time(contender, folder, options.seconds)
        rate = scenarios.flat_out(contender, folder, options.flat_out_seconds)
        measured.append(report.Result(contender.label, real_time, rate, environments.size_bytes(folder)))
    results.table("peers", ["", *(each.label for each in measured)], report.rows(measured))
    report.plot(measured, options.seconds, results.path("peers.png"))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
