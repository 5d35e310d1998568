"""Plays one game in real time against the real trainer, schedule and weight stream, on a simulated clock.

The clock advances by a fixed time for each played step, and during an update by the CPU time that the update
takes. The game plays on with its old version until the update is over. So a run has the lag and the compute
of a real one, without the waiting. Uploads and deltas are encoded and decoded. Deltas take no time, and
neither do uploads unless the game's link has a speed.
"""

import tempfile
import time
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np

from rl_client.buffer.steps import to_columns
from rl_client.sync.frame_quality import FrameQuality
from rl_server import config
from rl_server.replay.replay import Replay
from rl_server.replay.schedule import Update
from rl_server.replay.store import Record, ReplayStore
from rl_shared.protocol import wire
from rl_shared.rollouts import fragment
from rl_shared.rollouts.joining import join_consecutive
from rl_shared.spaces.layout import Spaces
from tests.support.learners import Loop

STEP_S = 0.016
EVALUATION_SEED = 1_000_000
"""Evaluations use this seed and the next few, and training never does."""


class Uplink:
    """Carries one upload after another, with frames of the quality that the client's rate control chooses."""

    def __init__(self, bps):
        self.qualities = []
        self._rate, self._on_the_way, self._free_at = bps / 8, deque(), 0.0
        self._frames = FrameQuality()
        self._frames.welcome(takes_lossy=True)

    def send(self, loop, steps_so_far, now):
        steps = loop.outbox.take(10**6)
        behind = sum(record.steps for _, record, _ in self._on_the_way)
        self._frames.note_play(now, steps_so_far, has_late_steps=False)
        encode = partial(to_columns(steps, loop.spaces).encode, loop.spaces)
        data = self._frames.fit(encode, len(steps), behind, self._rate)
        self._free_at = max(self._free_at, now) + len(data) / self._rate
        fragments = fragment.decode(data, loop.spaces, loop.policy.memory_size)
        self._on_the_way.append((self._free_at, Record(bytes(16), len(steps), data), fragments))
        self.qualities.append(self._frames.quality)

    def receive(self, now, store):
        while self._on_the_way and self._on_the_way[0][0] <= now:
            _, record, fragments = self._on_the_way.popleft()
            if store is not None:
                store.append([record])
            yield from ((record.client, each) for each in fragments)


class RealTimeRun:
    def __init__(
        self,
        make_env,
        seed,
        assignments,
        step_s=STEP_S,
        upload_bps=None,
        core_share=1.0,
        spaces_versions=True,
    ):
        """The learner gets `core_share` of one core. Without `upload_bps`, the run must fit in the buffer.

        Replay makes versions rarer when deltas are large. `spaces_versions=False` spares a stream that.
        """
        self._core_share, self._spaces_versions = core_share, spaces_versions
        self._step_s, self.uplink = step_s, upload_bps and Uplink(upload_bps)
        self._make_env, self._env = make_env, make_env()
        spaces = Spaces(self._env.observation_space, self._env.action_space)
        defaults = config.load()
        # `Loop` has small settings for tests, which these undo.
        full_size = f"model.hidden={list(defaults.model.hidden)}", f"train.epochs={defaults.train.epochs}"
        self._loop = Loop(spaces, *full_size, f"seed={seed}", *assignments)
        self._loop.rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        self._settings, memory = self._loop.trainer.learner.settings, self._loop.policy.memory_size
        spaces = self.spaces = self._loop.spaces
        self._folder, self._replay = tempfile.TemporaryDirectory(), None
        if self._settings.train.replay != "off":
            step_bytes = spaces.observations.dtype.itemsize
            store = ReplayStore(Path(self._folder.name), self._settings.replay.max_size, step_bytes)
            self._replay = Replay(store, self._settings, spaces, memory)
        self._upload_steps = round((5 if memory else 1) / step_s)
        self.steps = self.trained = self.replayed = self.stream_bytes = 0
        self.learner_s = 0.0
        self.weights, self.versions = self._loop.trainer.policy.parameters, []
        self._waiting, self._update, self._done_at = [], None, 0.0
        self._observation, self._info = self._env.reset(seed=seed)
        self._episode = self._loop.episode()

    def play_until(self, steps):
        while self.steps < steps:
            self._step()
            now, is_upload_due = self.steps * self._step_s, self.steps % self._upload_steps == 0
            if self.uplink is not None:
                if is_upload_due:
                    self.uplink.send(self._loop, self.steps, now)
                self._waiting += self.uplink.receive(now, self._replay and self._replay.store)
            elif is_upload_due:
                self._waiting += self._loop.upload()
            self._learn(now)

    def wait(self, seconds):
        """Lets the learner go on while the game is stopped. The game cannot be played after that."""
        for tick in range(round(seconds / self._step_s)):
            self._learn((self.steps + tick) * self._step_s)

    def score(self, episodes):
        def start():
            episode = self._loop.episode(training=False, explore=False)
            return lambda observation, info: episode.act(observation, info.get("action_mask"))

        return greedy_score(self._make_env, start, episodes)

    def _step(self):
        action = self._episode.act(self._observation, self._info.get("action_mask"))
        self._observation, reward, terminated, truncated, self._info = self._env.step(action)
        self._episode.reward(reward)
        self.steps += 1
        if terminated or truncated:
            self._episode.end(self._observation, truncated=not terminated)
            (self._observation, self._info), self._episode = self._env.reset(), self._loop.episode()

    def _learn(self, now):
        if now < self._done_at:
            return
        if self._update is not None:
            metrics = self._loop.apply(self._update)
            self.versions.append(metrics | {"bytes": len(wire.encode(self._loop.last))})
            self.stream_bytes += self.versions[-1]["bytes"]
            self._update = None
        waiting = sum(each.steps for _, each in self._waiting)
        if self._replay is None:
            kind, due_at = Update.FRESH, now if waiting >= self._settings.train.batch_size else np.inf
        else:
            kind, due_at = self._replay.schedule.next_update(waiting, 0, now)
        if now >= due_at:
            self._train(kind, waiting, now)

    def _train(self, kind, new_steps, now):
        started, received, self._waiting = time.process_time(), self._waiting, []
        replay, trainer, new = self._replay, self._loop.trainer, join_consecutive(received)

        def clock():
            return now + (time.process_time() - started) / self._core_share

        def note_play():
            """The update runs ahead of the game here, so this tells the schedule what comes meanwhile."""
            replay.schedule.note_waiting(int((clock() - now) / self._step_s), clock())
            return False

        if replay is not None:
            replay.schedule.begin(kind, new_steps, now)
            replay.buffer.add(received)
        if kind is Update.FRESH:
            self._update = update = trainer.train(new)
        else:
            self._update = update = trainer.replay(new, replay.rounds(self.steps, clock, note_play))
        self._done_at = clock()
        self.learner_s += (self._done_at - now) * self._core_share
        self.trained, self.replayed = self.trained + new_steps, self.replayed + update.replayed
        if replay is not None:
            replay.schedule.end(
                update.replayed,
                self._done_at - now,
                len(update.encoded.data) if self._spaces_versions else 0,
                self._done_at,
                update.metrics["encode_s"] / self._core_share,
            )


def greedy_score(make_env, start, episodes):
    """`start` is called for each episode, and returns a function from observation and info to action."""
    env, total = make_env(), 0.0
    for number in range(episodes):
        (observation, info), act, over = env.reset(seed=EVALUATION_SEED + number), start(), False
        while not over:
            observation, reward, terminated, truncated, info = env.step(act(observation, info))
            total, over = total + reward, terminated or truncated
    env.close()
    return float(total / episodes)
