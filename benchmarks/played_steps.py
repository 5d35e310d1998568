"""The greedy policy's score on unseen seeds, after a fixed number of played steps.

It compares the default settings with `train.replay=off` and with Stable-Baselines3. Each run is saved as it
ends, and the table holds the latest run of each seed, so rows can be measured a few at a time.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium

from benchmarks import games, results
from benchmarks.real_time import STEP_S, RealTimeRun


class Task(NamedTuple):
    make: Callable[[], gymnasium.Env]
    goal: float
    steps: int
    """The score is compared after this many steps."""
    stride: int
    """The steps between evaluations."""
    episodes: int = 20
    settings: tuple[str, ...] = ()


def _gymnasium(name):
    return partial(gymnasium.make, name)


TASKS = {
    "Pendulum": Task(_gymnasium("Pendulum-v1"), -200, 6000, 1000),
    "LunarLander": Task(_gymnasium("LunarLander-v3"), 200, 40_000, 5000),
    "LunarLanderContinuous": Task(_gymnasium("LunarLanderContinuous-v3"), 200, 15_000, 2500),
    "CartPole": Task(_gymnasium("CartPole-v1"), 475, 4000, 1000),
    "Breakout": Task(games.minatar, 9, 40_000, 10_000, episodes=40),
    "Memory": Task(games.cart_pole_without_speeds, 475, 10_000, 2500, settings=("model.memory=lstm",)),
    "Couriers": Task(games.Couriers, 25, 25_000, 5000),
}
_LONGER = {("CartPole", "replay"): 10_000}
"""CartPole plays on, to show whether its score stays."""
_MAX_STEPS_WITHOUT_REPLAY, _NIGHT_S = 200_000, 600
_FIRST_UPDATE_STEPS = 1024
_LEARNERS = "replay", "off", "sb3-ppo", "sb3-off-policy"
_SEEDS = range(1, 6)


def run(name, learner, seed):
    task = TASKS[name]
    if learner.startswith("sb3"):
        from benchmarks import stable_baselines

        return {"scores": [(task.steps, stable_baselines.score(name, task, learner == "sb3-ppo", seed))]}
    has_replay = learner == "replay"
    game = RealTimeRun(task.make, seed, [*task.settings, *([] if has_replay else ["train.replay=off"])])
    scores, last = [], _LONGER.get((name, learner), task.steps)
    while game.steps < last or not (
        has_replay or game.steps >= _MAX_STEPS_WITHOUT_REPLAY or scores[-1][1] >= task.goal
    ):
        game.play_until(game.steps + max(task.stride, game.steps // 5 * (game.steps >= last)))
        scores.append((game.steps, game.score(task.episodes)))
    measured = {
        "scores": scores,
        "learner_ms": 1000 * game.learner_s / game.steps,
        "reuse": game.replayed / game.steps,
        "stream_bps": 8 * game.stream_bytes / (game.steps * STEP_S),
    }
    game.wait(_NIGHT_S)
    return measured | {"after_night": game.score(task.episodes)}


def _spread(values):
    digits = 1 if max(map(abs, values)) < 50 else 0
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f})"


def _steps_to(goal, scores):
    """An untrained policy may balance a pole by luck, so only scores after the first update count."""
    reached = (steps for steps, score in scores if score >= goal and steps > _FIRST_UPDATE_STEPS)
    return min(reached, default=float("inf"))


def _row(name, learner, runs):
    task = TASKS[name]
    row = [f"{name}, {task.goal} by {task.steps:,}", learner, len(runs)]
    row.append(_spread([dict(each["scores"])[task.steps] for each in runs]))
    if learner.startswith("sb3"):
        return [*row, *[""] * 5]
    firsts = sorted(_steps_to(task.goal, each["scores"]) for each in runs)
    median, worst = (
        f"{x:,}" if x < float("inf") else "never" for x in (statistics.median_high(firsts), firsts[-1])
    )
    row += [
        f"{median} ({worst})",
        _spread([each["after_night"] for each in runs]) if learner == "replay" else "",
    ]
    worst_of = {key: max(each[key] for each in runs) for key in ("learner_ms", "stream_bps")}
    reuse = statistics.median(each["reuse"] for each in runs)
    return [*row, f"{reuse:.0f}", f"{worst_of['learner_ms']:.1f}", f"{worst_of['stream_bps'] / 1000:.1f}"]


def report():
    rows = []
    for name in TASKS:
        for learner in _LEARNERS:
            if runs := [each for seed in _SEEDS if (each := results.load(f"played-{name}-{learner}-{seed}"))]:
                rows.append(_row(name, learner, runs))
    headings = "Game and target", "Learner", "Seeds", "Score then", "Steps to the score", "After a night"
    results.table("played_steps", (*headings, "Reuse", "ms per step", "kbit/s"), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="*", choices=TASKS, default=list(TASKS))
    parser.add_argument("--learners", nargs="+", choices=_LEARNERS, default=_LEARNERS)
    parser.add_argument("--seeds", nargs="+", type=int, choices=_SEEDS, default=_SEEDS)
    options = parser.parse_args()
    for name in options.games:
        for learner in options.learners:
            if learner.startswith("sb3") and name in ("Breakout", "Memory", "Couriers"):
                continue  # No tuned settings have been published for these.
            for seed in options.seeds:
                results.save(f"played-{name}-{learner}-{seed}", measured := run(name, learner, seed))
                print(name, learner, seed, measured, flush=True)
    report()


if __name__ == "__main__":
    main()
