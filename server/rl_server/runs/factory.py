"""Builds a run with its trainer: a new one, or one that goes on from the data folder."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rl_server.config.settings import Settings
from rl_server.replay.store import ReplayStore
from rl_server.runs.checkpointer import Checkpointer
from rl_server.runs.run import Run
from rl_server.storage import checkpoints, policy_file
from rl_server.storage.checkpoints import Checkpoint
from rl_server.storage.counters import Counters
from rl_server.storage.data_folder import DataFolder, PolicyFiles
from rl_server.storage.demonstrations import Demonstrations
from rl_server.storage.policy_file import SavedPolicy
from rl_server.storage.recovery import StoredRun, recover, require_same_layers
from rl_server.training.interface import Source, TrainerInterface
from rl_shared.errors import Error, InputError
from rl_shared.spaces.layout import Spaces

_log = logging.getLogger(__name__)

MakeTrainer = Callable[[Settings, Spaces, Source, int], TrainerInterface]
"""Takes a policy's settings and spaces, the source, and the number of steps that it has been trained on."""


class BuiltRun(NamedTuple):
    """A run that is on disk and ready to train. The factory hands it over to the event loop."""

    run: Run
    trainer: TrainerInterface
    checkpointer: Checkpointer
    files: PolicyFiles
    best: SavedPolicy | None
    """The best.onnx of an earlier start."""
    started_by: str | None = None
    """The player whose client started the policy, if it was a player's."""


class WaitingFork(NamedTuple):
    """A fork that has had no client yet. Any thread may read it."""

    origin: str
    version: int
    spaces: Spaces
    """The origin's, which a first client without spaces gets."""

    @classmethod
    def of(cls, snapshot: Checkpoint) -> "WaitingFork":
        header = snapshot.header
        spaces = Spaces.described(header.observation_space, header.action_space, header.real_time)
        return cls(header.policy, header.version, spaces)


