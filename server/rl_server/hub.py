"""The server's policies: how each comes to be, and the tasks that train and keep it.

All state belongs to the event loop. The training thread is handed a batch and hands back an update, so
nothing is shared and nothing is locked.
"""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from rl_server.coach import Callback, Coach, Trains
from rl_server.keeper import Keeper
from rl_server.run import Run
from rl_server.settings import Settings
from rl_server.storage import policy_file
from rl_server.storage.data_folder import DataFolder
from rl_server.storage.demonstrations import Demonstrations
from rl_server.storage.policy_file import SavedPolicy
from rl_server.stream.history import Encoded
from rl_shared.errors import Error, InputError, RefusedError
from rl_shared.layout import Spaces
from rl_shared.messages import Hello
from rl_shared.spaces import build

_log = logging.getLogger(__name__)

MAX_POLICIES = 16
_MAX_NAME = 64
_DEFAULT = "default"
"""The spaces in the settings bind this policy. Another takes them only if its first client brings none."""

MakeTrainer = Callable[[Spaces, SavedPolicy | None, int], Trains]
"""From spaces, the weights to start from, and the steps already trained."""


class _Prepared(NamedTuple):
    run: Run
    trainer: Trains
    best: SavedPolicy | None


class Hub:
    def __init__(self, make_trainer: MakeTrainer, settings: Settings, on_update: Callback | None) -> None:
        """Takes up every policy in the data folder, and raises if one does not fit the settings."""
        self.runs: dict[str, Run] = {}
        self.watchers: dict[asyncio.Event, Run] = {}
        """Each event is set when its run starts a batch or has a new version."""
        self._make_trainer, self._settings, self._on_update = make_trainer, settings, on_update
        self._folder = DataFolder(settings.data_dir)
        # One thread for all policies: neither the ONNX exporter nor RLlib's shuffling can be shared by two.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="trainer")
        self._side_thread = ThreadPoolExecutor(1, thread_name_prefix="detours")
        self._creating = asyncio.Lock()
        self._staff: dict[Run, tuple[Coach, Keeper]] = {}
        self._coaching: list[asyncio.Task[None]] = []
        self._keeping: list[asyncio.Task[None]] = []
        self._donors = _donors(settings)
        stored = [policy_file.read(path) for path in self._folder.stored_policies()]
        _check_written_spaces(settings, stored)
        self._resumed = [self._prepare(saved.manifest.policy, saved.spaces, saved) for saved in stored]

    def open(self) -> None:
        while self._resumed:
            self._launch(self._resumed.pop(0))

    async def close(self) -> None:
        for task in self._coaching:
            task.cancel()
        for thread in (self._thread, self._side_thread):
            thread.shutdown(wait=False, cancel_futures=True)
        for _, keeper in self._staff.values():
            keeper.close()
        await asyncio.gather(*self._keeping)

    async def run_for(self, hello: Hello) -> Run:
        """The run that this client asks for, made from its spaces if it is the first."""
        if hello.policy not in self.runs:
            async with self._creating:
                if hello.policy not in self.runs:
                    await self._create(hello.policy, self._first_spaces(hello))
        return self.runs[hello.policy]

    async def aside(self, encode: Callable[[], Encoded]) -> Encoded:
        """Slow clients queue for one thread, so that however many there are, training does not wait."""
        return await asyncio.wrap_future(self._side_thread.submit(encode))

    def upload_arrived(self, run: Run) -> None:
        coach, keeper = self._staff[run]
        coach.arrival.set()
        keeper.news.set()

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
            binding = written is not None and (offered is None or hello.policy == _DEFAULT)
            chosen.append(written if binding else build(offered))
        try:
            return Spaces(*chosen)
        except InputError as error:
            raise RefusedError("spaces", str(error)) from error

    async def _create(self, name: str, spaces: Spaces) -> None:
        try:
            self._launch(await asyncio.wrap_future(self._thread.submit(self._prepare, name, spaces, None)))
        except Error as error:
            raise RefusedError("policy", f"policy {name!r} cannot start: {error}") from error

    def _prepare(self, name: str, spaces: Spaces, own: SavedPolicy | None) -> _Prepared:
        files, steps = self._folder.policy(name), own.manifest.steps if own else 0
        saved = own or self._donors.get(name) or self._donors.get(None)
        trainer = self._make_trainer(spaces, saved, steps)
        run = Run(
            name, trainer.start, self._settings, Demonstrations(files.demonstrations, spaces, steps), steps
        )
        origin = f", from {saved.path}" if saved else ""
        _log.info(
            "Policy %r: %s parameters on %s%s", name, f"{run.start.parameters:,}", run.start.device, origin
        )
        return _Prepared(run, trainer, policy_file.read(files.best) if files.best.exists() else None)

    def _launch(self, prepared: _Prepared) -> None:
        run = self.runs[prepared.run.name] = prepared.run
        keeper = Keeper(run, self._folder.policy(run.name), prepared.best)

        def announce() -> None:
            keeper.news.set()
            for event, watched in self.watchers.items():
                if watched is run:
                    event.set()

        coach = Coach(run, prepared.trainer, self._thread, self._on_update, announce)
        self._staff[run] = coach, keeper
        self._coaching.append(asyncio.create_task(coach.loop()))
        self._keeping.append(asyncio.create_task(keeper.loop()))


def _check_written_spaces(settings: Settings, stored: list[SavedPolicy]) -> None:
    observation, action = settings.observation_space, settings.action_space
    if observation is not None and action is not None:
        Spaces(observation, action)  # Raises if no policy could have them.
    for saved in (each for each in stored if each.manifest.policy == _DEFAULT):
        if found := saved.spaces.difference(observation, action):
            complaint = "{} is {!s} in the settings, but {!s} in {}".format(*found, saved.path)
            raise InputError(f"{complaint}; to begin again, use another --data-dir")


def _donors(settings: Settings) -> dict[str | None, SavedPolicy]:
    """What new policies start from: by name from a data folder, or one file, under None, for all."""
    source = settings.start_from
    if source is None:
        return {}
    if not source.is_dir():
        return {None: policy_file.read(source)}
    if not (paths := DataFolder(source).stored_policies()):
        raise InputError(
            f"start_from = {source} holds no policy; name an earlier data folder or exported file"
        )
    return {saved.manifest.policy: saved for saved in map(policy_file.read, paths)}
