"""Makes a policy ready to train: from nothing, from another run's actor, or from its own past. It blocks."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rl_server.config.settings import Settings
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
from rl_shared.spaces.layout import Spaces

_log = logging.getLogger(__name__)

DEFAULT_POLICY = "default"
"""The spaces in the settings bind this policy. Another takes them only if its first client brings none."""

MakeTrainer = Callable[[Spaces, StoredRun | SavedPolicy | None, int], TrainerInterface]
"""From spaces, what to start from, and the steps already trained."""


class Prepared(NamedTuple):
    run: Run
    trainer: TrainerInterface
    checkpointer: Checkpointer
    files: PolicyFiles
    best: SavedPolicy | None


class RunFactory:
    def __init__(self, make_trainer: MakeTrainer, settings: Settings) -> None:
        self._make_trainer, self._settings = make_trainer, settings
        self._folder = DataFolder(settings.data_dir)
        self._donors = _donors(settings.start_from)
        if settings.observation_space is not None and settings.action_space is not None:
            Spaces(settings.observation_space, settings.action_space)  # Raises if no policy could have them.

    def found(self, name: str, spaces: Spaces) -> Prepared:
        _log.info("Policy %r is new. Building its model takes some seconds.", name)
        return self._prepare(name, spaces, self._donors.get(name) or self._donors.get(None), Counters())

    def resume_all(self) -> list[Prepared]:
        resumed = []
        for files in self._folder.policies():
            if past := recover(files, self._settings):
                header = past.checkpoint.header
                name, spaces, tally = header.policy, past.spaces, (past.record or header).tally
                source: StoredRun | SavedPolicy = past
            elif files.latest.exists():
                source = saved = policy_file.read(files.latest)
                name, spaces, steps = saved.manifest.policy, saved.spaces, saved.manifest.steps
                tally = Counters(received=steps, trained=steps)
                _log.warning("Policy %r has no checkpoint, so only its actor is taken up.", name)
            else:
                continue
            self._check_place(name, spaces, files)
            resumed.append(self._prepare(name, spaces, source, tally))
        return resumed

    def _prepare(
        self, name: str, spaces: Spaces, source: StoredRun | SavedPolicy | None, tally: Counters
    ) -> Prepared:
        files, trainer = self._folder.policy(name), self._make_trainer(spaces, source, tally.trained)
        start, record, waiting = trainer.policy, None, None
        if isinstance(source, StoredRun) and start.resumed:
            record, waiting = source.record, source.backlog()
        demonstrations = Demonstrations(files.demonstrations, spaces, tally.trained)
        run = Run(name, start, self._settings, demonstrations, record or tally, waiting)
        best = policy_file.read(files.best) if files.best.exists() else None
        checkpointer = Checkpointer(run, files, trainer.state)
        if record is None:
            checkpointer.begin()
        elif waiting is not None:
            checkpointer.note_checkpoint_is_current()
        path = source.checkpoint.path if isinstance(source, StoredRun) else source and source.path
        origin = f", at version {run.history.version}, from {path}" if path else ""
        _log.info("Policy %r: %s parameters on %s%s", name, f"{start.parameters:,}", start.device, origin)
        return Prepared(run, trainer, checkpointer, files, best)

    def _check_place(self, name: str, spaces: Spaces, files: PolicyFiles) -> None:
        settings, folder = self._settings, files.latest.parent
        if (proper := self._folder.policy(name)) != files:
            advice = f"rename it to {proper.latest.parent.name}, or keep copies outside of {folder.parent}"
            raise InputError(f"{folder} holds policy {name!r}; {advice}")
        found = name == DEFAULT_POLICY and spaces.difference(
            settings.observation_space, settings.action_space
        )
        if found:
            complaint = "{} is {!s} in the settings, but {!s} in {}".format(*found, folder)
            raise InputError(f"{complaint}; to begin again, use another --data-dir")


def _donors(source: Path | None) -> dict[str | None, SavedPolicy]:
    """What new policies start from: by name from a data folder, or one file, under None, for all."""
    if source is None:
        return {}
    if not source.is_dir():
        return {None: policy_file.read(source)}
    if not (paths := DataFolder(source).stored_policies()):
        raise InputError(
            f"start_from = {source} holds no policy; name an earlier data folder or exported file"
        )
    return {saved.manifest.policy: saved for saved in map(policy_file.read, paths)}
