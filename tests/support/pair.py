"""Both ends of the protocol, joined in memory under a fake clock."""

from collections import deque
from pathlib import Path

import numpy as np

from rl_client.buffer.outbox import Outbox
from rl_client.buffer.steps import DEMONSTRATED
from rl_client.sync import unstored
from rl_client.sync.session import Session as ClientSession
from rl_server.config.settings import Settings, TrainSettings
from rl_server.gateway.ws.session import Session as ServerSession
from rl_server.gateway.ws.weight_sender import DetourJob
from rl_server.runs.checkpointer import Checkpointer
from rl_server.runs.run import Run
from rl_server.storage import checkpoints
from rl_server.storage.data_folder import PolicyFiles
from rl_server.storage.demonstrations import Demonstrations
from rl_server.storage.recovery import recover
from rl_server.stream.history import EncodedVersion
from rl_server.training.encoder.keyframes import Keyframer
from rl_server.training.interface import UpdateResult
from rl_shared.protocol import wire
from rl_shared.protocol.messages import PROTOCOL, Grant, Hello, Outcome, Upload
from rl_shared.weights import delta, edits
from tests.support.edits import random_edits
from tests.support.games import DISCRETE
from tests.support.learners import small_policy

STEP = bytes(16), b"", None, bytes(4), -1.0


class Pair:
    def __init__(self, max_upload_bps=None, folder=Path("never written"), hidden=4):
        self.policy = small_policy(hidden)
        self.store, self.demonstrated = Demonstrations(folder / "shown.sqlite", DISCRETE), 0
        self.outbox = Outbox()
        self.client = ClientSession(Hello(PROTOCOL, "token", bytes(16)), self.outbox, max_upload_bps)
        self.now, self.made, self.ended, self.seeds = 0.0, 0, 0, iter(range(10**6))
        self.delivered, self.weights, self.detours, self.seconds_per_byte = [], {}, [], 0.0
        self.decoding = None
        self.restart()

    def restart(self):
        train = TrainSettings(batch_size=20, fragment_steps=8, fragment_s=1)
        self.run = Run("default", self.policy, Settings(train=train), self.store)
        self.sent_before = self.client.uploader.steps_sent
        self.weights[self.run.id, 0] = self.run.stream.history.replica
        self.reconnect()

    def reconnect(self):
        """Whatever was on its way is lost."""
        if self.decoding:  # A job that has begun runs to its end, and nobody takes its result.
            self.decoding.run()
        self.up, self.down, self.decoding = deque(), deque(), None
        self.client.disconnect()
        self.server = ServerSession(wire.decode(wire.encode(self.client.hello())), self.run)

    def play(self, steps=5):
        for _ in range(steps if self.client.policy else 0):
            choice = (self.client.policy.run, self.client.policy.version, ()), *STEP
            self.outbox.put((*choice, 0, self.made, bytes(16), 0.0, False))
            self.made += 1

    def play_on(self):
        self.play()
        self.settle()

    def demonstrate(self):
        for _ in range(3):
            self.outbox.put(((DEMONSTRATED, 0, ()), *STEP, 1, self.demonstrated, bytes(16), 0.0, False))
            self.demonstrated += 1

    def fill_store(self):
        self.store._max_bytes = 0

    def free_store(self):
        self.store._max_bytes = np.inf

    def wait_to_retry(self):
        self.now += unstored.RETRY_S

    def end_episode(self):
        if self.client.policy:
            self.outbox.put_outcome(self.client.policy.run, Outcome(1.0))
            self.ended += 1

    def tick(self):
        self.now += 0.6

    def publish(self, keyframe=False):
        """A new version, from whatever steps there are."""
        self.run.intake.inbox.take()
        run, version = self.run, self.run.stream.history.version + 1

        def edited(replica, _budget_bytes=None):
            made = random_edits(replica.specs, next(self.seeds))
            return EncodedVersion(delta.encode(made, replica.specs), edits.apply(replica, made))

        def encode_detour(replica, budget_bytes):
            detour = edited(replica)
            self.detours.append((detour.replica, budget_bytes))
            return detour

        new = edited(run.stream.history.replica)
        whole = Keyframer(run.policy.model.seed).make(new.replica, (), ())
        self.make_public(
            UpdateResult(
                EncodedVersion(new.data, new.replica, whole if keyframe else None, encode_detour), {}
            )
        )
        self.weights[run.id, version] = new.replica

    def make_public(self, update):
        self.run.publish(update, self.now)

    def publish_keyframe(self):
        self.publish(keyframe=True)

    def slow_link(self):
        self.seconds_per_byte = 10.0

    def fast_link(self):
        self.seconds_per_byte = 0.0

    def client_sends(self):
        if message := self.client.next_message(self.now):
            self.up.append(wire.encode(message))
            if isinstance(message, Upload):
                self.client.uploader.transmitted(message)

    def server_sends(self):
        if isinstance(message := self.server.next_message(), DetourJob):
            message = self.server.weights.finish_detour(message, message.encode())
        if message:
            data = wire.encode(message)
            self.server.before_write(message, len(data), self.now)
            self.down.append((data, self.now + len(data) * self.seconds_per_byte))

    def server_reads(self):
        """An upload takes two calls, so that anything may happen while a worker thread has it."""
        if job := self.decoding:
            self.decoding = None
            self.server.uploads.finish(job, job.run())
        elif self.up:
            self.decoding = self.server.receive(wire.decode(self.up.popleft()))

    def client_reads(self):
        if self.down:
            data, arrival = self.down.popleft()
            self.delivered.append(wire.decode(data))
            self.client.receive(self.delivered[-1], arrival)

    def exchange(self):
        while True:
            self.client_sends()
            self.server_sends()
            if not (self.up or self.down or self.decoding):
                return
            self.server_reads()
            self.client_reads()

    def settle(self):
        for _ in range(6):
            self.exchange()
            self.tick()

    def kinds_delivered(self):
        kinds, self.delivered = [type(m) for m in self.delivered if not isinstance(m, Grant)], []
        return kinds


class StoredPair(Pair):
    """Its server has a real journal and real checkpoints, and so can crash and go on."""

    def __init__(self, folder):
        self.files = PolicyFiles.inside(folder)
        super().__init__(folder=folder)
        self.checkpointer = Checkpointer(self.run, self.files, dict)
        self.checkpointer.store_new_run()

    def make_public(self, update):
        self.tick()  # Or versions would seem to come so fast that the client needs a detour.
        self.checkpointer.journal_job(update)()
        super().make_public(update)

    def checkpoint(self):
        self.checkpointer.checkpoint_job()()

    def crash(self):
        stored = recover(self.files, checkpoints.newest(self.files.checkpoints), self.run.settings)
        self.run = Run(
            "default", self.policy, self.run.settings, self.store, stored.journal, stored.backlog()
        )
        self.checkpointer = Checkpointer(self.run, self.files, dict)
        self.reconnect()

    def duplicate(self):
        """An upload arrives twice, as when the old connection's last bytes come after the new one's."""
        if self.up and isinstance(wire.decode(self.up[0]), Upload):
            self.up.append(self.up[0])
