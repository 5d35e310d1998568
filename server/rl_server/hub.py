"""The server's policies, and the loop that feeds each one's trainer.

All state belongs to the event loop. The training thread is handed a batch and hands back an update, so
nothing is shared and nothing is locked.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from rl_server.run import Run, Start, Update, summary
from rl_server.settings import TrainSettings
from rl_shared.errors import Error, InputError, RefusedError
from rl_shared.fragment import Fragment
from rl_shared.messages import Hello
from rl_shared.spaces import Spaces, build

_log = logging.getLogger(__name__)

MAX_POLICIES = 16
_MAX_NAME = 64
_LOG_EVERY_S = 10.0


class Trains(Protocol):
    start: Start

    def train(self, fragments: Sequence[Fragment]) -> Update: ...


class Hub:
    def __init__(self, make_trainer: Callable[[Spaces], Trains], settings: TrainSettings) -> None:
        self.runs: dict[str, Run] = {}
        self.watchers: dict[asyncio.Event, Run] = {}
        """Each event is set when its run starts a batch or has a new version."""
        self._make_trainer = make_trainer
        self._settings = settings
        # One thread for all policies: neither the ONNX exporter nor RLlib's shuffling can be shared by two.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="trainer")
        self._creating = asyncio.Lock()
        self._arrivals: dict[Run, asyncio.Event] = {}
        self._loops: list[asyncio.Task[None]] = []

    async def run_for(self, hello: Hello) -> Run:
        """The run that this client asks for, made from its spaces if it is the first."""
        if hello.policy not in self.runs:
            async with self._creating:
                if hello.policy not in self.runs:
                    await self._create(hello.policy, self._first_spaces(hello))
        return self.runs[hello.policy]

    def steps_arrived(self, run: Run) -> None:
        self._arrivals[run].set()

    def close(self) -> None:
        for loop in self._loops:
            loop.cancel()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _first_spaces(self, hello: Hello) -> Spaces:
        if not (0 < len(hello.policy) <= _MAX_NAME and hello.policy.isprintable()):
            raise RefusedError("policy", f"a policy's name must be 1 to {_MAX_NAME} printable characters")
        if len(self.runs) >= MAX_POLICIES:
            raise RefusedError(
                "policy", f"the server already has {MAX_POLICIES} policies, which is its limit"
            )
        if hello.observation_space is None or hello.action_space is None:
            reason = f"policy {hello.policy!r} is new, so its first client must pass both observation_space"
            raise RefusedError("spaces", f"{reason} and action_space")
        try:
            return Spaces.of(build(hello.observation_space), build(hello.action_space))
        except InputError as error:
            raise RefusedError("spaces", str(error)) from error

    async def _create(self, name: str, spaces: Spaces) -> None:
        trainer = await asyncio.wrap_future(self._thread.submit(self._make_trainer, spaces))
        run = self.runs[name] = Run(name, trainer.start, self._settings)
        self._arrivals[run] = asyncio.Event()
        self._loops.append(asyncio.create_task(self._train(run, trainer)))
        _log.info("Policy %r: %s parameters on %s", name, f"{run.start.parameters:,}", run.start.device)

    async def _train(self, run: Run, trainer: Trains) -> None:
        arrival, logged_at = self._arrivals[run], -math.inf
        while True:
            while (batch := run.inbox.take()) is None:
                arrival.clear()
                await arrival.wait()
            self._announce(run)
            try:
                run.publish(await asyncio.wrap_future(self._thread.submit(trainer.train, batch)))
            except Exception as error:
                run.fail(error)
                unforeseen = not isinstance(error, Error)
                _log.error("Policy %r: an update was undone: %s", run.name, error, exc_info=unforeseen)
            self._announce(run)
            if time.monotonic() - logged_at >= _LOG_EVERY_S:
                logged_at = time.monotonic()
                _log.info("Policy %r: %s", run.name, summary(run.status()))

    def _announce(self, run: Run) -> None:
        for event, watched in self.watchers.items():
            if watched is run:
                event.set()
