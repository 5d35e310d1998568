"""Whether games that play the compressed stream learn as well as games that get the exact weights.

A run's score is the mean of ten evenly spaced evaluations, so learning that is slower at any stage lowers it.
A very coarse stream shows whether the measure can find a difference at all, and a very fine one whether more
bytes would help. Each run is saved as it ends, so seeds and streams can be measured a few at a time.
"""

import argparse
import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

import gymnasium

from benchmarks import games, results
from benchmarks.real_time import RealTimeRun


class Case(NamedTuple):
    make: Callable[[], gymnasium.Env]
    steps: int
    settings: tuple[str, ...]
    seed_sets: tuple[range, ...]
    """Each set has rows of its own in the table."""


_FRESH = ("train.replay=off",)
CASES = {
    # The lander's runs differ the most from each other. Its second set shows whether a result repeats.
    "LunarLander": Case(
        partial(gymnasium.make, "LunarLander-v3"), 100_000, _FRESH, (range(1, 41), range(41, 81))
    ),
    "Couriers": Case(games.Couriers, 100_000, _FRESH, (range(1, 11),)),
    "Pendulum": Case(partial(gymnasium.make, "Pendulum-v1"), 5000, (), (range(1, 11),)),
}
STREAMS = {
    "lossless": "stream.mode=lossless",
    "default": "stream.mode=low_rank",
    "coarse": "stream.kl_fraction=1",
    "fine": "stream.kl_fraction=0.005",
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


def _named(seeds: list[int]) -> str:
    is_range = seeds[-1] - seeds[0] + 1 == len(seeds)
    return f"{seeds[0]} to {seeds[-1]}" if is_range else ", ".join(map(str, seeds))


def _rows(name: str, seeds: range) -> Iterator[list[object]]:
    """Each stream is compared with the lossless one on the seeds that both have been run with."""
    saved = {(x, s): results.load(f"fidelity-{name}-{x}-{s}") for x in STREAMS for s in seeds}
    for stream in STREAMS:
        done = [seed for seed in seeds if saved[stream, seed] and saved["lossless", seed]]
        if len(done) < 2:
            continue
        own, exact = ([statistics.fmean(saved[x, s]["scores"]) for s in done] for x in (stream, "lossless"))
        gains = [mine - theirs for mine, theirs in zip(own, exact, strict=True)]
        yield [
            *(name, _named(done), stream),
            f"{statistics.fmean(saved[stream, seed]['bytes'] for seed in done):,.0f}",
            f"{_with_error(own)} ({min(own):,.1f} to {max(own):,.1f})",
            "" if stream == "lossless" else _with_error(gains, "+"),
            _with_error([saved[stream, seed]["scores"][-1] for seed in done]),
        ]


def report() -> None:
    rows = [row for name, case in CASES.items() for seeds in case.seed_sets for row in _rows(name, seeds)]
    headings = "Game", "Seeds", "Stream", "Bytes per update", "Score over the run (range)", "Against lossless"
    results.table("stream_fidelity", (*headings, "Last score"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--streams", nargs="+", choices=STREAMS, default=list(STREAMS))
    seeds = sorted({seed for case in CASES.values() for seed in chain(*case.seed_sets)})
    parser.add_argument("--seeds", nargs="+", type=int, choices=seeds, default=seeds)
    options = parser.parse_args()
    for name in options.games:
        for seed in chain(*CASES[name].seed_sets):
            if seed not in options.seeds:
                continue
            for stream in options.streams:
                results.save(f"fidelity-{name}-{stream}-{seed}", measured := run(name, stream, seed))
                print(name, stream, seed, measured, flush=True)
    report()


if __name__ == "__main__":
    main()
