"""The server's policies: which one a client gets, and the tasks that train and keep each.

All state belongs to the event loop. The training thread is handed a batch and hands back an update, so
nothing is shared and nothing is locked.
"""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from rl_server.config.settings import Settings
from rl_server.runs import bottleneck
from rl_server.runs.exporter import PolicyExporter
from rl_server.runs.factory import DEFAULT_POLICY, MakeTrainer, Prepared, RunFactory
from rl_server.runs.metrics_logger import MetricsLogger
from rl_server.runs.run import Run
from rl_server.runs.training_loop import Callback, TrainingLoop
from rl_server.runs.training_thread import TrainingThread
from rl_server.storage.data_folder import PolicyFiles, StorageError
from rl_server.stream.history import EncodedVersion
from rl_server.training.interface import StoppingError
from rl_shared.errors import Error, InputError, RefusedError
from rl_shared.protocol.messages import Hello
from rl_shared.spaces.description import build
from rl_shared.spaces.layout import Spaces

_log = logging.getLogger(__name__)

MAX_POLICIES = 16
_STOP_S, _HUNG_AFTER_S, _DISK_FULL_S = 20.0, 600.0, 60.0
_MAX_NAME = 64


class Staff(NamedTuple):
    """Those who work for one policy."""

    training_loop: TrainingLoop
    exporter: PolicyExporter
    metrics_logger: MetricsLogger
    files: PolicyFiles


class RunManager:
    def __init__(self, make_trainer: MakeTrainer, settings: Settings, on_update: Callback | None) -> None:
        """Takes up every policy in the data folder, and raises if one does not fit the settings."""
        self.runs: dict[str, Run] = {}
        self.staff: dict[str, Staff] = {}
        self.watchers: dict[asyncio.Event, Run] = {}
        """Each event is set when its run starts a batch or has a new version."""
        self._settings, self._on_update = settings, on_update
        self._thread = TrainingThread()
        self._side_thread = ThreadPoolExecutor(1, thread_name_prefix="detours")
        self._creating, self._closing = asyncio.Lock(), False
        self._disk_full_until = -math.inf
        self._tasks: list[asyncio.Task[None]] = []
        self._factory = RunFactory(make_trainer, settings)
        self._resumed = self._factory.resume_all()

    def open(self) -> None:
        while self._resumed:
            self._launch(self._resumed.pop(0))

    async def watch(self) -> None:
        while True:
            # Unevenly, so as not to fall in step with updates or uploads.
            await asyncio.sleep(random.uniform(0, 2 * bottleneck.LOOK_EVERY_S))
            for run in self.runs.values():
                run.look_for_bottleneck()

    async def close(self) -> None:
        """Returns with everything on disk, but for a policy whose training has hung."""
        self._closing = True
        self._side_thread.shutdown(wait=False, cancel_futures=True)
        self._thread.close()
        for each in self.staff.values():
            each.training_loop.close()
        deadline = time.monotonic() + _STOP_S
        while self.is_stuck and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        if self.is_stuck:
            _log.error("The training thread does not stop. Its policy will go on from its last checkpoint.")
        else:
            for failure in filter(None, await asyncio.gather(*self._tasks, return_exceptions=True)):
                _log.error("A policy's files may be out of date", exc_info=failure)

    @property
    def is_stuck(self) -> bool:
        """After `close`: whether the process would wait for the training thread as it exits."""
        return self._thread.busy_since is not None

    @property
    def problem(self) -> str | None:
        """What holds up all policies alike."""
        since = self._thread.busy_since
        last_progress_at = max(
            (each.training_loop.last_progress_at for each in self.staff.values()), default=-math.inf
        )
        hung = since is not None and time.monotonic() - max(since, last_progress_at) > _HUNG_AFTER_S
        return "the training thread has hung" if hung else None

    def is_healthy(self) -> bool:
        return self.problem is None and all(each.training_loop.is_healthy() for each in self.staff.values())

    async def run_for(self, hello: Hello) -> Run:
        """The run that this client asks for, made from its spaces if it is the first."""
        if hello.policy not in self.runs:
            # The client may leave meanwhile. Its policy is on disk by then, and so must be in training too.
            await asyncio.shield(self._create_once(hello))
        return self.runs[hello.policy]

    async def aside(self, encode: Callable[[], EncodedVersion]) -> EncodedVersion:
        """Slow clients queue for one thread, so that however many there are, training does not wait."""
        return await asyncio.wrap_future(self._side_thread.submit(encode))

    def upload_arrived(self, run: Run) -> None:
        self.staff[run.name].training_loop.arrival.set()
        self.staff[run.name].exporter.news.set()

    def _first_spaces(self, hello: Hello) -> Spaces:
        if not (0 < len(hello.policy) <= _MAX_NAME and hello.policy.isprintable()):
            raise RefusedError("policy", f"a policy's name must be 1 to {_MAX_NAME} printable characters")
        if len(self.runs) >= MAX_POLICIES:
            raise RefusedError(
                "policy", f"the server already has {MAX_POLICIES} policies, which is its limit"
            )
        chosen = []
        for name in ("observation_space", "action_space"):
            offered, written = getattr(hello, name), getattr(self._settings, name)
            if offered is None and written is None:
                raise RefusedError(
                    "spaces",
                    f"policy {hello.policy!r} is new, so its first client must pass both observation_space "
                    "and action_space, or the server's settings must give them",
                )
            binding = written is not None and (offered is None or hello.policy == DEFAULT_POLICY)
            chosen.append(written if binding else build(offered))
        try:
            return Spaces(*chosen)
        except InputError as error:
            raise RefusedError("spaces", str(error)) from error

    async def _create_once(self, hello: Hello) -> None:
        async with self._creating:
            if hello.policy not in self.runs:
                await self._create(hello.policy, self._first_spaces(hello))

    async def _create(self, name: str, spaces: Spaces) -> None:
        # Building a learner takes seconds from the other policies, and each client asks again and again.
        if time.monotonic() < self._disk_full_until:
            raise StorageError(f"policy {name!r} waits for room in the data folder")
        try:
            self._launch(await self._thread.run(partial(self._factory.found, name, spaces)))
        except StorageError:
            self._disk_full_until = time.monotonic() + _DISK_FULL_S
            raise
        except StoppingError as error:
            raise RefusedError("busy", str(error)) from error
        except Error as error:
            raise RefusedError("policy", f"policy {name!r} cannot start: {error}") from error

    def _launch(self, prepared: Prepared) -> None:
        run = self.runs[prepared.run.name] = prepared.run
        exporter, metrics_logger = (
            PolicyExporter(run, prepared.files, prepared.best),
            MetricsLogger(run, prepared.files),
        )

        def announce() -> None:
            exporter.news.set()
            for event, watched in self.watchers.items():
                if watched is run:
                    event.set()

        training_loop = TrainingLoop(
            run, prepared.trainer, prepared.checkpointer, self._thread, self._on_update, announce
        )
        self.staff[run.name] = Staff(training_loop, exporter, metrics_logger, prepared.files)
        if self._closing:
            training_loop.close()
        coaching = asyncio.create_task(training_loop.loop())
        coaching.add_done_callback(lambda _: exporter.close())
        coaching.add_done_callback(lambda _: metrics_logger.close())
        self._tasks += [coaching, *(asyncio.create_task(each.loop()) for each in (exporter, metrics_logger))]
