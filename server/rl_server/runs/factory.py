"""Builds a run with its trainer: a new one, or one that goes on from the data folder."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rl_server.config.settings import Settings
from rl_server.replay.store import ReplayStore
from rl_server.runs.checkpointer import Checkpointer
from rl_server.runs.run import Run
from rl_server.storage import policy_file
from rl_server.storage.counters import Counters
from rl_server.storage.data_folder import DataFolder, PolicyFiles
from rl_server.storage.demonstrations import Demonstrations
from rl_server.storage.policy_file import SavedPolicy
from rl_server.storage.recovery import StoredRun, recover
from rl_server.training.interface import TrainerInterface
from rl_shared.errors import InputError
from rl_shared.protocol.messages import DEFAULT_POLICY
from rl_shared.spaces.layout import Spaces

_log = logging.getLogger(__name__)


Source = StoredRun | SavedPolicy | None
"""What a trainer starts from: a checkpoint, an exported actor, or nothing."""
MakeTrainer = Callable[[Spaces, Source, int], TrainerInterface]
"""Takes the spaces, the source, and the number of steps that the source has been trained on."""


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


class RunFactory:
    """Builds runs, which takes seconds: on the main thread at the start, and later on the training thread."""

    def __init__(self, make_trainer: MakeTrainer, settings: Settings) -> None:
        self._make_trainer, self._settings = make_trainer, settings
        self._folder = DataFolder(settings.data_dir)
        self._start_from = _read_start_from(settings.start_from)
        if settings.observation_space is not None and settings.action_space is not None:
            Spaces(settings.observation_space, settings.action_space)  # Raises if they are not supported.

    def create(self, name: str, spaces: Spaces, player: str | None) -> BuiltRun:
        _log.info("Policy %r is new. Building its model takes some seconds.", name)
        source = self._start_from.get(name) or self._start_from.get(None)
        built = self._build(name, spaces, source, Counters())
        for leaf in built.run.policy.spaces.game.observations.leaves:
            if size := leaf.shrunk_to:
                shrunk = name, leaf.name, size.width, size.height
                _log.info("Policy %r sees %s at %d x %d. model.image_size sets that.", *shrunk)
        if replay := built.run.replay:  # A deleted policy of this name may have left another game's play.
            replay.store.clear()
            replay.forget()
        built.files.save_starter(player)
        return built._replace(started_by=player)

    def resume_all(self) -> list[BuiltRun]:
        """Builds every policy in the data folder. Raises if one does not fit the settings."""
        resumed = []
        for files in self._folder.policies():
            if stored := recover(files, self._settings):
                header = stored.checkpoint.header
                name, spaces = header.policy, stored.spaces.full
                counters = stored.journal.counters if stored.journal else header.tally
                source: Source = stored
            elif files.latest.exists():
                source = saved = policy_file.read(files.latest)
                name, spaces = saved.manifest.policy, saved.spaces
                counters = Counters(received=saved.manifest.steps, trained=saved.manifest.steps)
                _log.warning("Policy %r has no checkpoint, so only its actor is taken up.", name)
            else:
                continue
            self._check_stored(name, spaces, files)
            resumed.append(self._build(name, spaces, source, counters)._replace(started_by=files.starter()))
        return resumed

    def _build(self, name: str, spaces: Spaces, source: Source, counters: Counters) -> BuiltRun:
        files, trainer = self._folder.policy(name), self._make_trainer(spaces, source, counters.trained)
        policy, journal, backlog = trainer.policy, None, None
        if isinstance(source, StoredRun) and policy.resumed:
            journal, backlog = source.journal, source.backlog()
        max_bytes = self._settings.imitation.max_size
        demonstrations = Demonstrations(files.demonstrations, policy.spaces, counters.trained, max_bytes)
        store = None
        if self._settings.train.replay != "off":
            store = ReplayStore(files.replay, self._settings.replay.max_size, policy.step_bytes)
        run = Run(name, policy, self._settings, demonstrations, journal or counters, backlog, store)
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
        settings, folder = self._settings, files.latest.parent
        if (expected := self._folder.policy(name)) != files:
            advice = f"rename it to {expected.latest.parent.name}, or keep copies outside of {folder.parent}"
            raise InputError(f"{folder} holds policy {name!r}; {advice}")
        difference = spaces.game.difference(settings.observation_space, settings.action_space)
        # Any other policy takes the spaces in the settings only if its first client has none.
        if name == DEFAULT_POLICY and difference:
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
