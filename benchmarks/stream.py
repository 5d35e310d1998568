"""What an update costs while a policy really learns, beside plainer ways to send the same weights.

The real trainer and the real client run in one process, joined by their bytes. Each version is judged on the
batch that it then plays, which neither the learner nor the encoder has seen.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from benchmarks import results, stream_report
from benchmarks.games import GAMES
from benchmarks.plain_deltas import PlainDeltas
from rl_client.envs.play import play
from rl_server import config
from rl_server.config import plugins
from rl_server.training.algo.rollout_batch import RolloutBatch
from rl_server.training.encoder.coder import DeltaCoder
from rl_server.training.encoder.first_version import as_tensors
from rl_server.training.encoder.state_sample import StateSample
from rl_shared.protocol import wire
from rl_shared.spaces.layout import Spaces
from tests.support.learners import CPU, Loop

_JUDGED_STEPS = 512
_WHOLE, _FINE, _COARSE = "float32 weights", "8-bit deltas", "Coarse deltas"
_OWN_DEFAULTS = "model.hidden=256,256", f"train.epochs={config.declared()['train.epochs'].default}"


class Update(NamedTuple):
    message_bytes: int
    update_kl: float
    replica_kl: float
    train_s: float
    encode_s: float
    mean_return: float | None
    join_bytes: int
    baselines: dict[str, tuple[float, float]]
    """The bytes and the replica's KL of each plainer way."""


def unseen_states(fragments: list, spaces: Spaces, remembers: bool) -> StateSample:
    """Whole fragments for a model with memory, so that errors have the time to build up."""
    rollout = RolloutBatch(fragments, spaces, CPU)
    rows = rollout.fragment_rows._replace(lengths=rollout.fragment_rows.lengths - 1)
    if not remembers:
        real = rollout.is_step.nonzero()[:, 0]
        starts = real[torch.randperm(len(real), generator=torch.Generator())[:_JUDGED_STEPS]]
        rows = rows._make((starts, torch.ones_like(starts), torch.zeros(len(starts), 0)))
    else:
        rows = rows._replace(lengths=rows.lengths.clamp(max=_JUDGED_STEPS // len(rows.starts) + 1))
    steps, where = rollout.steps(rows)
    return StateSample([steps], torch.ones(len(where), spaces.actions.choices, dtype=torch.bool))


def updates(name: str, seed: int, assignments: list[str]) -> Iterator[Update]:
    game = GAMES[name]
    assignments = [*_OWN_DEFAULTS, "train.replay=off", f"seed={seed}", *game.settings, *assignments]
    settings, envs = config.load(assignments=assignments), [game.make() for _ in range(game.players)]
    spaces = Spaces(envs[0].observation_space, envs[0].action_space)
    loop = Loop(spaces, *assignments, factory=plugins.load("model.custom", settings.model.custom))
    actor = loop.trainer.learner.module.actor
    judge, batch_size = DeltaCoder(actor, loop.trainer.policy.replica.specs), settings.train.batch_size
    players = [play(env, loop.episode, lambda: True, 100 * seed + n) for n, env in enumerate(envs)]
    steps, older, figures, newer = itertools.cycle(players), None, None, None
    first = {key: each.detach() for key, each in actor.weights().items()}
    plain = {_FINE: PlainDeltas(first), _COARSE: PlainDeltas(first, coarseness=1.0)}
    for version in itertools.count():
        returns = []
        while len(loop.outbox) < batch_size:
            returns += [total for total in [next(next(steps))] if total is not None]
        fragments = loop.take()
        older, newer = newer, {key: each.detach().clone() for key, each in actor.weights().items()}
        if figures is not None:
            states = unseen_states(fragments, spaces, bool(actor.memory_size))
            replica = as_tensors(loop.receiver.shared.replica)
            now, before, held = (judge.forward(each, states).outputs for each in (newer, older, replica))
            baselines = {_WHOLE: (4.0 * sum(each.numel() for each in newer.values()), 0.0)}
            for label, codec in plain.items():
                size = codec.send(older, newer)
                baselines[label] = (
                    size,
                    judge.kl(now, judge.forward(codec.replica, states).outputs, states.masks),
                )
            update_kl, replica_kl = (judge.kl(now, other, states.masks) for other in (before, held))
            plain[_COARSE].aim(baselines[_COARSE][1], replica_kl)
            yield Update(
                len(wire.encode(loop.last)),
                update_kl,
                replica_kl,
                *(figures[key] for key in ("train_s", "encode_s")),
                statistics.fmean(returns) if returns else None,
                loop.join_bytes(),
                baselines,
            )
        if version * batch_size >= game.steps:
            return
        figures = loop.train(fragments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", nargs="+", choices=GAMES, default=list(GAMES))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", dest="assignments")
    options = parser.parse_args()
    for name in options.games:
        started, done = time.monotonic(), []
        for update in updates(name, options.seed, options.assignments):
            done.append(update._asdict())
            print(
                name, len(done), f"{time.monotonic() - started:.0f} s", *map(_short, update[:-1]), flush=True
            )
        results.save(f"stream-{name}", done)
    stream_report.main()


def _short(value: float | None) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


if __name__ == "__main__":
    main()
