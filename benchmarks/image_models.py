"""How fast the built-in model trains on images, and how far an image slows the learning of a field."""

import argparse
import math
import statistics
import time
from functools import partial

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from benchmarks import results
from benchmarks.real_time import RealTimeRun

_SHAPES = (240, 320, 3), (84, 84, 4), (40, 200, 3), (20, 120, 3)
_BATCH, _EPOCHS, _MINIBATCH = 1536, 8, 256
_NATURE_MIN_SIDE = 36
_GOAL, _STRIDE, _MAX_STEPS, _SEEDS = 0.9, 250, 8000, (1, 2, 3)


class Cue(gymnasium.Env):
    """Pays 1 for naming a `Discrete` field. The image beside it, if there is one, is noise."""

    action_space = Discrete(8)

    def __init__(self, shape=None):
        image = {"image": Box(0, 255, shape, np.uint8)} if shape else {}
        self.observation_space = Dict({"cue": Discrete(8)} | image)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._observe(), {}

    def step(self, action):
        reward, self._steps = float(action == self._cue) / 20, self._steps + 1
        return self._observe(), reward, self._steps == 20, False, {}

    def _observe(self):
        self._cue = int(self.np_random.integers(8))
        return {
            name: self._cue
            if name == "cue"
            else self.np_random.integers(256, size=space.shape, dtype=np.uint8)
            for name, space in self.observation_space.items()
        }


def _our_ms_per_step(shape):
    """One PPO update with the default settings, encoding included. Returns the frames' shape too."""
    run = RealTimeRun(partial(Cue, shape), 1, ["train.replay=off"])
    while not run.versions:
        run.play_until(run.steps + 1)
    seen = run.spaces.observations.by_path["image",].shape
    return 1000 * run.learner_s / run.trained, run.versions[0]["encode_s"] / run.versions[0]["train_s"], seen


def _their_ms_per_step(shape):
    """Stable-Baselines3's PPO with its Nature CNN, which refuses a small side, for one epoch of the eight."""
    from stable_baselines3 import PPO

    if min(shape[:2]) < _NATURE_MIN_SIDE:
        return None
    model = PPO(
        "MultiInputPolicy", Cue(shape), n_steps=_BATCH, batch_size=_MINIBATCH, n_epochs=1, device="cpu"
    )
    model.learn(_BATCH)
    started = time.process_time()
    model.train()
    return 1000 * _EPOCHS * (time.process_time() - started) / _BATCH


def speed():
    rows = []
    for shape in _SHAPES:
        ours, encoding, seen = _our_ms_per_step(shape)
        theirs = _their_ms_per_step(seen)
        shapes = (" x ".join(map(str, each)) for each in (shape, seen))
        rows.append([*shapes, f"{ours:.1f}", f"{encoding:.0%}", f"{theirs:.1f}" if theirs else "Refused"])
    results.table(
        "image_speed", ("Image", "The model sees", "ms per step", "Encoding", "SB3, ms per step"), rows
    )


def _steps_to_goal(shape, seed, assignments):
    run = RealTimeRun(partial(Cue, shape), seed, assignments, step_s=0.1)
    while run.steps < _MAX_STEPS:
        run.play_until(run.steps + _STRIDE)
        if run.score(10) >= _GOAL:
            return run.steps
    return math.inf


def fields():
    rows = []
    for replay in "auto", "off":
        row = [replay]
        for shape in None, (64, 64, 3):
            steps = [_steps_to_goal(shape, seed, [f"train.replay={replay}"]) for seed in _SEEDS]
            print(replay, shape, steps, flush=True)
            row.append(f"{statistics.median(steps):,} ({max(steps):,})")
        rows.append(row)
    results.table("image_fields", ("`train.replay`", "Steps without an image", "With 64 x 64 of noise"), rows)


_CASES = {"speed": speed, "fields": fields}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=list(_CASES))
    for name in parser.parse_args().cases:
        _CASES[name]()


if __name__ == "__main__":
    main()
