"""The server's runs: finds or creates the one that a client asks for, and stops them all in order."""

import asyncio
import logging
import math
import random
import time
from functools import partial
from typing import Any

from rl_server import status
from rl_server.config.settings import Settings
from rl_server.runs import bottleneck
from rl_server.runs.active_run import ActiveRun
from rl_server.runs.factory import BuiltRun, MakeTrainer, RunFactory
from rl_server.runs.health import Health, HealthMonitor
from rl_server.runs.training_thread import TrainingThread
from rl_server.storage.data_folder import StorageError
from rl_server.training.interface import StoppingError
from rl_server.training.turns import Turns
from rl_shared.errors import Error, InputError, RefusedError
from rl_shared.protocol.messages import POLICY_NAME_RULE, Hello, is_policy_name
from rl_shared.spaces.description import build
from rl_shared.spaces.layout import Spaces

_log = logging.getLogger(__name__)

MAX_POLICIES = 16
_STOP_S, _HUNG_AFTER_S, _DISK_FULL_S = 20.0, 600.0, 60.0
_CREATING = "starting a new policy"


class RunManager:
    """All runs, and their training threads. The event loop owns it."""

    def __init__(self, make_trainer: MakeTrainer, settings: Settings) -> None:
        """Builds every policy in the data folder, and raises if one does not fit the settings."""
        self.runs: dict[str, ActiveRun] = {}
        self.monitor = HealthMonitor()
        """The faults that belong to no one run."""
        self.settings = settings
        self.side_thread = TrainingThread(Turns())
        """It builds new policies, and does other short jobs that must not wait for a whole update."""
        self.changing = asyncio.Lock()
        """It is held while a policy is created, reset or deleted."""
        self._closing = False
        self._disk_full_until, self._disk_problem = -math.inf, ""
        self.factory = RunFactory(make_trainer, settings)
        self._resumed = self.factory.resume_all()
        self.forks = self.factory.waiting_forks()

    def open(self) -> None:
        """Starts training the resumed policies. Call it once the event loop is running."""
        while self._resumed:
            self.activate(self._resumed.pop(0))

    async def close(self) -> None:
        """Returns once everything is on disk, except for a policy whose training has hung."""
        self._closing = True
        self.side_thread.close()
        for each in self.runs.values():
            each.close()
        self.side_thread.turns.close()
        deadline = time.monotonic() + _STOP_S
        while self.is_training_thread_busy and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        if self.is_training_thread_busy:
            _log.error("A training thread does not stop. Its policy will go on from its last checkpoint.")
            return
        tasks = [task for each in self.runs.values() for task in each.tasks]
        for failure in filter(None, await asyncio.gather(*tasks, return_exceptions=True)):
            _log.error("A policy's files may be out of date", exc_info=failure)

    @property
    def is_training_thread_busy(self) -> bool:
        """If this is still true after `close`, the process would wait for that thread when it exits."""
        return self._busy_since is not None

    def health(self) -> Health:
        """Returns the worst health of the server and its runs."""
        self._check_for_hang()
        return max(each.state for each in self._monitors())

    def statuses(self) -> dict[str, status.Policy]:
        self._check_for_hang()
        return {name: each.run.status() for name, each in self.runs.items()}

    async def sample_bottlenecks(self) -> None:
        """Runs for as long as the server does."""
        while True:
            # The interval is random, so that samples do not fall in step with updates or uploads.
            await asyncio.sleep(random.uniform(0, 2 * bottleneck.SAMPLE_EVERY_S))
            self._check_for_hang()  # Otherwise a hang that has ended would stand until someone asks.
            for each in self.runs.values():
                each.run.sample_bottleneck()

    async def run_for(self, hello: Hello, player: str | None) -> ActiveRun:
        """Returns the run that this client asks for. A policy's first client creates it.

        `player` is the owner of the client's token, or None for the admin.
        """
        if (active := self.runs.get(hello.policy)) is not None:
            if active.refusal is not None:
                await active.refuse_when_stopped()
            return active
        # The client may leave meanwhile, but a policy that has reached the disk must also be activated.
        return await asyncio.shield(self._create_once(hello, player))

    def require_room(self) -> None:
        if len(self.runs) + len(self.forks) >= MAX_POLICIES:
            advice = "`rl-server policies delete` makes room"
            raise RefusedError(
                "policy", f"the server already has {MAX_POLICIES} policies, which is its limit; {advice}"
            )

    def activate(self, built: BuiltRun) -> None:
        active = self.runs[built.run.name] = ActiveRun(built, TrainingThread(self.side_thread.turns))
        self.forks.pop(built.run.name, None)
        if self._closing:
            active.close()

    @property
    def _busy_since(self) -> float | None:
        threads = self.side_thread, *(each.thread for each in self.runs.values())
        return min(filter(None, (each.busy_since for each in threads)), default=None)

    def _monitors(self) -> list[HealthMonitor]:
        return [self.monitor, *(each.run.health for each in self.runs.values())]

    def _check_for_hang(self) -> None:
        """Reports a hang to the server and to every run, since they take turns, or clears it."""
        since = self._busy_since
        progress = (each.training_loop.last_progress_at for each in self.runs.values())
        hung = since is not None and time.monotonic() - max([since, *progress]) > _HUNG_AFTER_S
        for monitor in self._monitors():
            (monitor.report if hung else monitor.clear)(Health.HUNG)

    async def _create_once(self, hello: Hello, player: str | None) -> ActiveRun:
        async with self.changing:
            if hello.policy not in self.runs:
                if hello.policy in self.forks:  # The admin has started it.
                    player = None
                else:
                    self.require_room()
                    self._require_share(player)
                await self._create(hello.policy, self._new_policy_spaces(hello), player)
            return self.runs[hello.policy]

    def _require_share(self, player: str | None) -> None:
        """Refuses a new policy if this player has all that it may have."""
        started = sum(each.started_by == player for each in self.runs.values())
        if player is not None and started >= self.settings.max_policies_per_player:
            problem = f"player {player!r} has started {started} policies"
            raise RefusedError(
                "policy", f"{problem}, and the server's max_policies_per_player allows no more"
            )

    def _new_policy_spaces(self, hello: Hello) -> Spaces:
        """Returns the spaces from the client or from the settings, or refuses the new policy."""
        if not is_policy_name(hello.policy):
            raise RefusedError("policy", POLICY_NAME_RULE)
        fork, real_time = self.forks.get(hello.policy), hello.real_time
        if fork and not (real_time or hello.observation_space):
            real_time = fork.spaces.real_time
        chosen, unstacked = [], hello.real_time and hello.real_time.observation_space
        offers: dict[str, Any] = {
            "observation_space": unstacked or hello.observation_space,
            "action_space": hello.action_space,
        }
        for name, offered in offers.items():
            fallback = getattr(self.settings, name)
            if fork:
                fallback = getattr(fork.spaces.game, name.removesuffix("_space"))
            if (space := self.settings.fixed_space(hello.policy, name)) is None:
                space = fallback if offered is None else build(offered)
            if space is None:
                raise RefusedError(
                    "spaces",
                    f"policy {hello.policy!r} is new, so its first client must pass both observation_space "
                    "and action_space, or the server's settings must give them",
                )
            chosen.append(space)
        try:
            return Spaces(chosen[0], chosen[1]).with_real_time(real_time)
        except InputError as error:
            raise RefusedError("spaces", str(error)) from error

    async def _create(self, name: str, spaces: Spaces, player: str | None) -> None:
        """Raises only `RefusedError`. It reports each failure itself, because the client may have left."""
        # Clients retry often, and each attempt would take seconds of the training thread from other policies.
        if time.monotonic() >= self._disk_full_until:
            try:
                create = partial(self.factory.create, name, spaces, player)
                return self.activate(await self.side_thread.run(create))
            except StorageError as error:
                self._disk_full_until, self._disk_problem = time.monotonic() + _DISK_FULL_S, str(error)
            except StoppingError as error:
                raise RefusedError("busy", str(error)) from error
            except Error as error:
                _log.error("Policy %r cannot start: %s", name, error)
                raise RefusedError("policy", f"policy {name!r} cannot start: {error}") from error
            except Exception as error:
                self.monitor.report_crash(_CREATING, error)
                raise RefusedError("internal", "the server failed; its log has the cause") from error
        self.monitor.report_crash(_CREATING, StorageError(self._disk_problem))
        raise RefusedError("storage", "the server cannot write to its disk; see its log")