class RunFactory:
    """Builds runs, which takes seconds: on the main thread at the start, and later on the training thread."""

    def __init__(self, make_trainer: MakeTrainer, settings: Settings) -> None:
        self._make_trainer, self._settings = make_trainer, settings
        self._folder = DataFolder(settings.data_dir)
        every = {None: settings} | {name: settings.for_policy(name) for name in settings.policies}
        self._start_from = {path: _read_start_from(path) for path in {x.start_from for x in every.values()}}
        for name, each in every.items():
            if each.observation_space is not None and each.action_space is not None:
                Spaces(each.observation_space, each.action_space)  # Raises if they are not supported.
            if name is not None and "start_from" in settings.policies[name] and not self._first_actor(name):
                problem = f"policies.{name}.start_from = {each.start_from} holds no policy of that name"
                raise InputError(f"{problem}; name an exported file")

    def create(self, name: str, spaces: Spaces, player: str | None) -> BuiltRun:
        _log.info("Policy %r is new. Building its model takes some seconds.", name)
        files, settings = self._folder.policy(name), self._settings_of(name)
        source: Source = self._first_actor(name)
        if files.fork.exists():
            require_same_layers(source := checkpoints.read_file(files.fork), name, settings)
        built = self._begin(name, self._make_trainer(settings, spaces, source, 0), source, player)
        if isinstance(source, Checkpoint):
            origin = source.header.version, source.header.policy, built.run.policy.inheritance
            level = logging.WARNING if "dropped:" in origin[2] else logging.INFO
            _log.log(level, "Policy %r starts from version %d of %r; %s.", name, *origin)
            files.fork.unlink()
        return built

    def fresh_trainer(self, name: str, spaces: Spaces) -> TrainerInterface:
        """Returns the trainer for a reset. It changes no file, so that a failure here loses nothing."""
        return self._make_trainer(self._settings_of(name), spaces, self._first_actor(name), 0)

    def reset(self, name: str, trainer: TrainerInterface, *, keep_demonstrations: bool) -> BuiltRun:
        """Replaces a policy that has been stopped."""
        files = self._folder.policy(name)
        player = files.starter()
        files.erase(keep=[files.lineage, *([files.demonstrations] if keep_demonstrations else [])])
        return self._begin(name, trainer, self._first_actor(name), player)

    def save_fork(self, name: str, snapshot: Checkpoint) -> WaitingFork:
        """Stores what a fork will start from. Raises `InputError` if it could not start from that."""
        origin, files = snapshot.header.policy, self._folder.policy(name)
        if files.demonstrations.exists():
            advice = "choose another name, or remove them with `policies delete --delete-demonstrations`"
            raise InputError(f"a deleted policy {name!r} has left its demonstrations; {advice}")
        origins = [*self._folder.policy(origin).origins(), origin]
        require_same_layers(snapshot, name, self._settings.for_policy(name, origins))
        files.save_lineage(origins, name)
        checkpoints.write_file(files.fork, snapshot.header, snapshot.arrays)
        return WaitingFork.of(snapshot)

    def waiting_forks(self) -> dict[str, WaitingFork]:
        """Reads the forks in the data folder that have had no client."""
        forks = {}
        for files in self._folder.policies():
            if files.fork.exists() and not checkpoints.newest_first(files.checkpoints):
                try:
                    forks[files.fork_name()] = WaitingFork.of(checkpoints.read_file(files.fork))
                except Error as error:
                    _log.error("A fork cannot start: %s. Delete %s, and fork again.", error, files.folder)
        return forks

    def resume_all(self) -> list[BuiltRun]:
        """Builds every policy in the data folder. Raises if one does not fit the settings."""
        resumed = []
        for files in self._folder.policies():
            if checkpoint := checkpoints.newest(files.checkpoints):
                name = checkpoint.header.policy
                stored = recover(files, checkpoint, self._settings.for_policy(name, files.origins()))
                counters = stored.journal.counters if stored.journal else checkpoint.header.tally
                source: Source = stored
                spaces = stored.spaces.full
            elif files.latest.exists():
                source = saved = policy_file.read(files.latest)
                name, spaces = saved.manifest.policy, saved.spaces
                counters = Counters(received=saved.manifest.steps, trained=saved.manifest.steps)
                _log.warning("Policy %r has no checkpoint, so only its actor is taken up.", name)
            else:
                continue
            self._check_stored(name, spaces, files)
            trainer = self._make_trainer(self._settings_of(name), spaces, source, counters.trained)
            resumed.append(self._build(name, trainer, source, counters)._replace(started_by=files.starter()))
        return resumed

    def _settings_of(self, name: str) -> Settings:
        return self._settings.for_policy(name, self._folder.policy(name).origins())

    def _first_actor(self, name: str) -> SavedPolicy | None:
        actors = self._start_from[self._settings.for_policy(name).start_from]
        return actors.get(name) or actors.get(None)

    def _begin(self, name: str, trainer: TrainerInterface, source: Source, player: str | None) -> BuiltRun:
        built = self._build(name, trainer, source, Counters())
        for leaf in built.run.policy.spaces.game.observations.leaves:
            if size := leaf.shrunk_to:
                shrunk = name, leaf.name, size.width, size.height
                _log.info("Policy %r sees %s at %d x %d. model.image_size sets that.", *shrunk)
        if replay := built.run.replay:  # A deleted policy of this name may have left another game's play.
            replay.store.clear()
            replay.forget()
        built.files.save_starter(player)
        return built._replace(started_by=player)

    def _build(self, name: str, trainer: TrainerInterface, source: Source, counters: Counters) -> BuiltRun:
        files, settings = self._folder.policy(name), self._settings_of(name)
        policy, journal, backlog = trainer.policy, None, None
        if isinstance(source, StoredRun) and policy.resumed:
            journal, backlog = source.journal, source.backlog()
        max_bytes = settings.imitation.max_size
        demonstrations = Demonstrations(files.demonstrations, policy.spaces, counters.trained, max_bytes)
        store = None
        if settings.train.replay != "off":
            store = ReplayStore(files.replay, settings.replay.max_size, policy.step_bytes)
        run = Run(name, policy, settings, demonstrations, journal or counters, backlog, store)
        if journal and isinstance(source, StoredRun) and (league := source.checkpoint.header.league):
            run.league.restore(league, source.checkpoint.arrays)
        best = policy_file.read(files.best) if files.best.exists() else None
        checkpointer = Checkpointer(run, files, trainer.state)
        if journal is None:
            checkpointer.store_new_run()
        elif backlog is not None:
            checkpointer.mark_checkpoint_current()
        path = source.checkpoint.path if isinstance(source, StoredRun) else source and source.path
        origin = f", at version {run.stream.version}, from {path}" if path else ""
        _log.info("Policy %r: %s parameters on %s%s", name, f"{policy.parameters:,}", policy.device, origin)
        return BuiltRun(run, trainer, checkpointer, files, best)

    def _check_stored(self, name: str, spaces: Spaces, files: PolicyFiles) -> None:
        """Refuses a copied or renamed policy folder, and stored spaces that differ from the settings."""
        settings, folder = self._settings, files.folder
        if (expected := self._folder.policy(name)) != files:
            advice = f"rename it to {expected.folder.name}, or keep copies outside of {folder.parent}"
            raise InputError(f"{folder} holds policy {name!r}; {advice}")
        fixed = (settings.fixed_space(name, key) for key in ("observation_space", "action_space"))
        if difference := spaces.game.difference(*fixed):
            problem = "{} is {!s} in the settings, but {!s} in {}".format(*difference, folder)
            raise InputError(f"{problem}; to begin again, use another --data-dir")


def _read_start_from(source: Path | None) -> dict[str | None, SavedPolicy]:
    """Returns a data folder's actors by policy name. A single file is for every name, under the key None."""
    if source is None:
        return {}
    if not source.is_dir():
        return {None: policy_file.read(source)}
    if not (paths := DataFolder(source).stored_policies()):
        raise InputError(
            f"start_from = {source} holds no policy; name an earlier data folder or exported file"
        )
    return {saved.manifest.policy: saved for saved in map(policy_file.read, paths)}
