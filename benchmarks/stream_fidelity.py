"""Whether games that play the compressed stream learn as well as games that get the exact weights.

A run's score is the mean of ten evenly spaced evaluations, so learning that is slower at any stage lowers it.
A third, very coarse stream shows whether the measure can find a difference at all. Each run is saved as it
ends, so seeds can be measured a few at a time.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium

from benchmarks import games, results
from benchmarks.real_time import RealTimeRun


class Case(NamedTuple):
    make: Callable[[], gymnasium.Env]
    steps: int
    settings: tuple[str, ...]
    seeds: range


_FRESH = ("train.replay=off",)
CASES = {
    # The lander's runs differ the most from each other, so it needs the most seeds.
    "LunarLander": Case(partial(gymnasium.make, "LunarLander-v3"), 100_000, _FRESH, range(1, 41)),
    "Couriers": Case(games.Couriers, 100_000, _FRESH, range(1, 11)),
    "Pendulum": Case(partial(gymnasium.make, "Pendulum-v1"), 5000, (), range(1, 11)),
}
STREAMS = {
    "lossless": "stream.mode=lossless",
    "default": "stream.mode=low_rank",
    "coarse": "stream.kl_fraction=1",
}
_EVALUATIONS, _EPISODES = 10, 10


def run(name: str, stream: str, seed: int) -> dict:
    make, steps, settings, _ = CASES[name]
    game, scores = RealTimeRun(make, seed, [*settings, STREAMS[stream]], spaces_versions=False), []
    for number in range(1, _EVALUATIONS + 1):
        game.play_until(number * steps // _EVALUATIONS)
        scores.append(game.score(_EPISODES))
    return {"scores": scores, "bytes": game.stream_bytes / len(game.versions)}


def _with_error(values: list[float], sign: str = "") -> str:
    """The mean and its standard error."""
    error = statistics.stdev(values) / math.sqrt(len(values))
    return f"{statistics.fmean(values):{sign},.1f} ± {error:.1f}"


def report() -> None:
    rows = []
    for name, case in CASES.items():
        saved = {(x, s): results.load(f"fidelity-{name}-{x}-{s}") for x in STREAMS for s in case.seeds}
        seeds = [seed for seed in case.seeds if all(saved[stream, seed] for stream in STREAMS)]
        for stream in STREAMS if len(seeds) > 1 else ():
            own, exact = (
                [statistics.fmean(saved[x, s]["scores"]) for s in seeds] for x in (stream, "lossless")
            )
            gains = [mine - theirs for mine, theirs in zip(own, exact, strict=True)]
            rows.append(
                [
                    *(name, stream, len(seeds)),
                    f"{statistics.fmean(saved[stream, seed]['bytes'] for seed in seeds):,.0f}",
                    f"{_with_error(own)} ({min(own):,.1f} to {max(own):,.1f})",
                    "" if stream == "lossless" else _with_error(gains, "+"),
                    _with_error([saved[stream, seed]["scores"][-1] for seed in seeds]),
                ]
            )
    headings = "Game", "Stream", "Seeds", "Bytes per update", "Score over the run (range)", "Against lossless"
    results.table("stream_fidelity", (*headings, "Last score"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="*", choices=CASES, default=list(CASES))
    seeds = max((case.seeds for case in CASES.values()), key=len)
    parser.add_argument("--seeds", nargs="+", type=int, choices=seeds, default=seeds)
    options = parser.parse_args()
    for name in options.games:
        for seed in CASES[name].seeds:
            if seed not in options.seeds:
                continue
            for stream in STREAMS:
                results.save(f"fidelity-{name}-{stream}-{seed}", measured := run(name, stream, seed))
                print(name, stream, seed, measured, flush=True)
    report()


if __name__ == "__main__":
    main()
