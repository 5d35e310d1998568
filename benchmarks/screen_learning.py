"""Whether ViZDoom is learned from its screen at 10 Hz, through a home link and with exact frames.

Each run is saved as it ends, and the tables hold the latest run of each seed.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

import gymnasium

from benchmarks import games, results
from benchmarks.real_time import RealTimeRun

_STEP_S, _CORE_SHARE = 0.1, 0.5
_LINKS = {"256kbit": 0.94 * 256_000, "exact": math.inf}
"""TCP/IP's headers take the rest of the slow link."""
_SEEDS = 1, 2, 3


class Scenario(NamedTuple):
    make: Callable[[], gymnasium.Env]
    goal: float
    steps: int
    stride: int
    """The steps between evaluations."""
    episodes: int


_SCENARIOS = {
    "basic": Scenario(games.doom_basic, 70, 6000, 250, 30),
    "health": Scenario(games.doom_health, 1000, 36_000, 3000, 10),
}


def run(scenario, link, seed, assignments):
    """A run with exact frames ends at the goal."""
    game, scores = RealTimeRun(scenario.make, seed, assignments, _STEP_S, _LINKS[link], _CORE_SHARE), []
    while game.steps < scenario.steps and (link != "exact" or _steps_to(scenario.goal, scores) == math.inf):
        game.play_until(game.steps + scenario.stride)
        scores.append((game.steps, game.score(scenario.episodes)))
        print(link, seed, *assignments, [round(score) for _, score in scores], flush=True)
    return {
        "scores": scores,
        "reuse": game.replayed / game.steps,
        "weights": game.weights,
        "versions": game.versions,
        "quality": statistics.median(game.uplink.qualities),
    }


def _steps_to(goal, scores):
    return min((steps for steps, score in scores if score >= goal), default=math.inf)


def _learning_row(scenario, slow, exact):
    def each_seed(values):
        return "; ".join(f"{value:,.0f}" if value < math.inf else "never" for value in values)

    return [
        *(each_seed(_steps_to(scenario.goal, each["scores"]) for each in runs) for runs in (slow, exact)),
        each_seed(each["scores"][-1][1] for each in slow),
        each_seed(each["quality"] for each in slow),
        each_seed(each["reuse"] for each in slow),
    ]


def _stream_row(scenario, runs):
    versions = [version for each in runs for version in each["versions"]]
    sent, encode_s, train_s = (sum(x[key] for x in versions) for key in ("bytes", "encode_s", "train_s"))
    return [
        len(versions) // len(runs),
        f"{sent / len(versions):,.0f} ({4 * runs[0]['weights'] * len(versions) / sent:,.0f}x)",
        f"{8 * sent / (len(runs) * scenario.steps * _STEP_S) / 1000:.1f}",
        f"{results.kl_left(versions):.0%}",
        f"{encode_s / train_s:.0%}",
    ]


def report():
    learning, stream = [], []
    for name, scenario in _SCENARIOS.items():
        slow, exact = (
            [each for seed in _SEEDS if (each := results.load(f"screen-{name}-{link}-{seed}"))]
            for link in _LINKS
        )
        if slow:
            learning.append([f"{name} ({scenario.goal:,})", *_learning_row(scenario, slow, exact)])
            stream.append([name, *_stream_row(scenario, slow)])
    headings = "Scenario (goal)", "Steps to the goal", "With exact frames", "Last score", "Quality", "Reuse"
    results.table("screen_learning", headings, learning)
    headings = "Scenario", "Versions", "Bytes per version", "kbit/s", "KL left", "Encoding"
    results.table("screen_stream", headings, stream)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="*", choices=_SCENARIOS, default=list(_SCENARIOS))
    parser.add_argument("--links", nargs="+", choices=_LINKS, default=list(_LINKS))
    parser.add_argument("--seeds", nargs="+", type=int, choices=_SEEDS, default=_SEEDS)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", dest="assignments")
    options = parser.parse_args()
    for name in options.games:
        for link in options.links:
            for seed in options.seeds:
                measured = run(_SCENARIOS[name], link, seed, options.assignments)
                results.save("-".join(["screen", name, link, str(seed), *options.assignments]), measured)
    report()


if __name__ == "__main__":
    main()
